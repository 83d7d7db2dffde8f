package status_test

import (
	"testing"
	"testing/synctest"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/status"
)

// Providers commonly keep one pod object, and edit its status in place.
func TestCallerMayEditItsPodInPlace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, api: newAPIServer()}
		r.Manager = newManager(r.api, status.Options{})
		defer start(r.Manager)()
		pod := r.api.put(newPod(never, "app")).DeepCopy()

		pod.Status = *statusOf(pod, running("app", 0))
		r.SetStatus(pod, &pod.Status)
		synctest.Wait()
		r.expect(isRunning, 1)

		pod.Status.ContainerStatuses[0].RestartCount = 5
		r.SetStatus(pod, &pod.Status)
		synctest.Wait()
		if got := r.api.get("pod").Status.ContainerStatuses[0].RestartCount; got != 5 {
			t.Errorf("the API server has a restart count of %d, want 5", got)
		}
	})
}

// After a relist, an informer reports a pod that was recreated as an update.
func TestNewUIDUnderAnOldNameForgetsTheOldPod(t *testing.T) {
	withRig(t, status.Options{}, func(t *testing.T, r *rig) {
		r.set(running("app", 0))
		r.edit(func(p *v1.Pod) { p.UID = "successor" })
		if r.Status(r.pod.UID) != nil {
			t.Error("the old pod is still remembered")
		}

		successor := r.api.get("pod")
		r.Forget(r.pod)
		r.SetStatus(successor, &successor.Status)
		synctest.Wait()
		r.expect(isRunning, 1)
	})
}

func TestStatusSetAfterTheDeletionIsNotKept(t *testing.T) {
	withRig(t, status.Options{}, func(t *testing.T, r *rig) {
		r.set(running("app", 0))
		last := r.api.get("pod")
		r.api.put(edited(last, func(p *v1.Pod) { p.UID = "successor" }))
		r.Forget(last)
		synctest.Wait()
		r.SetStatus(last, &last.Status)
		synctest.Wait()
		if r.Status(last.UID) != nil || r.Remembered() != 0 {
			t.Error("the deleted pod is still remembered")
		}
	})
}
