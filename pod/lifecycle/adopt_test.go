package lifecycle_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

// kubernetes#100277, kubernetes#99708
func TestRestartChangesNothing(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.programs["job"] = program{runFor: second}
		r.options.Hooks = []nodekit.Hook{&spy{rig: r, name: "admitter"}}
		r.start()
		pod := r.create(newPod("p", always, container("a", func(c *v1.Container) { c.ReadinessProbe = probe("ready", 1) })))
		job := r.create(newPod("job", onFailure, container("job")))
		r.advance(time.Minute)
		before := map[*v1.Pod][]*v1.PodStatus{pod: r.history(pod), job: r.history(job)}
		r.takeTimeline()

		r.options.Hooks = []nodekit.Hook{&spy{rig: r, name: "refuser", fail: failing("admit", &nodekit.RefusalError{Reason: "No"})}}
		r.start()
		r.advance(time.Minute)
		for pod, history := range before {
			for _, s := range r.history(pod)[len(history):] {
				if diff := cmp.Diff(history[len(history)-1], s); diff != "" {
					t.Errorf("the status of %s changed:\n%s", pod.Name, diff)
				}
			}
		}
		if r.calls["start"] != 2 || r.calls["stop"] != 0 {
			t.Errorf("calls: %v", r.calls)
		}
	})
}

// kubernetes#136910
func TestStartedSidecarLetsAppRestartAfterAgentRestart(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.start()
		pod := r.create(withInit(newPod("p", always, container("a")), container("s", sidecar, func(c *v1.Container) { c.StartupProbe = probe("started", 1) })))
		r.advance(5 * second)
		r.stop()
		r.setUnwell("started", true)
		r.crash(pod, "a", 1)
		r.start()
		r.advance(time.Minute)
		r.wantStatus(pod, "Running s=ready a=ready#1")
	})
}

func TestRuntimeThatLostItsState(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.start()
		service, job := r.create(newPod("service", always, container("a"))), r.create(newPod("job", never, container("b")))
		r.stop()
		r.locked(func() { clear(r.pods) })
		r.start()
		r.wantStatus(service, "Running a=ready#1")
		r.wantStatus(job, "Failed b=exit137")
	})
}

func static(name, uid string, c v1.Container) *v1.Pod {
	pod := newPod(name, always, c)
	pod.UID, pod.Generation = types.UID(uid), 0
	return pod
}

func TestOrphanWaitsForItsOwnSource(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.start()
		fromAPI := r.create(newPod("api", always, container("a")))
		r.store.Put(nodekit.SourceFile, static("file", "file", container("f")))
		r.takeTimeline()
		r.stop()
		delete(r.api, fromAPI.UID)

		r.startUnsynced()
		r.advance(time.Hour)
		r.wantOrder()
		r.store.MarkSynced(nodekit.SourceFile)
		r.advance(time.Hour)
		r.wantOrder("0s signal f, grace 2s", "0s exit f 0", "0s unsandbox file")
		r.syncAPI()
		r.wantOrder("0s signal a, grace 2s", "0s exit a 0", "0s unsandbox api")
		r.wantGone(fromAPI)
	})
}

func TestPartialListDrivesNoCleanUp(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.start()
		pod := r.create(newPod("p", always, container("a")))
		r.takeTimeline()
		r.stop()
		delete(r.api, pod.UID)
		r.partial = true
		r.start()
		r.advance(time.Hour)
		r.wantOrder()
		r.locked(func() { r.partial = false })
		r.advance(relistPeriod)
		r.wantGone(pod)
	})
}

func TestStaticPodsNeedNoAPIServer(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		pod := static("p", "p", container("a"))
		boot := func() {
			r.startUnsynced()
			r.store.Put(nodekit.SourceFile, pod)
			r.store.MarkSynced(nodekit.SourceFile)
		}
		boot()
		r.wantOrder("0s sandbox p", "0s start a")
		r.stop()
		r.crash(pod, "a", 1)
		boot()
		r.advance(time.Minute)
		r.wantOrder("0s exit a 1", "2s start a")
	})
}

