package pacer

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// rig is a pacer with one slot, on a machine that is busy unless idle is set.
type rig struct {
	*Pacer
	t      *testing.T
	idle   atomic.Bool
	checks atomic.Int32

	mu    sync.Mutex
	letIn []string
}

func withRig(t *testing.T, test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t}
		r.Pacer = New(Options{Slots: 1, HasIdleCPU: func() bool {
			r.checks.Add(1)
			return r.idle.Load()
		}})
		test(t, r)
	})
}

func newPod(name string, priority int32) *v1.Pod {
	return &v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name)}, Spec: v1.PodSpec{Priority: &priority}}
}

// arrive has pods ask for their sandboxes, in that order.
func (r *rig) arrive(pods ...*v1.Pod) {
	for _, pod := range pods {
		go func() {
			if r.ConfigureSandbox(r.t.Context(), nodekit.SandboxArgs{Pod: pod}) == nil {
				r.mu.Lock()
				defer r.mu.Unlock()
				r.letIn = append(r.letIn, pod.Name)
			}
		}()
		synctest.Wait()
	}
}

// see shows the pacer a pod with a ready sandbox, and these containers.
func (r *rig) see(name string, containers ...nodekit.ContainerState) {
	state := &nodekit.PodState{Sandboxes: []nodekit.SandboxState{{ID: "current", Ready: true}}, Containers: containers}
	r.AmendStatus(nodekit.StatusArgs{Pod: newPod(name, 0), State: state})
}

var running = nodekit.ContainerState{Sandbox: "current", Phase: nodekit.ContainerRunning}

func (r *rig) wantLetIn(what, want string) {
	r.t.Helper()
	synctest.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	check.Equal(r.t, "pods let in "+what, fmt.Sprint(r.letIn), want)
}

func TestPodsStartByPriorityAndThenInTheirOrder(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.arrive(newPod("a", 0), newPod("low", -1), newPod("b", 0), newPod("c", 0), newPod("high", 10))
		r.wantLetIn("at first", "[a]")
		for _, name := range []string{"a", "high", "b", "c"} {
			r.see(name, running)
			synctest.Wait()
		}
		r.wantLetIn("in the end", "[a high b c low]")
	})
}

func TestASlotIsHeldUntilAContainerHasStarted(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.arrive(newPod("a", 0), newPod("b", 0), newPod("c", 0))
		r.see("a",
			nodekit.ContainerState{Sandbox: "current", Phase: nodekit.ContainerCreated},
			nodekit.ContainerState{Sandbox: "before the reboot", Phase: nodekit.ContainerExited})
		r.wantLetIn("before a start", "[a]")
		r.see("a", nodekit.ContainerState{Sandbox: "current", Phase: nodekit.ContainerExited})
		r.wantLetIn("after a short run", "[a b]")
		check.Must(t, r.ReleasePod(t.Context(), nodekit.EndArgs{UID: "b"}))
		r.wantLetIn("after a pod's end", "[a b c]")
	})
}

func TestACriticalPodNeverWaits(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		static := newPod("static", 0)
		static.Annotations = map[string]string{nodekit.SourceAnnotation: string(nodekit.SourceFile)}
		r.arrive(newPod("a", 0), newPod("high", 1000), newPod("critical", 2_000_000_000), static)
		r.wantLetIn("at once", "[a critical static]")
	})
}

func TestAHungPodLosesItsSlot(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.arrive(newPod("hung", 0), newPod("b", 0), newPod("c", 0))
		time.Sleep(time.Second)
		r.wantLetIn("after a second", "[hung b]")
		r.see("hung", running)
		r.wantLetIn("when it goes on after all", "[hung b]")
	})
}

func TestAPodThatOnlyWaitsLosesItsSlotSoon(t *testing.T) {
	for hasContainer, want := range map[bool]string{false: "[b]", true: "[]"} {
		withRig(t, func(t *testing.T, r *rig) {
			pod := newPod("a", 0)
			attempt, end := context.WithCancel(t.Context())
			check.Must(t, r.ConfigureSandbox(attempt, nodekit.SandboxArgs{Pod: pod}))
			r.arrive(newPod("b", 0))
			time.Sleep(300 * time.Millisecond)
			end()
			time.Sleep(50 * time.Millisecond)
			r.wantLetIn("just after the sandbox", "[]")
			if hasContainer {
				check.Must(t, r.ConfigureContainer(t.Context(), nodekit.ContainerArgs{Pod: pod}))
			}
			time.Sleep(50 * time.Millisecond)
			r.wantLetIn("a tenth of a second after it", want)
			time.Sleep(600 * time.Millisecond)
			r.wantLetIn("after a second", "[b]")
		})
	}
}

func TestNoPodWaitsWhileACPUIsIdle(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.arrive(newPod("a", 0), newPod("b", 0), newPod("c", 0))
		r.idle.Store(true)
		time.Sleep(50 * time.Millisecond)
		r.wantLetIn("on an idle machine", "[a b c]")
		checks := r.checks.Load()
		time.Sleep(time.Minute)
		check.Equal(t, "checks while no pod waits", r.checks.Load()-checks, 0)
	})
}

func TestAPodWithASandboxDoesNotWait(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.see("resized")
		r.see("lost")
		r.AmendStatus(nodekit.StatusArgs{Pod: newPod("lost", 0), State: &nodekit.PodState{}})
		r.arrive(newPod("a", 0), newPod("lost", 0), newPod("resized", 0))
		r.wantLetIn("at once", "[a resized]")

		for _, uid := range []types.UID{"resized", "lost", "a"} {
			r.see(string(uid), running)
			synctest.Wait()
		}
		for _, uid := range []types.UID{"resized", "lost", "a"} {
			check.Must(t, r.ReleasePod(t.Context(), nodekit.EndArgs{UID: uid}))
		}
		check.Equal(t, "pods that are remembered", len(r.sandboxed)+len(r.holders), 0)
	})
}

func TestAPodThatIsDeletedLeavesTheQueue(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.arrive(newPod("a", 0))
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		if err := r.ConfigureSandbox(ctx, nodekit.SandboxArgs{Pod: newPod("deleted", 0)}); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v, want the context's error", err)
		}
		r.arrive(newPod("b", 0))
		r.see("a", running)
		r.wantLetIn("next", "[a b]")
	})
}

func TestLeavesCPUIdle(t *testing.T) {
	for loadavg, want := range map[string]bool{
		"9.32 0.11 0.04 1/180 4711\n":  true,
		"0.32 0.11 0.04 2/180 4711\n":  true,
		"0.32 0.11 0.04 3/180 4711\n":  false,
		"0.00 0.00 0.00 40/180 4711\n": false,
		"":                             true,
	} {
		check.Equal(t, fmt.Sprintf("%q on two CPUs", loadavg), leavesCPUIdle(loadavg, 2), want)
	}
}
