package lifecycle_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

var seeds = flag.Uint64("seeds", 150, "how many random histories the property test tries")

// dice is a seeded source of chance for several goroutines.
type dice struct {
	mu     sync.Mutex
	source *rand.Rand
	calm   bool // no more faults
}

func (d *dice) roll(sides int) int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.source.IntN(sides)
}

func (d *dice) fault(oneIn int) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return !d.calm && d.source.IntN(oneIn) == 0
}

func (d *dice) upTo(limit time.Duration) time.Duration {
	return time.Duration(d.roll(int(limit/time.Millisecond))+1) * time.Millisecond
}

func pick[T any](d *dice, choices ...T) T { return choices[d.roll(len(choices))] }

// TestConvergesWhateverHappens runs random pods on a runtime that is slow, fails,
// loses replies, and loses, delays and repeats events, while containers crash,
// sandboxes die, images change and the agent restarts. The simulator checks at
// each call that no container runs twice. Whenever the pod is not where its spec
// wants it, it must say what it waits for.
func TestConvergesWhateverHappens(t *testing.T) {
	for seed := range *seeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				d := &dice{source: rand.New(rand.NewPCG(seed, 0))}
				misbehave(r, d)
				r.start()
				pod := r.create(randomPod(r, d))
				for range d.roll(12) {
					advanceExplained(r, pod, d.upTo(pick(d, second, 20*second)))
					disturb(r, d, pod)
				}
				d.mu.Lock()
				d.calm = true
				d.mu.Unlock()
				r.advance(20 * time.Minute)
				checkConverged(t, r, pod)
				if len(r.control.Waits(pod.UID)) > 0 {
					r.advance(second) // A relist may have had the pod read again.
				}
				r.wantWaits(pod)

				r.delete(pod, 30)
				advanceExplained(r, pod, 2*time.Minute)
				r.wantGone(pod)
				checkHistory(t, r.history(pod))
			})
		})
	}
}

// advanceExplained lets time pass, and checks the pod's waits at ever longer intervals.
func advanceExplained(r *rig, pod *v1.Pod, total time.Duration) {
	for interval := 10 * time.Millisecond; total > 0; interval += interval / 4 {
		r.advance(min(interval, total))
		total -= interval
		snapshot := r.store.Get(pod.UID)
		if snapshot == nil || len(r.control.Waits(pod.UID)) > 0 {
			continue
		}
		if err := checkAtSpec(snapshot.Pod, r.history(pod)); err != nil {
			r.t.Fatalf("the pod waits for nothing, but %v", err)
		}
	}
}

// checkAtSpec judges by the status, because the agent can't explain what it has yet to hear of.
func checkAtSpec(pod *v1.Pod, history []*v1.PodStatus) error {
	if pod.DeletionTimestamp != nil || len(history) == 0 {
		return errors.New("it is being deleted, or has no status")
	}
	status := history[len(history)-1]
	if status.Phase == v1.PodSucceeded || status.Phase == v1.PodFailed {
		return nil
	}
	for c := range podspec.All(pod) {
		shown := statusOf(status, c.Name)
		isDone := shown.State.Terminated != nil && (c.Kind == podspec.Init || c.Policy(pod) != always)
		isUp := shown.Ready && shown.Image == c.Image
		if status.Phase != v1.PodRunning || !isDone && !isUp {
			return fmt.Errorf("its status is %s", summary(status))
		}
	}
	return nil
}

func misbehave(r *rig, d *dice) {
	r.before = func(ctx context.Context, _ string, _ types.UID) error {
		if d.fault(15) {
			return errors.New("the call failed")
		}
		return pause(ctx, d.upTo(300*time.Millisecond))
	}
	r.after = func(string) error {
		if d.fault(15) {
			return errors.New("the reply was lost")
		}
		return nil
	}
	r.delays = func() (delays []time.Duration) {
		for range d.roll(3) {
			delays = append(delays, d.upTo(pick(d, 50*time.Millisecond, 10*second)))
		}
		return delays
	}
}

// randomPod has containers that run for ever or exit with 0, so that it can settle.
func randomPod(r *rig, d *dice) *v1.Pod {
	pod := newPod("p", pick(d, always, onFailure, never))
	add := func(list *[]v1.Container, name string, finite bool, edits ...func(*v1.Container)) {
		run := program{stopDelay: pick(d, 0, 3*second, time.Hour)}
		if finite {
			run.runFor = d.upTo(10 * second)
		}
		r.programs[name], r.programs[name+"2"] = run, run
		*list = append(*list, container(name, edits...))
	}
	handlers := func(c *v1.Container) {
		c.Lifecycle.PostStart = pick(d, nil, nil, command("sleep", "2s"))
		c.Lifecycle.PreStop = pick(d, nil, nil, command("sleep", "2s"), command("sleep", "1h"))
	}
	for i := range d.roll(4) {
		if d.roll(2) == 0 {
			add(&pod.Spec.InitContainers, fmt.Sprint("init", i), true)
		} else {
			add(&pod.Spec.InitContainers, fmt.Sprint("side", i), false, sidecar, handlers)
		}
	}
	for i := range 1 + d.roll(3) {
		add(&pod.Spec.Containers, fmt.Sprint("app", i), pod.Spec.RestartPolicy != always && d.roll(2) == 0, handlers)
	}
	return pod
}

