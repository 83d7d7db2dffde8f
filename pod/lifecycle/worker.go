package lifecycle

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

// origin says how a worker came by its pod.
type origin int

const (
	// originNew pods have yet to be admitted.
	originNew origin = iota
	// originAdopted pods were admitted by an earlier agent.
	originAdopted
	// originOrphan pods are on the node and not in the store, so they are only removed.
	originOrphan
)

// worker sees one life of one pod through. It is the kubelet's pod worker: [worker.run]
// calls [worker.sync] whenever something may have changed.
type worker struct {
	m      *Manager
	uid    types.UID
	name   types.NamespacedName
	source nodekit.PodSource
	origin origin

	// yieldOrphanSlot lets another orphan have a worker, and freeName lets a static pod
	// of the same name start. Both may be called more than once.
	yieldOrphanSlot, freeName func()
	// cleanedUp is closed when the pod has been cleaned up, and exited when the worker
	// has stopped.
	cleanedUp, exited chan struct{}

	// These are shared with other goroutines.
	inbox      inbox
	waits      waitBoard
	checkpoint *checkpointFile
	// sandboxOptions is nil until an action needs it.
	sandboxOptions atomic.Pointer[nodekit.SandboxOptions]

	// The rest belongs to the worker's goroutine.

	// pod is as its source wants it, and allocated has the resources that it was granted.
	pod, allocated *v1.Pod
	// removed means that the pod has left its source.
	removed   bool
	progress  *progress
	launched  map[task]*launchedAction
	actions   sync.WaitGroup
	observed  observation
	published publication
	warned    map[task]warning
	reclaims  []reclaimRequest // that await their turn
}

// launchedAction is the handle on an action that runs beside the worker.
type launchedAction struct {
	cancel context.CancelFunc
	// cure is what may have been put right since the action began.
	cure cure
}

func newWorker(m *Manager, pod *v1.Pod, source nodekit.PodSource, origin origin) *worker {
	return &worker{
		m:               m,
		uid:             pod.UID,
		name:            types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name},
		source:          source,
		origin:          origin,
		yieldOrphanSlot: func() {},
		freeName:        func() {},
		cleanedUp:       make(chan struct{}),
		exited:          make(chan struct{}),
		inbox:           inbox{wake: make(chan struct{}, 1)},
		waits:           waitBoard{waits: []nodekit.Wait{firstWait(origin)}},
		checkpoint:      m.checkpoints.open(pod.UID, m.finishedCheckpoint(pod.UID, source)),
		pod:             pod,
		progress:        newProgress(),
		launched:        map[task]*launchedAction{},
		warned:          map[task]warning{},
	}
}

func newOrphanWorker(m *Manager, found FoundPod) *worker {
	pod := &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{UID: found.UID, Namespace: found.Namespace, Name: found.Name},
		Spec:       v1.PodSpec{TerminationGracePeriodSeconds: new(int64(1))},
	}
	return newWorker(m, pod, found.Source, originOrphan)
}

func (w *worker) isOrphan() bool { return w.origin == originOrphan }

// isMirrored reports whether the pod is the node's own, and so known by its name.
func (w *worker) isMirrored() bool { return w.source.Mirrored() }

// enter restores the pod, or makes the first attempt to admit it. The dispatcher
// calls it before run, so that pods are admitted in the order that they came.
func (w *worker) enter(ctx context.Context) {
	w.readStore()
	switch {
	case w.isOrphan():
		logr.FromContextOrDiscard(ctx).V(1).Info("Removing a pod that no source wants")
	case isTerminal(&w.pod.Status):
		// It holds nothing, and only needs cleaning up.
	case w.origin == originAdopted:
		w.m.admission.restore(ctx, w.pod)
		w.progress.reach(admitted)
		// The next pod may count on this one's room, and must not preempt another for it.
		if inherited, _ := w.checkpoint.get(); inherited.Termination != nil {
			w.m.admission.expectRelease(w.uid)
		}
	case !w.removed && w.pod.DeletionTimestamp == nil:
		a := podAction(admit)
		w.progress.begin(a)
		w.finish(ctx, result{a.task, w.perform(ctx, a, facts{pod: w.pod})}, time.Now())
		if w.progress.stage != stageAdmitting {
			w.waits.post(nil, time.Now())
		}
	}
}

// run syncs the pod until it has been purged, or ctx ends.
func (w *worker) run(ctx context.Context) {
	defer w.exit()
	w.adoptStatus(ctx)
	if inherited, ok := w.checkpoint.get(); ok && !w.isOrphan() {
		w.progress.restore(inherited, time.Now())
	}
	timer := time.NewTimer(0)
	defer timer.Stop()
	for ctx.Err() == nil {
		w.readInbox(ctx)
		if w.progress.stage == stagePurged {
			return
		}
		next := w.sync(ctx)
		next = earlier(next, w.published.delayedUntil)

		timer.Stop()
		if !next.IsZero() {
			timer.Reset(time.Until(next))
		}
		select {
		case <-ctx.Done():
		case <-w.inbox.wake:
		case <-timer.C:
		}
	}
}

