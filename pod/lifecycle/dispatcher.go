package lifecycle

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
)

// maxOrphanWorkers keeps a backlog of orphans from crowding out live pods.
const maxOrphanWorkers = 16

// dispatcher gives a worker to each new life in the store and to each orphan, in
// the order that admission needs.
type dispatcher struct {
	m      *Manager
	signal chan struct{}
	// awaited are the sources whose sync will signal. Only run uses it.
	awaited map[nodekit.PodSource]bool

	mu sync.Mutex
	// inherited are the pods of the runtime's first report that have had no worker
	// yet. It is nil until that report.
	inherited map[types.UID]bool
	// newPods and suspects wait for a worker. A suspect exists on the node, and is
	// an orphan if its source turns out not to have it. The static ones are kept apart,
	// and never queue, because their successors may be waiting for them.
	newPods                  map[types.UID]bool
	suspects, staticSuspects map[types.UID]FoundPod
	// staticNames counts the static pods of each name that may be running.
	staticNames   map[types.NamespacedName]int
	orphanWorkers int
}

func (d *dispatcher) init(m *Manager) {
	d.m = m
	d.signal = make(chan struct{}, 1)
	d.awaited = map[nodekit.PodSource]bool{}
	d.newPods = map[types.UID]bool{}
	d.suspects, d.staticSuspects = map[types.UID]FoundPod{}, map[types.UID]FoundPod{}
	d.staticNames = map[types.NamespacedName]int{}
}

// change edits the dispatcher's state and has it look again.
func (d *dispatcher) change(edit func()) {
	d.mu.Lock()
	edit()
	d.mu.Unlock()
	background.Notify(d.signal)
}

func (d *dispatcher) addPod(uid types.UID) {
	d.change(func() { d.newPods[uid] = true })
}

func (d *dispatcher) addReport(report Report) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.inherited == nil {
		d.inherited = map[types.UID]bool{}
		for _, found := range report.Found {
			d.inherited[found.UID] = true
		}
		background.Notify(d.signal)
	}
	if report.Partial {
		return
	}
	for _, found := range report.Found {
		if d.m.opts.Control.worker(found.UID) != nil {
			continue
		}
		d.dropSuspect(found.UID)
		if isStatic(found.Source) {
			d.staticSuspects[found.UID] = found
		} else {
			d.suspects[found.UID] = found
		}
		background.Notify(d.signal)
	}
}

// findLeftovers adds the pods for which only hooks hold something.
func (d *dispatcher) findLeftovers(ctx context.Context) {
	select {
	case <-d.m.store.Synced(""):
	case <-ctx.Done():
		return
	}
	for _, h := range d.m.hooks.leftoverListers {
		uids, err := h.ListLeftovers(ctx)
		for ; err != nil; uids, err = h.ListLeftovers(ctx) {
			logr.FromContextOrDiscard(ctx).Error(err, "Could not list what earlier pods left behind")
			if background.Sleep(ctx, maxRetryDelay) != nil {
				return
			}
		}
		d.change(func() {
			for _, uid := range uids {
				_, static := d.staticSuspects[uid]
				if _, known := d.suspects[uid]; !known && !static {
					d.suspects[uid] = FoundPod{UID: uid}
				}
			}
		})
	}
}

func (d *dispatcher) run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-d.signal:
		}
		// No adopted pod may grow before all have been counted.
		restored := make(chan struct{})
		allRestored := sync.OnceFunc(func() { close(restored) })
		for _, w := range d.takeReady(ctx) {
			ctx := logr.NewContext(ctx, logr.FromContextOrDiscard(ctx).WithValues("pod", w.name.String(), "podUID", w.uid))
			if !w.adopted && !w.orphan {
				allRestored()
			}
			w.enter(ctx)
			d.m.goroutines.Go(func() { <-restored; w.run(ctx) })
		}
		allRestored()
	}
}

