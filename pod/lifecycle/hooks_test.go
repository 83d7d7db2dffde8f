package lifecycle_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/lifecycle"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/status"
)

// spy takes part in every step. If it has a name, it notes each in the timeline.
type spy struct {
	rig       *rig
	name      string
	fail      func(ctx context.Context, step string) error
	leftovers []types.UID
}

func failing(step string, err error) func(context.Context, string) error {
	return func(_ context.Context, current string) error {
		if strings.HasPrefix(current, step) {
			return err
		}
		return nil
	}
}

func (s *spy) step(ctx context.Context, format string, args ...any) error {
	step := fmt.Sprintf(format, args...)
	if s.name != "" {
		s.rig.locked(func() { s.rig.note("%s: %s", s.name, step) })
	}
	if s.fail == nil {
		return nil
	}
	return s.fail(ctx, step)
}

func (s *spy) HookName() string { return s.name }

func (s *spy) AdmitPod(ctx context.Context, a nodekit.AdmitArgs) error {
	return s.step(ctx, "admit %s beside %d", a.Pod.UID, len(slices.Collect(a.Active)))
}

func (s *spy) RestorePod(ctx context.Context, a nodekit.RestoreArgs) {
	_ = s.step(ctx, "restore %s", a.Pod.UID)
}

func (s *spy) PreparePod(ctx context.Context, a nodekit.PodArgs) error {
	return s.step(ctx, "prepare %s", a.Pod.UID)
}

func (s *spy) UpdatePod(ctx context.Context, a nodekit.PodArgs) error {
	return s.step(ctx, "update %v", a.Pod.Labels)
}

func (s *spy) ConfigureSandbox(ctx context.Context, a nodekit.SandboxArgs) error {
	a.Options.Hostname += s.name
	return s.step(ctx, "sandbox")
}

func (s *spy) ConfigureContainer(ctx context.Context, a nodekit.ContainerArgs) error {
	return s.step(ctx, "container %s on %s %v", a.Container.Image, a.Sandbox.Hostname, a.PodIPs)
}

func (s *spy) ConfigureCgroup(ctx context.Context, _ nodekit.CgroupArgs) error {
	return s.step(ctx, "cgroup")
}

func (s *spy) BeforeContainerStart(ctx context.Context, a nodekit.StartArgs) error {
	return s.step(ctx, "before %s", a.Container.Name)
}

func (s *spy) AmendStatus(a nodekit.StatusArgs) { a.Status.NominatedNodeName = "amended" }

func (s *spy) ReleasePod(ctx context.Context, a nodekit.EndArgs) error {
	return s.step(ctx, "release %s at %s", a.UID, s.phase(a.UID))
}

func (s *spy) CleanUpPod(ctx context.Context, a nodekit.EndArgs) error {
	return s.step(ctx, "clean %s at %s", a.UID, s.phase(a.UID))
}

func (s *spy) ListLeftovers(context.Context) ([]types.UID, error) { return s.leftovers, nil }

func (s *spy) phase(uid types.UID) v1.PodPhase {
	history := s.rig.history(&v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}})
	if len(history) == 0 {
		return "none"
	}
	return history[len(history)-1].Phase
}

// kubernetes#106884: a pod is released before it shows as finished.
func TestHookOrder(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.options.Hooks = []nodekit.Hook{&spy{rig: r, name: "x"}, &spy{rig: r, name: "y"}}
		r.start()
		pod := r.create(newPod("p", never, container("a")))
		r.wantOrder(
			"0s x: admit p beside 0", "0s y: admit p beside 0", "0s x: prepare p", "0s y: prepare p",
			"0s x: sandbox", "0s y: sandbox", "0s sandbox p",
			"0s x: container a on xy [127.0.0.9]", "0s y: container a on xy [127.0.0.9]", "0s x: cgroup", "0s y: cgroup",
			"0s x: before a", "0s y: before a", "0s start a")
		r.edit(pod, func(pod *v1.Pod) { pod.Labels = map[string]string{"k": "v"} })
		r.wantOrder("0s x: update map[k:v]", "0s y: update map[k:v]")
		r.crash(pod, "a", 0)
		r.wantOrder("0s exit a 0", "0s unsandbox p",
			"0s y: release p at Running", "0s x: release p at Running", "0s y: clean p at Succeeded", "0s x: clean p at Succeeded")
		if r.status(pod).NominatedNodeName != "amended" {
			t.Error("the status was not amended")
		}
	})
}

