package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

// ErrStopped means that a [Manager] could not act on a pod, because it has stopped
// or has not taken the pod up yet. The pod's containers may still be running.
var ErrStopped = errors.New("the pod is not being managed at present")

// Control lets the parts that a [Manager] calls, such as hooks and the prober,
// act on its pods. Make it before them, and give it to one manager through
// [Options]. The zero value is ready for use, and safe for concurrent use.
type Control struct {
	mu      sync.RWMutex
	workers map[types.UID]*worker
	// manager is nil until one has been made.
	manager atomic.Pointer[Manager]
}

// Sync makes the pod's worker plan and compute its status again. It does not block,
// and ignores an unknown pod.
func (c *Control) Sync(uid types.UID) {
	if w := c.worker(uid); w != nil {
		w.inbox.podChanged()
	}
}

// Wake is [Control.Sync] for when something has come that a hook may be waiting for. A step
// that a hook has failed is retried at once. What the runtime has failed keeps its back-off.
func (c *Control) Wake(uid types.UID) {
	if w := c.worker(uid); w != nil {
		w.inbox.requestRetry(curesHooks)
	}
}

// WakeAll has every pod retry whatever has failed. Call it when the node's addresses or
// the readiness of its network change.
func (c *Control) WakeAll() {
	c.tellAll(func(i *inbox) { i.requestRetry(curesAll) })
}

// EndPod makes a pod end as Failed, and waits until it has stopped and been
// cleaned up. If ctx ends first, it returns ctx's error and the pod goes on
// ending. If the manager stops first, it returns [ErrStopped]. It does nothing for
// a pod that is unknown or has ended.
func (c *Control) EndPod(ctx context.Context, uid types.UID, t nodekit.Termination) error {
	w := c.worker(uid)
	if w == nil {
		return c.errIfUnmanaged(uid)
	}
	w.inbox.addTermination(t)
	return w.awaitCleanUp(ctx)
}

// errIfUnmanaged returns the error for a pod that has no worker: none if it is gone.
func (c *Control) errIfUnmanaged(uid types.UID) error {
	if c.snapshot(uid) != nil {
		return ErrStopped
	}
	return nil
}

func (w *worker) awaitCleanUp(ctx context.Context) error {
	select {
	case <-w.cleanedUp:
	case <-w.exited:
	case <-ctx.Done():
	}
	// Several of those may have happened, and only the first is a success.
	select {
	case <-w.cleanedUp:
		return nil
	default:
		return cmp.Or(ctx.Err(), ErrStopped)
	}
}

// snapshot returns a pod of the manager's store, or nil.
func (c *Control) snapshot(uid types.UID) *nodekit.PodSnapshot {
	if m := c.manager.Load(); m != nil {
		return m.store.Get(uid)
	}
	return nil
}

func (c *Control) worker(uid types.UID) *worker {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.workers[uid]
}

func (c *Control) tellAll(tell func(*inbox)) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	for _, w := range c.workers {
		tell(&w.inbox)
	}
}

func (c *Control) register(w *worker) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.workers == nil {
		c.workers = map[types.UID]*worker{}
	}
	c.workers[w.uid] = w
}

func (c *Control) unregister(w *worker) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.workers, w.uid)
}