// takeReady makes the workers that can start now. Pods that already run come
// before new ones, and the older before the younger.
func (d *dispatcher) takeReady(ctx context.Context) []*worker {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.inherited == nil {
		return nil
	}
	// One answer for each source, or an orphan could be passed over and its
	// successor started a moment later.
	answers := map[nodekit.PodSource]bool{}
	synced := func(source nodekit.PodSource) bool {
		if _, ok := answers[source]; !ok {
			answers[source] = d.synced(ctx, source)
		}
		return answers[source]
	}
	workers := d.takeOrphans(synced)

	var ready []*nodekit.PodSnapshot
	for _, uid := range slices.Collect(maps.Keys(d.newPods)) {
		switch snapshot := d.m.store.Get(uid); {
		case snapshot == nil:
			delete(d.newPods, uid)
		case synced(snapshot.Source) && d.m.opts.Control.worker(uid) == nil:
			ready = append(ready, snapshot)
		}
	}
	rank := func(s *nodekit.PodSnapshot) int {
		if d.adopts(s) {
			return 0
		}
		return 1
	}
	slices.SortFunc(ready, func(a, b *nodekit.PodSnapshot) int {
		return cmp.Or(rank(a)-rank(b), a.Pod.CreationTimestamp.Compare(b.Pod.CreationTimestamp.Time), cmp.Compare(a.Life, b.Life))
	})
	for _, snapshot := range ready {
		w := newWorker(d.m, snapshot.Pod, snapshot.Source)
		w.adopted = d.adopts(snapshot)
		if w.static() && !w.adopted && !snapshot.Removed && d.staticNames[w.name] > 0 {
			continue
		}
		delete(d.newPods, w.uid)
		workers = append(workers, d.enrol(w))
	}
	return workers
}

// adopts reports whether an earlier agent admitted the pod.
func (d *dispatcher) adopts(s *nodekit.PodSnapshot) bool {
	return d.inherited[s.Pod.UID] || s.Source == nodekit.SourceAPI && s.Pod.Status.StartTime != nil
}

func (d *dispatcher) takeOrphans(synced func(nodekit.PodSource) bool) []*worker {
	orphaned := func(found FoundPod) bool {
		// The source is asked first: once it has synced, the store has all its pods.
		sourceSynced := synced(found.Source)
		if d.m.store.Get(found.UID) != nil || d.m.opts.Control.worker(found.UID) != nil {
			d.dropSuspect(found.UID)
			return false
		}
		return sourceSynced
	}
	var workers []*worker
	for _, found := range d.staticSuspects {
		if orphaned(found) {
			workers = append(workers, d.enrol(newOrphanWorker(d.m, found)))
		}
	}
	for _, found := range d.suspects {
		if d.orphanWorkers >= maxOrphanWorkers {
			break
		}
		if orphaned(found) {
			w := newOrphanWorker(d.m, found)
			d.orphanWorkers++
			w.leaveQueue = sync.OnceFunc(func() { d.change(func() { d.orphanWorkers-- }) })
			workers = append(workers, d.enrol(w))
		}
	}
	return workers
}

func (d *dispatcher) dropSuspect(uid types.UID) {
	delete(d.suspects, uid)
	delete(d.staticSuspects, uid)
}

func (d *dispatcher) enrol(w *worker) *worker {
	delete(d.inherited, w.uid)
	d.dropSuspect(w.uid)
	if w.static() {
		d.staticNames[w.name]++
		w.freeName = sync.OnceFunc(func() {
			d.change(func() {
				if d.staticNames[w.name]--; d.staticNames[w.name] == 0 {
					delete(d.staticNames, w.name)
				}
			})
		})
	}
	d.m.opts.Control.register(w)
	return w
}

// synced reports whether a source has synced. If not, the dispatcher looks again when it has.
func (d *dispatcher) synced(ctx context.Context, source nodekit.PodSource) bool {
	done := d.m.store.Synced(source)
	select {
	case <-done:
		return true
	default:
	}
	if !d.awaited[source] {
		d.awaited[source] = true
		d.m.goroutines.Go(func() {
			select {
			case <-done:
				background.Notify(d.signal)
			case <-ctx.Done():
			}
		})
	}
	return false
}