func TestRefusalIsRolledBack(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		refusal := &nodekit.RefusalError{Reason: "OutOfcpu", Message: "no CPU"}
		r.options.Hooks = []nodekit.Hook{&spy{rig: r, name: "x"}, &spy{rig: r, fail: failing("admit p", refusal)}}
		r.start()
		pod := r.create(newPod("p", always, container("a")))
		r.wantOrder("0s x: admit p beside 0", "0s x: release p at none", "0s x: release p at none", "0s x: clean p at Failed")
		r.wantStatus(pod, "Failed/OutOfcpu")
		r.wantEvent("p  OutOfcpu: no CPU")
	})
}

func TestPodThatIsStillStoppingCostsNoOtherItsLife(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.programs["a"] = program{stopDelay: 5 * second}
		r.options.Hooks = []nodekit.Hook{&spy{rig: r, fail: failing("admit next beside 1", &nodekit.RefusalError{Reason: "NodePorts"})}}
		r.start()
		r.store.Put(nodekit.SourceFile, static("old", "old", container("a")))
		r.advance(second)
		r.store.Remove("old")
		next := r.create(newPod("next", always, container("b")))
		r.advance(time.Minute)
		r.wantStatus(next, "Running b=ready")
	})
}

func TestRunningPodsAreRestoredBeforeNewOnesAreAdmittedOldestFirst(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.start()
		running := newPod("running", always, container("a"))
		running.CreationTimestamp = metav1.Unix(3, 0)
		r.create(running)
		r.stop()
		for name, created := range map[string]int64{"younger": 2, "older": 1} {
			r.api[types.UID(name)] = newPod(name, always, container("a"))
			r.api[types.UID(name)].CreationTimestamp = metav1.Unix(created, 0)
		}
		var steps []string
		r.options.Hooks = []nodekit.Hook{&spy{rig: r, fail: func(_ context.Context, step string) error {
			if strings.HasPrefix(step, "admit") || strings.HasPrefix(step, "restore") {
				steps = append(steps, step)
			}
			return nil
		}}}
		r.start()
		if got, want := strings.Join(steps, ", "), "restore running, admit older beside 1, admit younger beside 2"; got != want {
			t.Errorf("steps are %q, want %q", got, want)
		}
	})
}

func TestFailedHookIsRetried(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		var attempts atomic.Int32
		var mended atomic.Bool
		r.options.Hooks = []nodekit.Hook{&spy{rig: r, fail: func(_ context.Context, step string) error {
			if step != "prepare p" || mended.Load() {
				return nil
			}
			attempts.Add(1)
			return &nodekit.WaitError{Reason: "FailedMount", Err: errors.New("no such secret")}
		}}}
		r.start()
		pod := r.create(newPod("p", always, container("a")))
		r.advance(55 * second)
		if n := attempts.Load(); n < 10 || n > 15 || len(r.events) != 1 {
			t.Errorf("%d attempts made the events %q, want 10 to 15 and one event", n, r.events)
		}
		r.wantEvent("p  FailedMount: no such secret")
		mended.Store(true)
		r.control.Wake(pod.UID)
		r.wantOrder("55s sandbox p", "55s start a")
	})
}

func TestASandboxHooksContextLastsUntilTheSandboxIsMade(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.before = func(_ context.Context, call string, _ types.UID) error {
			if call == "run sandbox" {
				time.Sleep(5 * second)
			}
			return nil
		}
		var lasted atomic.Int64
		r.options.Hooks = []nodekit.Hook{&spy{rig: r, fail: func(ctx context.Context, step string) error {
			if began := time.Now(); step == "sandbox" {
				context.AfterFunc(ctx, func() { lasted.Store(int64(time.Since(began))) })
			}
			return nil
		}}}
		r.start()
		r.create(newPod("p", always, container("a")))
		r.advance(time.Minute)
		if got := time.Duration(lasted.Load()); got != 5*second {
			t.Errorf("the context lasted %v, want 5s", got)
		}
	})
}