func (w *worker) exit() {
	w.actions.Wait()
	w.m.opts.Prober.Remove(w.uid)
	close(w.exited)
	w.freeName()
	w.yieldOrphanSlot()
	if w.progress.stage == stagePurged && !w.isOrphan() {
		w.m.store.Forget(w.uid)
	}
	w.m.dispatcher.change(func() { w.m.opts.Control.unregister(w) })
}

// sync observes the pod, plans, publishes its status and launches the planned actions.
// It returns when to sync again if nothing else happens; zero is never.
func (w *worker) sync(ctx context.Context) time.Time {
	w.observe(ctx)
	if w.observed.state == nil || ctx.Err() != nil {
		return w.observed.retryAt
	}
	f := w.gatherFacts(ctx)
	if !w.observed.fresh {
		// Probe verdicts are still worth publishing, but nothing may be done on an old state.
		w.publish(ctx, f, w.published.waiting)
		return w.observed.retryAt
	}

	w.progress.forgetRemoved(f.state)
	w.progress.spareRecovered(f.state)
	w.progress.noteExits(f.state, f.now)
	if w.progress.followFullRestart(f) {
		f.state = w.completeState(f.hostIPs)
	}
	if t, ends := decideTermination(f, w.progress); ends {
		w.beginTermination(t)
		f.verdicts = w.probe(f) // Some probes stop when a pod terminates.
	}
	if w.progress.stage.isEnding() {
		w.m.admission.expectRelease(w.uid)
	}

	p := makePlan(f, w.progress)
	w.planReclaim(f, &p)
	for _, t := range p.cancel {
		w.launched[t].cancel()
	}
	for _, a := range p.actions {
		w.progress.begin(a)
	}
	w.updateCheckpoint(f, &p)
	w.publish(ctx, f, p.waiting)
	w.waits.post(listWaits(f, w.progress, p, w.published.status), f.now)
	for _, a := range p.actions {
		w.launch(ctx, a, f)
	}
	return p.next
}

func (w *worker) gatherFacts(ctx context.Context) facts {
	f := facts{
		removed: w.removed,
		status:  w.published.status,
		hostIPs: w.m.opts.HostIPs(),
		backOff: w.m.opts.CrashBackOff,
		now:     time.Now(),
	}
	f.state = w.completeState(f.hostIPs)
	f.allocation = w.allocate(ctx, f.state)
	f.pod = f.allocation.Pod
	f.verdicts = w.probe(f)
	return f
}

// updateCheckpoint records what the plan is about to do, and adds the action that saves it.
func (w *worker) updateCheckpoint(f facts, p *plan) {
	// Nobody needs to learn how such a pod ends, or the API server knows already.
	if w.removed || isTerminal(&w.pod.Status) {
		return
	}
	if w.progress.stage.holdsResources() {
		next := makeCheckpoint(f, w.progress)
		if end, comesBack := next.Termination, w.m.opts.ComesBack; end != nil && comesBack != nil && comesBack(w.pod, end.Reason) {
			next.Termination = nil
		}
		w.checkpoint.set(next, needsCheckpoint(f.pod))
	}
	if w.checkpoint.unsaved() == nil {
		return
	}
	save := podAction(saveCheckpoint)
	saver := planner{facts: f, progress: w.progress, plan: *p}
	if saver.want(save) {
		w.progress.begin(save)
	}
	*p = saver.plan
}

// launch runs an action beside the worker. Its result comes back through the inbox.
func (w *worker) launch(ctx context.Context, a action, f facts) {
	logr.FromContextOrDiscard(ctx).V(3).Info("Starting an action", "step", a.step, "target", a.target)
	ctx, cancel := context.WithCancel(ctx)
	w.launched[a.task] = &launchedAction{cancel: cancel}
	w.actions.Go(func() {
		defer cancel()
		o := w.perform(ctx, a, f)
		o.cancelled = ctx.Err() != nil && !o.answered
		w.inbox.addResult(result{a.task, o})
	})
}

// finish takes in the result of an action.
func (w *worker) finish(ctx context.Context, r result, now time.Time) {
	a := w.progress.running[r.task]
	launched := w.launched[r.task]
	delete(w.launched, r.task)
	w.progress.finish(r.task, r.outcome, now)
	if a.step.changesState() {
		w.observed.fresh = false
	}

	refusal, refused := errors.AsType[*nodekit.RefusalError](r.err)
	switch {
	case r.err == nil:
		delete(w.warned, r.task)
		w.announceSuccess(a.step)
	case refused && a.step == admit:
		w.refuse(ctx, refusal, r.err, now)
	case !r.cancelled:
		w.warn(ctx, a, r.outcome, now)
		// An orphan that can't be removed must not keep the others waiting.
		w.yieldOrphanSlot()
		if launched != nil {
			w.progress.retryNow(launched.cure)
		}
	}
}

// announceSuccess tells those who wait for a step that it is done.
func (w *worker) announceSuccess(s step) {
	switch s {
	case release:
		w.freeName()
	case cleanUp:
		close(w.cleanedUp)
		if !w.isOrphan() {
			w.m.statuses.Finish(w.uid)
		}
	default:
	}
}
