package status_test

import (
	"context"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"pgregory.net/rapid"

	"github.com/nodekit/nodekit/status"
)

// numbered is a status that shows its place in a sequence.
func numbered(n int64) *v1.PodStatus {
	return &v1.PodStatus{ObservedGeneration: n, Phase: v1.PodRunning}
}

// TestWritesAreOrderedAndConverge sets the statuses of several pods concurrently,
// against a slow and failing server, a lagging watch and a meddling controller.
func TestWritesAreOrderedAndConverge(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		pauses := rapid.SliceOfN(rapid.SliceOfN(rapid.IntRange(0, 300), 1, 15), 1, 3).Draw(t, "pauses before each Set of each pod")
		actions := rapid.SliceOfN(rapid.IntRange(0, 5), 0, 30).Draw(t, "actions")
		rapid.SyncTest(t, func(t *rapid.T) {
			api := newAPIServer()
			m := newManager(api, status.Options{})
			defer start(m)()
			var setters sync.WaitGroup
			for i, pauses := range pauses {
				pod := api.put(numberedPod(i))
				setters.Go(func() {
					for n, pause := range pauses {
						time.Sleep(time.Duration(pause) * time.Millisecond)
						m.SetStatus(pod, numbered(int64(n+1)))
					}
				})
			}

			watched, meddled := 0, false
			watchOne := func() bool {
				history := api.history()
				if watched == len(history) {
					return false
				}
				m.Observe(history[watched])
				watched++
				return true
			}
			for _, action := range actions {
				switch action {
				case 0:
					api.inject(faults{})
				case 1:
					api.inject(failWith(errDown))
				case 2:
					api.inject(faults{after: func() error { return errDown }})
				case 3:
					api.inject(faults{before: func(context.Context, string) error { time.Sleep(rand.N(time.Second)); return nil }})
				case 4:
					watchOne()
				case 5:
					synctest.Wait()
					meddled = true
					api.put(edited(api.get("pod0"), func(p *v1.Pod) {
						p.Status.Phase = v1.PodUnknown
						p.Status.Conditions = []v1.PodCondition{{Type: "theirs", Status: v1.ConditionTrue}}
					}))
				}
				time.Sleep(100*time.Millisecond + time.Microsecond)
			}
			setters.Wait()
			api.inject(faults{})
			for time.Sleep(10 * time.Second); watchOne(); synctest.Wait() {
				if watched > 1000 {
					t.Fatal("the manager writes without end")
				}
			}

			newest := map[string]int64{}
			for _, pod := range api.history() {
				if pod.Status.ObservedGeneration < newest[pod.Name] {
					t.Fatalf("%s got status %d after %d", pod.Name, pod.Status.ObservedGeneration, newest[pod.Name])
				}
				newest[pod.Name] = pod.Status.ObservedGeneration
			}
			for i := range pauses {
				got := &api.get(numberedPod(i).Name).Status
				if got.ObservedGeneration != int64(len(pauses[i])) || got.Phase != v1.PodRunning || i == 0 && meddled && !isTrue(got, "theirs") {
					t.Fatalf("after %d statuses, pod %d ends with %v", len(pauses[i]), i, got)
				}
			}
		})
	})
}

// burst makes 10,000 changes to 100 pods while the API server is stalled, and
// returns the number of writes that it takes to publish the last of each.
func burst(afterEachRound func()) int {
	const pods, rounds = 100, 100
	api, resume := newAPIServer(), make(chan struct{})
	var published sync.WaitGroup
	published.Add(pods)
	stall := stallUntil(resume)
	stall.admit = func(pod *v1.Pod) {
		if pod.Status.ObservedGeneration == rounds {
			published.Done()
		}
	}
	api.inject(stall)
	m := newManager(api, status.Options{WriteTimeout: time.Hour})
	defer start(m)()
	var all []*v1.Pod
	for i := range pods {
		all = append(all, api.put(numberedPod(i)))
	}
	for round := range int64(rounds) {
		for _, pod := range all {
			m.SetStatus(pod, numbered(round+1))
		}
		afterEachRound()
	}
	close(resume)
	published.Wait()
	patches, _ := api.requests()
	return patches
}

func TestBurstIsCoalesced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		if writes := burst(synctest.Wait); writes != 200 {
			t.Errorf("%d writes, want for each pod the one that stalled and one more", writes)
		}
	})
}

func BenchmarkBurstBehindStalledServer(b *testing.B) {
	most := 0
	for b.Loop() {
		most = max(most, burst(func() {}))
	}
	b.ReportMetric(float64(most), "writes")
	if most > 200 {
		b.Errorf("%d writes, want at most 200", most)
	}
}
