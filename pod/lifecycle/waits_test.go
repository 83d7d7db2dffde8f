package lifecycle_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

// wantWaits checks a pod's waits, each as "what, age[ of limit][, error][, retry]".
func (r *rig) wantWaits(pod *v1.Pod, want ...string) {
	r.t.Helper()
	var got []string
	for _, w := range r.control.Waits(pod.UID) {
		text := w.For
		if !w.Since.IsZero() {
			text += fmt.Sprint(", ", time.Since(w.Since))
		}
		if !w.Deadline.IsZero() {
			text += fmt.Sprint(" of ", w.Deadline.Sub(w.Since))
		}
		if w.Err != nil {
			text += fmt.Sprint(", ", w.Err)
		}
		if w.NextTry.After(time.Now()) {
			text += ", retry"
		}
		got = append(got, text)
	}
	if diff := cmp.Diff(want, got); diff != "" {
		r.t.Fatalf("waits (-want +got):\n%s", diff)
	}
}

func TestWaitsOfAStart(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.programs["init"] = program{runFor: 10 * second}
		pod := withInit(newPod("p", always, container("a", postStart(command("sleep", "5s")))), container("init"))
		pod.Spec.ReadinessGates = []v1.PodReadinessGate{{ConditionType: "lb"}}
		const gate = `the condition of its readiness gate "lb" to be set to True, `
		r.start()
		r.create(pod)
		r.advance(4 * second)
		r.wantWaits(pod, `init container "init" to finish, 4s`, gate+"4s")
		r.advance(8 * second)
		r.wantWaits(pod, gate+"12s", `container "a" to start, 2s`)
		r.advance(8 * second)
		r.edit(pod, func(pod *v1.Pod) {
			pod.Status.Conditions = append(pod.Status.Conditions, v1.PodCondition{Type: "lb", Status: v1.ConditionTrue})
		})
		r.wantWaits(pod)
	})
}

func TestWaitsOfACrashLoop(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.programs["a"] = program{runFor: second, code: 3}
		r.start()
		pod := r.create(newPod("p", always, container("a")))
		r.advance(6 * second)
		r.wantWaits(pod, `the end of container "a"'s crash back-off of 10s, 4s, it exited with code 3, retry`)
		if due := time.Until(r.control.Waits(pod.UID)[0].NextTry); due != 6*second {
			t.Errorf("the next try is in %v, want 6s", due)
		}
	})
}

func TestWaitsOfAStop(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.programs["a"] = program{stopDelay: time.Hour}
		r.start()
		pod := r.create(withInit(newPod("p", always, container("a", preStop(command("sleep", "20s")))), container("side", sidecar)))
		r.delete(pod, 100)
		const side = `other containers to exit, before sidecar "side" is stopped, `
		r.advance(12 * second)
		r.wantWaits(pod, side+"12s of 1m40s", `the preStop hook of container "a", 12s of 1m40s`)
		r.advance(18 * second)
		r.wantWaits(pod, side+"30s of 1m40s", `container "a" to exit, because the pod is ending, 10s of 1m20s`)
	})
}

func TestWaitsOnTheRuntime(t *testing.T) {
	for call, want := range map[string][]string{
		"run sandbox": {"its sandbox and network to be made, 1m0s, Failed to create pod sandbox: no, retry"},
		"observe":     {"the runtime to report the pod's state, 1m0s, no, retry"},
	} {
		withRig(t, func(t *testing.T, r *rig) {
			r.before = func(_ context.Context, called string, _ types.UID) error {
				if called == call {
					return errors.New("no")
				}
				return nil
			}
			r.start()
			pod := r.create(newPod("p", always, container("a")))
			r.advance(time.Minute)
			r.wantWaits(pod, want...)
		})
	}
}

func TestWaitsBeforeAWorker(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.startUnsynced()
		pod := r.create(newPod("p", always, container("a")))
		r.wantWaits(pod, "the node's sources to list their pods, because those that already run go first")
		r.syncAPI()
		r.store.MarkSynced(nodekit.SourceFile)
		r.advance(second)
		r.wantWaits(pod)
	})
}

func TestAHandlersOutputIsOnlyInTheStatus(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.unwell["x"] = true
		var seen []string
		r.options.Observer = failures(func(err error) { r.locked(func() { seen = append(seen, err.Error()) }) })
		r.start()
		pod := r.create(newPod("p", always, container("a", postStart(command("check", "x")))))
		const message = `exec handler ["check" "x"] failed: exit code 1`
		if diff := cmp.Diff([]string{message, message}, seen); diff != "" {
			t.Errorf("errors that an observer saw (-want +got):\n%s", diff)
		}
		if waiting := r.status(pod).ContainerStatuses[0].State.Waiting; waiting == nil || waiting.Message != message+`, output "unwell"` {
			t.Errorf("the container waits with %+v", waiting)
		}
	})
}

// failures is an observer of errors.
type failures func(error)

func (failures) Begin(ctx context.Context, _ nodekit.Operation) context.Context { return ctx }

func (f failures) End(_ context.Context, _ nodekit.Operation, result nodekit.OperationResult) {
	if result.Err != nil {
		f(result.Err)
	}
}
