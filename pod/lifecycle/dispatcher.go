package lifecycle

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/observe"
)

// dispatcher gives a worker to each new pod in the store and to each orphan, in the
// order that admission needs. It does the work of the kubelet's HandlePodAdditions
// and HandlePodCleanups.
type dispatcher struct {
	m    *Manager
	wake chan struct{}
	// awaited are the store's channels whose closing will wake the dispatcher. Only
	// the goroutine of run uses it.
	awaited sets.Set[<-chan struct{}]
	// lastMoved is when the dispatcher woke, or last let a pod in. It is nil while that is idle.
	lastMoved atomic.Pointer[time.Time]

	mu sync.Mutex
	// inherited are the pods of the runtime's first report that have had no worker
	// yet. It is nil until that report.
	inherited sets.Set[types.UID]
	// newPods are in the store, and wait for a worker.
	newPods sets.Set[types.UID]
	orphans orphanQueue
	// namesInUse counts the mirrored pods of each name that may be running. A manifest
	// that changes makes a new pod of the same name, which must wait for the old one.
	namesInUse map[types.NamespacedName]int
}

func (d *dispatcher) init(m *Manager) {
	d.m = m
	d.wake = make(chan struct{}, 1)
	d.awaited = sets.New[<-chan struct{}]()
	d.newPods = sets.New[types.UID]()
	d.orphans.init()
	d.namesInUse = map[types.NamespacedName]int{}
}

// change edits the dispatcher's state and has it look again.
func (d *dispatcher) change(edit func()) {
	d.mu.Lock()
	edit()
	d.mu.Unlock()
	background.Notify(d.wake)
}

func (d *dispatcher) addPod(uid types.UID) {
	d.change(func() { d.newPods.Insert(uid) })
}

func (d *dispatcher) addReport(report Report) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.inherited == nil {
		d.inherited = sets.New[types.UID]()
		for _, found := range report.Found {
			d.inherited.Insert(found.UID)
		}
		background.Notify(d.wake)
	}
	if report.Partial {
		return
	}
	for _, found := range report.Found {
		if !d.hasWorker(found.UID) {
			d.orphans.add(found)
			background.Notify(d.wake)
		}
	}
}

func (d *dispatcher) run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-d.wake:
			d.lastMoved.Store(new(time.Now()))
			d.start(ctx, d.takeWorkers(ctx))
			d.lastMoved.Store(nil)
		}
	}
}

// start has the workers enter the node one by one, and then run side by side.
func (d *dispatcher) start(ctx context.Context, workers []*worker) {
	// A resize of one adopted pod must not take room that the next one holds, so none
	// runs until all have been restored.
	restored := make(chan struct{})
	allRestored := sync.OnceFunc(func() { close(restored) })
	defer allRestored()

	for _, w := range workers {
		log := logr.FromContextOrDiscard(ctx).WithValues("pod", w.name.String(), "podUID", w.uid)
		ctx := logr.NewContext(ctx, log)
		ctx = observe.For(ctx, nodekit.PodRef{UID: w.uid, Namespace: w.name.Namespace, Name: w.name.Name}, "")
		if w.origin == originNew {
			allRestored()
		}
		w.enter(ctx)
		d.lastMoved.Store(new(time.Now()))
		d.m.goroutines.Go(func() {
			<-restored
			w.run(ctx)
		})
	}
}

// takeWorkers makes the workers that can start now. Orphans come first, then the pods
// that already run, and then new ones.
func (d *dispatcher) takeWorkers(ctx context.Context) []*worker {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.inherited == nil {
		return nil
	}
	workers := d.takeOrphans(ctx)
	for _, snapshot := range d.startablePods(ctx) {
		w := newWorker(d.m, snapshot.Pod, snapshot.Source, d.originOf(snapshot))
		wouldStart := w.origin == originNew && !snapshot.Removed
		if wouldStart && w.isMirrored() && d.isNameTaken(w.source, w.name) {
			continue
		}
		d.newPods.Delete(w.uid)
		workers = append(workers, d.register(w))
	}
	return workers
}

