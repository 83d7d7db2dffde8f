package podwatch_test

import (
	"flag"
	"fmt"
	"maps"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"pgregory.net/rapid"

	"github.com/nodekit/nodekit/internal/podstore"
	"github.com/nodekit/nodekit/podwatch"
)

// The -rapid.seed flag overrides this.
func init() { _ = flag.Set("rapid.seed", "1") }

// version is a pod as the property test writes it. Spec and status only rise, also across lives.
type version struct {
	life         string
	spec, status int64
}

func versionOf(pod *v1.Pod) version {
	return version{pod.Name, pod.Generation, pod.Status.ObservedGeneration}
}

// write carries out a script on one UID, and returns the final version of each life that ended.
func write(store *podstore.Store, uid types.UID, script []string) map[string]version {
	finals := map[string]version{}
	var now version
	for i, step := range script {
		n := int64(i + 1)
		switch {
		case step == "pause":
			time.Sleep(time.Millisecond)
		case step == "spec" || now.life == "":
			if now.life == "" {
				now = version{life: fmt.Sprint(uid, "-", n)}
			}
			now.spec = n
			pod := newPod(uid, n)
			pod.Name = now.life
			store.Put(api, pod)
		case step == "status":
			now.status = n
			store.SetStatus(uid, observed(n))
		default:
			store.Remove(uid)
			store.SetStatus(uid, observed(n))
			store.Forget(uid)
			now.status = n
			finals[now.life], now = now, version{}
		}
	}
	return finals
}

// replay checks the order of a watch's events, and returns the pods that it ends with.
func replay(rt *rapid.T, events []podwatch.Event, finals map[string]version, filtered bool) map[types.UID]version {
	pods, newest, syncs := map[types.UID]version{}, map[types.UID]int64{}, 0
	for i, event := range events {
		if event.Type == podwatch.Synced {
			syncs++
			continue
		}
		uid, got := event.Pod.UID, versionOf(event.Pod)
		last, known := pods[uid]
		switch {
		case known == (event.Type == podwatch.Added):
			rt.Fatalf("event %d is %s, and known is %t", i, describe(event), known)
		case known && got.life != last.life:
			rt.Fatalf("event %d merges the lives %s and %s", i, last.life, got.life)
		case got.spec < newest[uid] || got.status < last.status || event.Type == podwatch.Modified && got == last:
			rt.Fatalf("event %d has %v after %v", i, got, last)
		case event.Type == podwatch.Deleted && got != finals[got.life] && (!filtered || matches(event.Pod)):
			rt.Fatalf("event %d deletes %v, whose final version is %v", i, got, finals[got.life])
		}
		if pods[uid], newest[uid] = got, got.spec; event.Type == podwatch.Deleted {
			delete(pods, uid)
		}
	}
	if syncs != 1 {
		rt.Fatalf("%d Synced events", syncs)
	}
	return pods
}

func matches(pod *v1.Pod) bool { return pod.Generation%3 != 0 }

func TestOrderHoldsUnderConcurrentWritersAndSlowReaders(t *testing.T) {
	rapid.Check(t, func(rt *rapid.T) {
		steps := rapid.SampledFrom([]string{"spec", "status", "end", "pause"})
		scripts := rapid.SliceOfN(rapid.SliceOfN(steps, 20, 80), 1, 4).Draw(rt, "scripts")
		delays := rapid.SliceOfN(rapid.IntRange(0, 6), 6, 6).Draw(rt, "milliseconds before each reader's start and events")

		store, seen := podstore.New(), make([][]podwatch.Event, len(delays))
		finals := map[string]version{}
		synctest.Test(t, func(t *testing.T) {
			b, stop := start(t, podwatch.Options{Store: store})
			var all sync.WaitGroup
			for i, delay := range delays {
				all.Go(func() {
					time.Sleep(time.Duration(delay) * time.Millisecond)
					for event := range b.Watch(t.Context(), func(p *v1.Pod) bool { return i%2 == 0 || matches(p) }) {
						seen[i] = append(seen[i], event)
						time.Sleep(time.Duration(delay) * time.Millisecond)
					}
				})
			}
			var mu sync.Mutex
			for i, script := range scripts {
				all.Go(func() {
					ended := write(store, types.UID(fmt.Sprint(i)), script)
					mu.Lock()
					defer mu.Unlock()
					maps.Copy(finals, ended)
				})
			}
			time.Sleep(time.Minute)
			stop()
			all.Wait()
		})

		for i, events := range seen {
			want := map[types.UID]version{}
			for snapshot := range store.All() {
				if pod := snapshot.Pod.DeepCopy(); i%2 == 0 || matches(pod) {
					if snapshot.Status != nil {
						pod.Status = *snapshot.Status
					}
					want[pod.UID] = versionOf(pod)
				}
			}
			if got := replay(rt, events, finals, i%2 == 1); !maps.Equal(got, want) {
				rt.Fatalf("reader %d ends with %v, want %v", i, got, want)
			}
		}
	})
}
