package lifecycle

import (
	"context"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
)

// maxOrphanWorkers keeps a backlog of orphans from crowding out live pods.
const maxOrphanWorkers = 16

// orphanQueue has the pods that are on the node and have no worker. Each is an orphan
// if its source turns out not to have it.
type orphanQueue struct {
	// mirrored pods never wait their turn, because a successor may be waiting for them.
	mirrored, others map[types.UID]FoundPod
	// workers counts those of the others that are being removed.
	workers int
}

func (q *orphanQueue) init() {
	q.mirrored = map[types.UID]FoundPod{}
	q.others = map[types.UID]FoundPod{}
}

func (q *orphanQueue) add(found FoundPod) {
	q.remove(found.UID)
	if found.Source.Mirrored() {
		q.mirrored[found.UID] = found
	} else {
		q.others[found.UID] = found
	}
}

// addUID adds a pod of which nothing else is known, unless more is.
func (q *orphanQueue) addUID(uid types.UID) {
	_, isMirrored := q.mirrored[uid]
	_, isOther := q.others[uid]
	if !isMirrored && !isOther {
		q.others[uid] = FoundPod{UID: uid}
	}
}

func (q *orphanQueue) remove(uid types.UID) {
	delete(q.mirrored, uid)
	delete(q.others, uid)
}

// hasPredecessor reports whether a pod of this name was found that the source's would
// replace. The static sources count as one, because a pod may move between them.
func (q *orphanQueue) hasPredecessor(source nodekit.PodSource, name types.NamespacedName) bool {
	for _, found := range q.mirrored {
		related := found.Source == source || found.Source.Static() && source.Static()
		if related && found.Namespace == name.Namespace && found.Name == name.Name {
			return true
		}
	}
	return false
}

// takeOrphans makes workers for the orphans whose turn it is. The caller holds d.mu.
func (d *dispatcher) takeOrphans(ctx context.Context) []*worker {
	mayCleanUp := d.askOnce(ctx, d.m.store.MayCleanUp)
	isOrphan := func(found FoundPod) bool {
		// The source is asked first: once it has synced, the store has all its pods.
		synced := mayCleanUp(found.Source)
		if d.m.store.Get(found.UID) != nil || d.hasWorker(found.UID) {
			d.orphans.remove(found.UID)
			return false
		}
		return synced || found.Source.Static() && d.hasStaticSuccessor(found, mayCleanUp)
	}

	var workers []*worker
	for _, found := range d.orphans.mirrored {
		if isOrphan(found) {
			workers = append(workers, d.register(newOrphanWorker(d.m, found)))
		}
	}
	for _, found := range d.orphans.others {
		if d.orphans.workers >= maxOrphanWorkers {
			break
		}
		if isOrphan(found) {
			w := newOrphanWorker(d.m, found)
			d.orphans.workers++
			w.yieldOrphanSlot = sync.OnceFunc(func() { d.change(func() { d.orphans.workers-- }) })
			workers = append(workers, d.register(w))
		}
	}
	return workers
}

// hasStaticSuccessor reports whether a static source that has synced has a new pod of the
// found one's name. That pod must not wait for the old one's source, which may be a dead URL.
func (d *dispatcher) hasStaticSuccessor(found FoundPod, hasSynced func(nodekit.PodSource) bool) bool {
	for uid := range d.newPods {
		next := d.m.store.Get(uid)
		if next == nil || next.Removed || !next.Source.Static() {
			continue
		}
		if next.Pod.Namespace == found.Namespace && next.Pod.Name == found.Name && hasSynced(next.Source) {
			return true
		}
	}
	return false
}

// findLeftovers adds the pods of which only a checkpoint is left, or something that a
// hook holds.
func (d *dispatcher) findLeftovers(ctx context.Context) {
	select {
	case <-d.m.store.MayCleanUp(""):
	case <-ctx.Done():
		return
	}
	d.addLeftovers(d.m.checkpoints.unclaimed())
	for _, lister := range d.m.hooks.leftoverListers.hooks {
		d.addLeftovers(listLeftovers(ctx, lister))
	}
}

func (d *dispatcher) addLeftovers(uids []types.UID) {
	d.change(func() {
		for _, uid := range uids {
			d.orphans.addUID(uid)
		}
	})
}

// listLeftovers asks a hook until it answers, or ctx ends.
func listLeftovers(ctx context.Context, lister link[nodekit.LeftoverLister]) []types.UID {
	var delay time.Duration
	for {
		var uids []types.UID
		err := lister.call(ctx, "ListLeftovers", func(ctx context.Context, hook nodekit.LeftoverLister) (err error) {
			uids, err = hook.ListLeftovers(ctx)
			return err
		})
		if err == nil {
			return uids
		}
		logr.FromContextOrDiscard(ctx).Error(err, "Could not list what earlier pods left behind", "hook", lister.name)
		delay = retryBackOff.Next(delay)
		if background.Sleep(ctx, delay) != nil {
			return nil
		}
	}
}