func disturb(r *rig, d *dice, pod *v1.Pod) {
	victim := pick(d, slices.Collect(podspec.All(pod))...)
	switch d.roll(7) {
	case 0, 1:
		r.crash(pod, victim.Name, int32(d.roll(2)))
	case 2:
		r.killSandbox(pod)
	case 3:
		r.start()
	case 4:
		r.edit(pod, func(pod *v1.Pod) {
			c, _ := podspec.Find(pod, victim.Name)
			c.Image = victim.Name + "2"
		})
	case 5:
		r.tamperWith(pod, victim.Name, func(_ *simPod, c *nodekit.ContainerState) {
			if c.Phase == nodekit.ContainerRunning {
				c.Phase = nodekit.ContainerUnknown
			}
		})
	case 6:
		if d.roll(4) == 0 {
			r.delete(pod, int64(d.roll(40)))
		}
	}
}

// checkConverged requires that what should run does, that nothing else does, that
// the status says so, and that the agent has come to rest.
func checkConverged(t *testing.T, r *rig, pod *v1.Pod) {
	snapshot := r.store.Get(pod.UID)
	if snapshot == nil {
		return // It was deleted.
	}
	pod = snapshot.Pod
	status := r.status(pod)
	ended := status.Phase == v1.PodSucceeded || status.Phase == v1.PodFailed
	if pod.DeletionTimestamp != nil || !ended && status.Phase != v1.PodRunning || ended && pod.Spec.RestartPolicy == always {
		t.Fatalf("policy %s, deletion %v, status %s", pod.Spec.RestartPolicy, pod.DeletionTimestamp, summary(status))
	}
	state, err := r.ObservePod(t.Context(), pod.UID)
	if err != nil {
		t.Fatal(err)
	}
	if (state.ReadySandbox() == nil) != ended {
		t.Errorf("status %s with sandboxes %v", summary(status), state.Sandboxes)
	}
	appRuns := false
	for c := range podspec.All(pod) {
		instance := state.Newest(c.Name)
		runs := instance != nil && alive(instance)
		appRuns = appRuns || runs && c.Kind == podspec.App
		shown := slices.ContainsFunc(containerStatuses(status), func(s v1.ContainerStatus) bool { return s.Name == c.Name && s.State.Running != nil })
		var due bool
		switch {
		case ended, c.Kind == podspec.Init:
		case instance == nil:
			// Under Never, one whose start is in doubt is removed and shown as ended.
			due = statusOf(status, c.Name).State.Terminated == nil || c.Policy(pod) != never
		case runs:
			due = true
		default:
			due = c.Restarts(pod, instance)
		}
		if runs != shown || runs != due || runs && instance.Image != c.Image {
			t.Errorf("%s: runs %v, shown %v, due %v: %+v; status %s", c.Name, runs, shown, due, instance, summary(status))
		}
	}
	if appRuns == ended {
		t.Errorf("status %s, though an app container runs: %v", summary(status), appRuns)
	}
	before := r.takeTimeline()
	r.advance(10 * time.Minute)
	if after := r.takeTimeline(); len(after) > 0 {
		t.Errorf("the agent did not come to rest: %q", after)
	}
	if t.Failed() {
		t.Log(strings.Join(before, "\n"))
	}
}

func statusOf(s *v1.PodStatus, name string) v1.ContainerStatus {
	all := containerStatuses(s)
	return all[slices.IndexFunc(all, func(c v1.ContainerStatus) bool { return c.Name == name })]
}

func checkHistory(t *testing.T, history []*v1.PodStatus) {
	counts := map[string]int32{}
	var final v1.PodPhase
	for _, s := range history {
		if final != "" && s.Phase != final {
			t.Errorf("the phase went from %s to %s", final, s.Phase)
		}
		if s.Phase == v1.PodSucceeded || s.Phase == v1.PodFailed {
			final = s.Phase
		}
		for _, c := range containerStatuses(s) {
			if c.RestartCount < counts[c.Name] || final != "" && c.State.Running != nil {
				t.Errorf("%s after restart count %d: %s", c.Name, counts[c.Name], summary(s))
			}
			counts[c.Name] = c.RestartCount
		}
	}
	if final == "" {
		t.Error("the pod went without a terminal phase")
	}
}
