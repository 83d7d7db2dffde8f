package lifecycle_test

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

func TestJobThatOutrunsItsPostStartIsNotRunAgain(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.programs["a"] = program{runFor: time.Millisecond}
		r.after = func(string) error {
			time.Sleep(2 * time.Millisecond)
			return nil
		}
		r.setUnwell("warm", true)
		r.start()
		r.create(newPod("p", onFailure, container("a", postStart(command("check", "warm"))), container("b")))
		r.advance(10 * time.Minute)
		r.wantRuns("a", 1)
	})
}

func TestProbesKillOutlivesASuccessorThatNeverStarted(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		var hang atomic.Bool
		r.options.Hooks = []nodekit.Hook{&spy{rig: r, fail: func(ctx context.Context, step string) error {
			if hang.Load() && strings.HasPrefix(step, "before") {
				return pause(ctx, time.Hour)
			}
			return nil
		}}}
		r.start()
		pod := r.create(newPod("p", onFailure, container("a", func(c *v1.Container) { c.LivenessProbe = probe("alive", 1) })))
		hang.Store(true)
		r.setUnwell("alive", true)
		r.advance(5 * second)
		r.tamper(pod, func(*simPod) {}) // The worker sees the successor as created.
		r.advance(second)

		r.kill()
		hang.Store(false)
		r.setUnwell("alive", false)
		r.start()
		r.advance(time.Minute)
		r.wantStatus(pod, "Running a=ready#2")
	})
}

func TestStaticJobThatTheNodeFailedStaysFailed(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		pod := static("p", "p", container("a"))
		pod.Spec.RestartPolicy = never
		pod.Spec.ActiveDeadlineSeconds = new(int64(10))
		r.start()
		r.store.Put(nodekit.SourceFile, pod)
		r.advance(time.Minute)
		failed := summary(r.status(pod))

		r.kill()
		r.startUnsynced()
		r.store.Put(nodekit.SourceFile, pod)
		r.store.MarkSynced(nodekit.SourceFile)
		r.syncAPI()
		r.advance(5 * second)
		r.wantStatus(pod, failed)
	})
}

func TestStaticJobThatRetriesOutlivesADisruption(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.programs["a"] = program{stopDelay: time.Hour}
		pod := static("p", "p", container("a"))
		pod.Spec.RestartPolicy = v1.RestartPolicyOnFailure
		r.start()
		r.store.Put(nodekit.SourceFile, pod)
		r.advance(time.Minute)
		r.beginEviction(pod)
		r.advance(time.Minute)

		r.kill()
		r.startUnsynced()
		r.store.Put(nodekit.SourceFile, pod)
		r.store.MarkSynced(nodekit.SourceFile)
		r.syncAPI()
		r.advance(time.Minute)
		r.wantStatus(pod, "Running a=ready#1")
	})
}

// oneTooMany has room for the pod "critical" only if another leaves.
type oneTooMany struct{ preempted *atomic.Bool }

func (oneTooMany) HookName() string                                  { return "one-too-many" }
func (oneTooMany) AdmitPod(context.Context, nodekit.AdmitArgs) error { return nil }

func (oneTooMany) ProposePod(_ context.Context, args nodekit.ProposeArgs) error {
	if args.Pod.Name == "critical" && args.Leaving.Len() == 0 {
		return &nodekit.RefusalError{Reason: "OutOfcpu"}
	}
	return nil
}

func (oneTooMany) ChooseVictims(_ context.Context, args nodekit.ProposeArgs) []types.UID {
	if args.Leaving.Len() > 0 {
		return nil
	}
	return []types.UID{"bystander"}
}

func (h oneTooMany) Preempt(_ context.Context, args nodekit.PreemptArgs) {
	if len(args.Victims) > 0 {
		h.preempted.Store(true)
	}
}

func TestRestartKeepsCountingOnAnEvictedPodsRoom(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		var preempted atomic.Bool
		r.options.Hooks = []nodekit.Hook{oneTooMany{&preempted}}
		r.programs["a"] = program{stopDelay: 15 * second}
		r.start()
		pod := r.create(newPod("p", always, container("a")))
		r.create(newPod("bystander", always, container("b")))
		r.beginEviction(pod)
		critical := newPod("critical", always, container("c"))
		critical.Spec.Priority = new(int32(2000001000))
		r.create(critical)

		r.kill()
		r.before = slowly("observe", 5*time.Millisecond)
		r.start()
		r.advance(second)
		if preempted.Load() {
			t.Error("the bystander was preempted")
		}
	})
}

func TestContainerThatIsFoundAgainIsSpared(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		var down atomic.Bool
		r.before = func(_ context.Context, call string, _ types.UID) error {
			if call == "stop" && down.Load() {
				return errors.New("unavailable")
			}
			return nil
		}
		r.start()
		pod := r.create(newPod("p", never, container("a")))
		down.Store(true)
		for _, phase := range []nodekit.ContainerPhase{nodekit.ContainerUnknown, nodekit.ContainerRunning} {
			r.tamperWith(pod, "a", func(_ *simPod, c *nodekit.ContainerState) { c.Phase = phase })
			r.advance(second)
		}
		down.Store(false)
		r.advance(time.Minute)
		r.wantStatus(pod, "Running a=ready")
	})
}

func TestStartThatCompletesDuringTheRelease(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.start()
		pod := r.create(newPod("p", always, container("a")))
		r.kill()
		r.tamperWith(pod, "a", func(_ *simPod, c *nodekit.ContainerState) { c.Phase = nodekit.ContainerCreated })
		r.delete(pod, 30)
		r.options.Hooks = []nodekit.Hook{&spy{rig: r, fail: func(_ context.Context, step string) error {
			name, _, _ := strings.Cut(step, " ")
			time.Sleep(map[string]time.Duration{"release": second, "prepare": 2 * second}[name])
			return nil
		}}}
		r.start()
		r.advance(50 * time.Millisecond)
		r.tamperWith(pod, "a", func(_ *simPod, c *nodekit.ContainerState) { c.Phase = nodekit.ContainerRunning })
		r.advance(time.Minute)
		r.wantGone(pod)
	})
}

func TestChurnDoesNotHastenTheRuntimesRetries(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		var attempts atomic.Int32
		r.before = func(_ context.Context, call string, _ types.UID) error {
			if call != "run sandbox" {
				return nil
			}
			attempts.Add(1)
			return errors.New("no address is free")
		}
		r.start()
		pod := r.create(newPod("p", always, container("a")))
		for i := range 50 {
			r.control.Wake(pod.UID)
			r.edit(pod, func(next *v1.Pod) {
				next.Annotations = map[string]string{"n": strconv.Itoa(i)}
				next.Generation = pod.Generation // The API server counts only changes of the spec.
			})
			r.advance(second / 2)
		}
		churned := attempts.Load()
		if churned < 5 || churned > 10 {
			t.Errorf("there were %d attempts in 25 s", churned)
		}
		r.control.WakeAll()
		r.advance(0)
		if attempts.Load() != churned+1 {
			t.Error("a change of the network did not end the wait")
		}
	})
}