func TestAdoptedStaticPodKeepsItsMirrorsStatus(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		pod := static("p", "p", container("a", func(c *v1.Container) { c.ReadinessProbe = probe("ready", 1) }))
		r.start()
		r.store.Put(nodekit.SourceFile, pod)
		r.advance(time.Minute)
		published, seen := r.status(pod), len(r.history(pod))

		r.startUnsynced()
		r.store.Put(nodekit.SourceFile, pod)
		r.store.MarkSynced(nodekit.SourceFile)
		r.advance(second)
		r.store.SetMirror(pod.UID, &v1.Pod{Status: *published})
		r.syncAPI()
		r.advance(time.Minute)
		if diff := cmp.Diff([]*v1.PodStatus{published}, r.history(pod)[seen:]); diff != "" {
			t.Error(diff)
		}
	})
}

func TestStaticPodIsNotHeldToItsMirrorsEnd(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		pod := static("p", "p", container("a"))
		r.start()
		r.store.Put(nodekit.SourceFile, pod)
		r.advance(time.Minute)

		r.startUnsynced()
		r.store.Put(nodekit.SourceFile, pod)
		r.store.SetMirror(pod.UID, &v1.Pod{Status: v1.PodStatus{Phase: v1.PodFailed, Reason: "Terminated"}})
		r.store.MarkSynced(nodekit.SourceFile)
		r.syncAPI()
		r.advance(time.Minute)
		r.wantStatus(pod, "Running a=ready")
	})
}

// kubernetes#104648
func TestOldStaticPodEndsBeforeTheNewStarts(t *testing.T) {
	for _, nextUID := range []string{"old", "new"} {
		withRig(t, func(_ *testing.T, r *rig) {
			r.programs["a"] = program{stopDelay: 5 * second}
			r.start()
			r.store.Put(nodekit.SourceFile, static("p", "old", container("a")))
			r.takeTimeline()
			r.store.Remove("old")
			next := static("p", nextUID, container("a"))
			r.store.Put(nodekit.SourceFile, next)
			r.advance(time.Minute)
			r.wantOrder("0s signal a, grace 30s", "5s exit a 0", "5s unsandbox old", "5s sandbox "+nextUID, "5s start a")
			r.wantStatus(next, "Running a=ready")
		})
	}
}

func TestStaticPodChangedWhileTheAgentWasDown(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.programs["a"] = program{stopDelay: second}
		r.start()
		r.store.Put(nodekit.SourceFile, static("p", "old", container("a")))
		r.takeTimeline()
		r.startUnsynced()
		r.store.Put(nodekit.SourceFile, static("p", "new", container("b")))
		r.store.MarkSynced(nodekit.SourceFile)
		r.advance(time.Minute)
		r.wantOrder("0s signal a, grace 2s", "1s exit a 0", "1s unsandbox old", "1s sandbox new", "1s start b")
	})
}

func TestOrphansQueueButStaticOnesDoNot(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.start()
		r.store.Put(nodekit.SourceFile, static("p", "old", container("a")))
		r.takeTimeline()

		var cleaning atomic.Int32
		stuck := &spy{rig: r, fail: func(ctx context.Context, step string) error {
			if strings.HasPrefix(step, "clean gone") {
				cleaning.Add(1)
				<-ctx.Done()
			}
			return nil
		}}
		for i := range 40 {
			stuck.leftovers = append(stuck.leftovers, types.UID(fmt.Sprint("gone-", i)))
		}
		r.options.Hooks = []nodekit.Hook{stuck}
		r.partial = true // The queue fills before the static orphan is found.
		r.start()
		r.locked(func() { r.partial = false })
		r.advance(relistPeriod)
		r.wantOrder("30s signal a, grace 2s", "30s exit a 0", "30s unsandbox old")
		if got := cleaning.Load(); got != 16 {
			t.Errorf("%d orphans are being cleaned up at once, want 16", got)
		}
	})
}

func TestPodThatCannotBePreparedIsLeftRunning(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.start()
		pod := r.create(newPod("p", always, container("a", func(c *v1.Container) { c.LivenessProbe = probe("alive", 1) })))
		r.advance(time.Minute)
		r.options.Hooks = []nodekit.Hook{&spy{rig: r, fail: failing("prepare", &nodekit.RefusalError{Reason: "No"})}}
		r.start()
		r.setUnwell("alive", true)
		r.advance(time.Minute)
		r.wantStatus(pod, "Running a=ready")
	})
}