// startablePods returns the new pods whose sources let them start: those that already
// run first, and the older before the younger.
func (d *dispatcher) startablePods(ctx context.Context) []*nodekit.PodSnapshot {
	mayStart := d.askOnce(ctx, d.m.store.MayStart)
	var adopted, others []*nodekit.PodSnapshot
	for uid := range d.newPods {
		snapshot := d.m.store.Get(uid)
		switch {
		case snapshot == nil:
			d.newPods.Delete(uid)
		case !mayStart(snapshot.Source):
		case d.hasWorker(uid):
			// An orphan or an earlier life with this UID is still being removed.
		case d.originOf(snapshot) == originAdopted:
			adopted = append(adopted, snapshot)
		default:
			others = append(others, snapshot)
		}
	}
	slices.SortFunc(adopted, byAge)
	slices.SortFunc(others, byAge)
	return append(adopted, others...)
}

func byAge(a, b *nodekit.PodSnapshot) int {
	return cmp.Or(a.Pod.CreationTimestamp.Compare(b.Pod.CreationTimestamp.Time), cmp.Compare(a.Life, b.Life))
}

// originOf says whether an earlier agent admitted a pod of the store.
func (d *dispatcher) originOf(s *nodekit.PodSnapshot) origin {
	if d.inherited.Has(s.Pod.UID) || d.m.finishedCheckpoint(s.Pod.UID, s.Source) != nil {
		return originAdopted
	}
	// After a reboot the runtime may have nothing, but the status still tells.
	if s.Source == nodekit.SourceAPI && s.Pod.Status.StartTime != nil {
		return originAdopted
	}
	return originNew
}

// isNameTaken reports whether another mirrored pod of that name may be running.
// That includes a predecessor which can't be judged an orphan yet.
func (d *dispatcher) isNameTaken(source nodekit.PodSource, name types.NamespacedName) bool {
	return d.namesInUse[name] > 0 || d.orphans.hasPredecessor(source, name)
}

func (d *dispatcher) hasWorker(uid types.UID) bool { return d.m.opts.Control.worker(uid) != nil }

// register makes a worker the one for its UID and, if its pod is mirrored, for its name.
func (d *dispatcher) register(w *worker) *worker {
	d.inherited.Delete(w.uid)
	d.orphans.remove(w.uid)
	if w.isMirrored() {
		d.namesInUse[w.name]++
		w.freeName = sync.OnceFunc(func() { d.freeName(w.name) })
	}
	d.m.opts.Control.register(w)
	return w
}

func (d *dispatcher) freeName(name types.NamespacedName) {
	d.change(func() {
		d.namesInUse[name]--
		if d.namesInUse[name] == 0 {
			delete(d.namesInUse, name)
		}
	})
}

// whyNoWorker completes the phrase "the pod waits for".
func (d *dispatcher) whyNoWorker(s *nodekit.PodSnapshot) string {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.inherited == nil {
		return "the runtime to list what runs on the node"
	}
	select {
	case <-d.m.store.MayStart(s.Source):
	default:
		return "the node's sources to list their pods, because those that already run go first"
	}
	if s.Source.Mirrored() && d.isNameTaken(s.Source, types.NamespacedName{Namespace: s.Pod.Namespace, Name: s.Pod.Name}) {
		return "an earlier pod of the same name to stop"
	}
	return "the admission of the pods before it"
}

// askOnce returns a function that reports whether a source's channel is closed. It
// keeps to its first answer, so that all pods of a source are judged alike.
func (d *dispatcher) askOnce(ctx context.Context, channelOf func(nodekit.PodSource) <-chan struct{}) func(nodekit.PodSource) bool {
	answers := map[nodekit.PodSource]bool{}
	return func(source nodekit.PodSource) bool {
		if _, asked := answers[source]; !asked {
			answers[source] = d.isClosed(ctx, channelOf(source))
		}
		return answers[source]
	}
}

// isClosed reports whether a channel is closed. If not, the dispatcher looks again when it is.
func (d *dispatcher) isClosed(ctx context.Context, done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
	}
	if !d.awaited.Has(done) {
		d.awaited.Insert(done)
		d.m.goroutines.Go(func() {
			select {
			case <-done:
				background.Notify(d.wake)
			case <-ctx.Done():
			}
		})
	}
	return false
}