func TestWaitingContainerDelaysNoOther(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		wait := &nodekit.WaitError{Reason: "ImagePullBackOff", Err: errors.New("no image"), RetryAfter: time.Hour, Quiet: true}
		r.options.Hooks = []nodekit.Hook{&spy{rig: r, fail: failing("container a ", wait)}}
		r.start()
		pod := r.create(newPod("p", always, container("a"), container("b")))
		r.wantStatus(pod, "Pending a=ImagePullBackOff b=ready")
		if events := strings.Join(r.events, "\n"); strings.Contains(events, "no image") {
			t.Errorf("a quiet error made an event:\n%s", events)
		}
		r.edit(pod, func(pod *v1.Pod) { pod.Spec.Containers[0].Image = "fixed" })
		r.wantStatus(pod, "Running a=ready b=ready")
	})
}

func TestEndlessPullIsCancelled(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.options.Hooks = []nodekit.Hook{&spy{rig: r, fail: func(ctx context.Context, step string) error {
			if strings.HasPrefix(step, "container a ") {
				<-ctx.Done()
			}
			return ctx.Err()
		}}}
		r.start()
		edited, deleted := r.create(newPod("edited", always, container("a"))), r.create(newPod("deleted", always, container("a")))
		r.edit(edited, func(pod *v1.Pod) { pod.Spec.Containers[0].Image = "small" })
		r.wantStatus(edited, "Running a=ready")
		r.delete(deleted, 30)
		r.wantGone(deleted)
	})
}

func TestFailedReleaseAndCleanUpHoldThePod(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		var broken atomic.Value
		broken.Store("release")
		r.options.Hooks = []nodekit.Hook{&spy{rig: r, fail: func(ctx context.Context, step string) error {
			return failing(broken.Load().(string), errors.New("busy"))(ctx, step)
		}}}
		r.start()
		pod := r.create(newPod("p", always, container("a")))
		r.delete(pod, 30)
		r.advance(time.Minute)
		r.wantStatus(pod, "Running a=exit0")

		broken.Store("clean")
		r.start() // Both steps are taken up again after a restart.
		r.advance(time.Minute)
		r.wantStatus(pod, "Succeeded a=exit0")
		if r.store.Get(pod.UID).Removed {
			t.Error("the deletion was completed before the cleanup")
		}
		broken.Store("nothing")
		r.advance(10 * second)
		r.wantGone(pod)
	})
}

func TestLeftoversAreCleanedUpOnceAllSourcesHaveSynced(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.start()
		r.create(newPod("alive", always, container("a")))
		r.takeTimeline()
		r.options.Hooks = []nodekit.Hook{&spy{rig: r, name: "x", leftovers: []types.UID{"alive", "gone"}}}
		r.startUnsynced()
		r.syncAPI()
		r.wantOrder("0s x: restore alive", "0s x: prepare alive")
		r.store.MarkSynced(nodekit.SourceFile)
		r.wantOrder("0s x: release gone at none", "0s x: clean gone at none")
	})
}

type misspelt struct{}

func (misspelt) HookName() string                               { return "misspelt" }
func (misspelt) Admit(context.Context, nodekit.AdmitArgs) error { return nil }

func TestHookWithNoStepIsRefused(t *testing.T) {
	statuses, _ := status.New(nil, status.Options{})
	_, err := lifecycle.New(store.New(), newSim(), statuses, lifecycle.Options{Hooks: []nodekit.Hook{misspelt{}}})
	if err == nil || !strings.Contains(err.Error(), "misspelt") {
		t.Errorf("the error is %v", err)
	}
}

type unwatchable struct{ lifecycle.Runtime }

func (unwatchable) Watch(context.Context, func(lifecycle.Report)) error { return errors.ErrUnsupported }

func TestFailedWatchStopsTheManager(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		statuses, _ := status.New(nil, status.Options{})
		manager, _ := lifecycle.New(store.New(), unwatchable{}, statuses, lifecycle.Options{})
		if err := manager.Run(t.Context()); !errors.Is(err, errors.ErrUnsupported) {
			t.Errorf("Run returned %v", err)
		}
	})
}
