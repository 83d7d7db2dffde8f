package lifecycle

import (
	"context"
	"errors"
	"fmt"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
)

// admission lets one pod at a time onto the node, by the steps that
// [nodekit.Admitter] describes.
type admission struct {
	hooks *hooks
	// wake has a pod that waits try again.
	wake func(types.UID)
	// deciding serialises the hooks of admission and the Restorers.
	deciding background.Mutex
	pods     occupancy
}

func (a *admission) init(store Store, hooks *hooks, wake func(types.UID)) {
	a.hooks, a.wake = hooks, wake
	a.pods.init(store)
}

// admit returns nil if the pod may run, and a *nodekit.RefusalError if it never will.
func (a *admission) admit(ctx context.Context, pod *v1.Pod) error {
	if err := checkRestartRules(pod); err != nil {
		return err
	}
	a.deciding.Lock()
	defer a.deciding.Unlock()
	if a.pods.isEnding(pod.UID) {
		return &nodekit.WaitError{Err: errors.New("the pod is ending"), Quiet: true}
	}
	// The hooks have kept what they reserved for a critical pod while it waited.
	if a.pods.isArriving(pod.UID) {
		if err := a.rollBack(ctx, pod.UID); err != nil {
			return err
		}
	}
	// From here on, a pod that is released wakes this one.
	releases := a.pods.beginWaiting(pod.UID)

	obstacle := a.propose(ctx, pod)
	if obstacle != nil {
		return a.waitForRoom(ctx, pod, obstacle)
	}
	obstacle = a.commit(ctx, pod)
	if obstacle == nil {
		a.pods.admit(pod.UID)
		return nil
	}
	if err := a.rollBack(ctx, pod.UID); err != nil {
		return errors.Join(obstacle, err)
	}
	if isRefusal(obstacle) && a.pods.mayHaveMoreRoom(releases) {
		return a.waitForRoom(ctx, pod, obstacle)
	}
	return obstacle
}

// propose returns nil if the pod fits now, and takes no room that is being made
// for another.
func (a *admission) propose(ctx context.Context, pod *v1.Pod) error {
	ask := func(args nodekit.ProposeArgs) error {
		return a.hooks.proposers.call(ctx, "ProposePod", func(ctx context.Context, hook nodekit.Proposer) error {
			return hook.ProposePod(ctx, args)
		})
	}
	if err := ask(nodekit.ProposeArgs{Pod: pod}); err != nil {
		return err
	}
	if !a.pods.othersArriving(pod.UID) {
		return nil
	}
	return ask(a.pods.forecast(pod).ProposeArgs)
}

func (a *admission) commit(ctx context.Context, pod *v1.Pod) error {
	args := nodekit.AdmitArgs{Pod: pod, Active: a.pods.others(pod.UID, nil)}
	return a.hooks.admitters.call(ctx, "AdmitPod", func(ctx context.Context, hook nodekit.Admitter) error {
		return hook.AdmitPod(ctx, args)
	})
}

// waitForRoom decides about a pod that can't be admitted now. It returns a refusal
// unless the pod may be admitted once other pods have gone, and preempts those if it must.
func (a *admission) waitForRoom(ctx context.Context, pod *v1.Pod, obstacle error) error {
	future := a.pods.forecast(pod)
	critical := nodekit.IsCritical(pod)
	var victims []types.UID
	if critical {
		a.hooks.preemptors.notify(ctx, "ChooseVictims", func(ctx context.Context, hook nodekit.Preemptor) {
			victims = hook.ChooseVictims(ctx, future.ProposeArgs)
		})
		future.leaveOut(victims)
	}
	if err := a.check(ctx, future); err != nil {
		return errors.Join(err, a.rollBack(ctx, pod.UID))
	}

	// The obstacle is not wrapped, or it would count as a refusal.
	wait := fmt.Errorf("waiting for other pods to stop: %s", obstacle.Error())
	if !critical {
		return errors.Join(wait, a.rollBack(ctx, pod.UID))
	}
	a.pods.keepRoom(pod.UID, victims)
	a.hooks.preemptors.notify(ctx, "Preempt", func(ctx context.Context, hook nodekit.Preemptor) {
		hook.Preempt(ctx, nodekit.PreemptArgs{Pod: pod, Victims: victims})
	})
	return &nodekit.WaitError{Err: wait, Quiet: len(victims) > 0}
}

// check asks every hook whether it would admit the pod to the node as it will be.
// Those that are not Proposers may reserve something.
func (a *admission) check(ctx context.Context, future forecast) error {
	args := nodekit.AdmitArgs{Pod: future.Pod, Active: a.pods.others(future.Pod.UID, future.Leaving)}
	return a.hooks.admitters.call(ctx, "CheckAdmission", func(ctx context.Context, h nodekit.Admitter) error {
		if proposer, ok := h.(nodekit.Proposer); ok {
			return proposer.ProposePod(ctx, future.ProposeArgs)
		}
		err := h.AdmitPod(ctx, args)
		// Such a hook may be counting a pod that has left its source. Whoever placed the
		// new pod could not see that one, which must not cost the new pod its life.
		_, holdsResources := h.(nodekit.Releaser)
		if holdsResources && future.removed != nil && isRefusal(err) {
			return fmt.Errorf("waiting for pod %s to stop: %s", describe(future.removed), err.Error())
		}
		return err
	})
}

func isRefusal(err error) bool {
	_, refused := errors.AsType[*nodekit.RefusalError](err)
	return refused
}

// restore counts in a pod that was admitted before the agent started.
func (a *admission) restore(ctx context.Context, pod *v1.Pod) {
	a.deciding.Lock()
	defer a.deciding.Unlock()
	a.hooks.restorers.notify(ctx, "RestorePod", func(ctx context.Context, hook nodekit.Restorer) {
		hook.RestorePod(ctx, nodekit.RestoreArgs{Pod: a.hooks.allocate(ctx, pod, nil).Pod})
	})
	a.pods.admit(pod.UID)
}

// expectRelease notes that a pod is ending, so that others may count on its room.
// It may be called again, and after the release.
func (a *admission) expectRelease(uid types.UID) { a.pods.markEnding(uid) }

// release gives back what an ended pod holds, and offers it to the pods that wait.
func (a *admission) release(ctx context.Context, uid types.UID) error {
	if err := a.hooks.release(ctx, uid); err != nil {
		return err
	}
	for _, waiting := range a.pods.release(uid) {
		a.wake(waiting)
	}
	return nil
}

// rollBack gives back what hooks have reserved for a pod that is not admitted.
func (a *admission) rollBack(ctx context.Context, uid types.UID) error {
	return a.hooks.release(context.WithoutCancel(ctx), uid)
}
