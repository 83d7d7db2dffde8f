package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

// admission keeps the set of pods that hold resources, and lets one pod at a time join it.
type admission struct {
	store Store
	hooks *hooks
	// deciding serialises the Admitter and Restorer hooks.
	deciding sync.Mutex

	mu     sync.Mutex
	active map[types.UID]bool
	// left is a pod, gone from its source, that was released since the last decision began.
	left *v1.Pod
}

func (a *admission) init(store Store, hooks *hooks) {
	a.store, a.hooks, a.active = store, hooks, map[types.UID]bool{}
}

// admit returns nil if the pod may run, and a *nodekit.RefusalError if it never will.
func (a *admission) admit(ctx context.Context, pod *v1.Pod) error {
	a.deciding.Lock()
	defer a.deciding.Unlock()
	a.mu.Lock()
	a.left = nil
	a.mu.Unlock()

	args := nodekit.AdmitArgs{Pod: pod, Active: a.activePods}
	err := each(a.hooks.admitters, func(h nodekit.Admitter) error { return h.AdmitPod(ctx, args) })
	if err == nil {
		a.set(pod.UID, true)
		return nil
	}
	// Whoever placed this pod could not see one that has left its source but is
	// still stopping. That must not cost the new pod its life.
	if _, refused := errors.AsType[*nodekit.RefusalError](err); refused {
		if leaving := a.leaving(); leaving != nil {
			err = fmt.Errorf("waiting for pod %s to stop: %s", describe(leaving), err.Error())
		}
	}
	return errors.Join(err, a.release(context.WithoutCancel(ctx), pod.UID))
}

// activePods costs nothing unless a hook asks.
func (a *admission) activePods(yield func(*v1.Pod) bool) {
	a.mu.Lock()
	uids := slices.Collect(maps.Keys(a.active))
	a.mu.Unlock()
	for _, uid := range uids {
		if snapshot := a.store.Get(uid); snapshot != nil && !yield(snapshot.Pod) {
			return
		}
	}
}

// leaving returns a pod that has left its source and may have counted in the last decision, or nil.
func (a *admission) leaving() *v1.Pod {
	a.mu.Lock()
	defer a.mu.Unlock()
	for uid := range a.active {
		if snapshot := a.store.Get(uid); snapshot != nil && snapshot.Removed {
			return snapshot.Pod
		}
	}
	return a.left
}

// restore counts in a pod that was admitted before the agent started.
func (a *admission) restore(ctx context.Context, pod *v1.Pod) {
	a.deciding.Lock()
	defer a.deciding.Unlock()
	for _, h := range a.hooks.restorers {
		h.RestorePod(ctx, nodekit.RestoreArgs{Pod: a.hooks.allocate(ctx, pod, nil).Pod})
	}
	a.set(pod.UID, true)
}

// release gives back what the pod holds.
func (a *admission) release(ctx context.Context, uid types.UID) error {
	err := each(a.hooks.releasers, func(h nodekit.Releaser) error { return h.ReleasePod(ctx, nodekit.EndArgs{UID: uid}) })
	if err == nil {
		a.set(uid, false)
	}
	return err
}

func (a *admission) set(uid types.UID, active bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if active {
		a.active[uid] = true
		return
	}
	if snapshot := a.store.Get(uid); a.active[uid] && snapshot != nil && snapshot.Removed {
		a.left = snapshot.Pod
	}
	delete(a.active, uid)
}
