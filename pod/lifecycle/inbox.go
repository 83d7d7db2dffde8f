package lifecycle

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/status"
)

// inbox collects what other goroutines have to tell a worker, and wakes it. None of
// its methods blocks.
type inbox struct {
	wake chan struct{}

	mu      sync.Mutex
	pending updates
}

// updates is what has happened since the worker last read its inbox.
type updates struct {
	// runtimeChanged means that the last observation may be out of date.
	runtimeChanged bool
	// cure says which failed actions to try again at once.
	cure         cure
	results      []result
	terminations []nodekit.Termination
	reclaims     []reclaimRequest
}

// cure says which failures a change may have put right. It ends no other's back-off, or
// whoever keeps changing something would drive the node's retries.
type cure int

const (
	curesNothing cure = iota
	curesHooks
	curesAll
)

// result is the end of an action.
type result struct {
	task task
	outcome
}

// podChanged needs no entry, because the worker reads the store whenever it wakes.
func (i *inbox) podChanged() { background.Notify(i.wake) }

func (i *inbox) runtimeChanged() { i.add(func(u *updates) { u.runtimeChanged = true }) }

func (i *inbox) requestRetry(c cure) { i.add(func(u *updates) { u.cure = max(u.cure, c) }) }

func (i *inbox) addResult(r result) {
	i.add(func(u *updates) { u.results = append(u.results, r) })
}

func (i *inbox) addTermination(t nodekit.Termination) {
	i.add(func(u *updates) { u.terminations = append(u.terminations, t) })
}

func (i *inbox) addReclaim(r reclaimRequest) {
	i.add(func(u *updates) { u.reclaims = append(u.reclaims, r) })
}

func (i *inbox) add(edit func(*updates)) {
	i.mu.Lock()
	edit(&i.pending)
	i.mu.Unlock()
	background.Notify(i.wake)
}

func (i *inbox) take() updates {
	i.mu.Lock()
	defer i.mu.Unlock()
	taken := i.pending
	i.pending = updates{}
	return taken
}

// readInbox brings the worker up to date with the store and its inbox.
func (w *worker) readInbox(ctx context.Context) {
	u := w.inbox.take()
	now := time.Now()

	cure := max(u.cure, w.readStore())
	w.progress.retryNow(cure)
	for _, launched := range w.launched {
		launched.cure = max(launched.cure, cure)
	}
	for _, r := range u.results {
		w.finish(ctx, r, now)
	}
	for _, t := range u.terminations {
		grace := min(t.Grace, specGrace(w.pod))
		failure := &status.Failure{Reason: t.Reason, Message: t.Message, Disruption: t.Disruption}
		w.progress.terminate(terminateWithin(grace, now, failure))
	}
	w.reclaims = slices.DeleteFunc(append(w.reclaims, u.reclaims...), reclaimRequest.isAbandoned)
	if u.runtimeChanged {
		w.observed.fresh = false
		w.observed.retryAt = time.Time{}
	}
}

// readStore takes the newest pod, and returns what its changes may have cured.
func (w *worker) readStore() cure {
	snapshot := w.m.store.Get(w.uid)
	if w.isOrphan() || snapshot == nil {
		w.removed = true
		return curesNothing
	}
	cure := compare(w.pod, snapshot.Pod)
	w.pod = snapshot.Pod
	w.removed = snapshot.Removed
	if cure != curesNothing {
		w.outdateHooks()
	}
	return cure
}

// outdateHooks has the PodUpdater hooks called, if there are any.
func (w *worker) outdateHooks() {
	w.progress.hooksOutdated = len(w.m.hooks.updaters.hooks) > 0
}

// compare returns what the changes to a pod's spec, labels or annotations may have cured.
func compare(old, pod *v1.Pod) cure {
	switch {
	case old == pod:
		return curesNothing
	case old.Generation != pod.Generation:
		return curesAll
	// Static pods have no generation, so only their specs can tell.
	case pod.Generation == 0 && !equality.Semantic.DeepEqual(&old.Spec, &pod.Spec):
		return curesAll
	case !maps.Equal(old.Labels, pod.Labels), !maps.Equal(old.Annotations, pod.Annotations):
		return curesHooks
	default:
		return curesNothing
	}
}
