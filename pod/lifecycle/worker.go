package lifecycle

import (
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/status"
)

// mirrorPatience is how long an adopted static pod's first status waits for the
// mirror, which knows what was published before. The API server may be down.
const mirrorPatience = 2 * time.Second

// worker sees one life of one pod through.
type worker struct {
	m      *Manager
	uid    types.UID
	name   types.NamespacedName
	source nodekit.PodSource
	// adopted pods were admitted by an earlier agent. Orphans are not in the store.
	adopted, orphan bool
	// leaveQueue and freeName let other workers start. Both may be called again.
	leaveQueue, freeName func()
	// cleaned is closed when the pod has been cleaned up, and exited when the worker has stopped.
	cleaned, exited chan struct{}

	signal chan struct{}
	mu     sync.Mutex
	news   news

	// sandboxOptions is shared by the pod's actions, and nil until one needs it.
	sandboxOptions atomic.Pointer[nodekit.SandboxOptions]
	checkpoint     *checkpointFile

	// The rest belongs to the worker's goroutine.
	pod       *v1.Pod // as its source desires it
	allocated *v1.Pod
	removed   bool
	mem       *memory
	flights   map[task]*flight
	actions   sync.WaitGroup
	observed  observation
	published publication
	warned    map[task]warning
	reclaims  []reclaimRequest // that await their turn
}

// news is what has happened since the worker last looked.
type news struct {
	stale        bool // the runtime's state may have changed
	retry        bool
	results      []result
	terminations []nodekit.Termination
	reclaims     []reclaimRequest
}

type result struct {
	task task
	outcome
}

// flight is an action under way.
type flight struct {
	cancel context.CancelFunc
	// woken means that the cause of a failure may have gone since the action began.
	woken bool
}

// observation is the last state read from the runtime.
type observation struct {
	state *nodekit.PodState
	// starts are those that had been recorded before the state was read. The state
	// lacks one of these instances only if the runtime has lost it.
	starts map[string]startRecord
	fresh  bool
	// retryAt and delay space out failed attempts.
	retryAt time.Time
	delay   time.Duration
}

func newWorker(m *Manager, pod *v1.Pod, source nodekit.PodSource) *worker {
	return &worker{
		m: m, uid: pod.UID, name: types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name}, source: source,
		leaveQueue: func() {}, freeName: func() {},
		cleaned:    make(chan struct{}),
		exited:     make(chan struct{}),
		checkpoint: m.checkpoints.open(pod.UID),
		signal:     make(chan struct{}, 1),
		pod:        pod, mem: newMemory(), flights: map[task]*flight{}, warned: map[task]warning{},
	}
}

func newOrphanWorker(m *Manager, found FoundPod) *worker {
	w := newWorker(m, &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{UID: found.UID, Namespace: found.Namespace, Name: found.Name},
		Spec:       v1.PodSpec{TerminationGracePeriodSeconds: new(int64(1))},
	}, found.Source)
	w.orphan = true
	return w
}

func (w *worker) static() bool { return isStatic(w.source) }

func isStatic(source nodekit.PodSource) bool { return source != "" && source != nodekit.SourceAPI }

// post adds to the worker's news and wakes it. It is safe from any goroutine.
func (w *worker) post(add func(*news)) {
	w.mu.Lock()
	add(&w.news)
	w.mu.Unlock()
	background.Notify(w.signal)
}

// enter restores the pod or makes the first attempt to admit it. The dispatcher
// calls it before run, which keeps pods in order.
func (w *worker) enter(ctx context.Context) {
	w.readStore()
	switch {
	case w.orphan:
		logr.FromContextOrDiscard(ctx).V(1).Info("Removing a pod that no source wants")
	case terminal(&w.pod.Status):
	case w.adopted:
		w.m.admission.restore(ctx, w.pod)
		w.mem.admitted = true
	case !w.removed && w.pod.DeletionTimestamp == nil:
		a := action{task: task{verb: admit}}
		w.mem.begin(a)
		w.finish(ctx, result{a.task, w.perform(ctx, a, facts{pod: w.pod})}, time.Now())
	}
}

func (w *worker) run(ctx context.Context) {
	defer w.exit()
	w.recallPublished(ctx)
	if inherited, ok := w.checkpoint.get(); ok && !w.orphan {
		w.mem.restore(inherited, time.Now())
	}
	timer := time.NewTimer(0)
	defer timer.Stop()
	for ctx.Err() == nil {
		next := w.pass(ctx)
		next = earlier(next, w.published.heldUntil)
		if w.mem.purged {
			return
		}
		timer.Stop()
		if !next.IsZero() {
			timer.Reset(time.Until(next))
		}
		select {
		case <-ctx.Done():
		case <-w.signal:
		case <-timer.C:
		}
	}
}

func (w *worker) exit() {
	w.actions.Wait()
	w.m.opts.Prober.Remove(w.uid)
	close(w.exited)
	w.freeName()
	w.leaveQueue()
	if w.mem.purged && !w.orphan {
		w.m.store.Forget(w.uid)
	}
	w.m.dispatcher.change(func() { w.m.opts.Control.unregister(w) })
}

// recallPublished finds the status that an earlier agent left.
func (w *worker) recallPublished(ctx context.Context) {
	switch {
	case !w.adopted:
	case !w.static():
		w.published.adopted = &w.pod.Status
	default:
		select {
		case <-w.m.store.Synced(nodekit.SourceAPI):
		case <-time.After(mirrorPatience):
		case <-ctx.Done():
		}
		if snapshot := w.m.store.Get(w.uid); snapshot != nil && snapshot.APICopy != nil && !endedByTheNode(snapshot.APICopy) {
			w.published.adopted = &snapshot.APICopy.Status
		}
	}
	w.published.status = w.published.adopted
}

// endedByTheNode reports whether a mirror shows an end that its containers did not
// bring about. A static pod has no controller to replace it, so it gets another chance.
func endedByTheNode(mirror *v1.Pod) bool {
	return terminal(&mirror.Status) && (mirror.Status.Reason != "" || mirror.Spec.RestartPolicy == v1.RestartPolicyAlways)
}

// pass takes in the news, plans, publishes and acts. It returns when to run again.
func (w *worker) pass(ctx context.Context) time.Time {
	w.takeNews(ctx)
	if w.mem.purged {
		return time.Time{}
	}
	w.observe(ctx)
	if w.observed.state == nil || ctx.Err() != nil {
		return w.observed.retryAt
	}
	f := facts{pod: w.pod, removed: w.removed, status: w.published.status, backOff: w.m.opts.CrashBackOff, now: time.Now()}
	hostIPs := w.m.opts.HostIPs()
	f.state = w.completeState(hostIPs)
	f.resize = w.allocate(ctx, f.state)
	f.pod = f.resize.Pod
	shown := hideUnsettled(f.pod, f.state, w.mem)
	f.verdicts = w.probe(shown)
	if !w.observed.fresh {
		// Verdicts are still worth publishing, but nothing may be done on an old state.
		w.publish(f, shown, hostIPs, w.published.waiting)
		return w.observed.retryAt
	}

	w.mem.trim(f.state)
	if end, ok := decideEnd(f, w.mem); ok {
		w.beginEnding(end)
		f.verdicts = w.probe(shown)
	}
	if w.mem.ending != nil {
		w.m.admission.expectRelease(w.uid)
	}
	p := makePlan(f, w.mem)
	w.planReclaim(f, &p)
	for _, t := range p.cancel {
		w.flights[t].cancel()
	}
	for _, a := range p.actions {
		w.mem.begin(a)
	}
	w.updateCheckpoint(f, &p)
	w.publish(f, shown, hostIPs, p.waiting)
	for _, a := range p.actions {
		w.launch(ctx, a, f)
	}
	return p.next
}

// updateCheckpoint records what the plan is about to do, and adds the action that saves that.
func (w *worker) updateCheckpoint(f facts, p *plan) {
	// Nothing of such a pod can be lost: it has not begun, or nobody needs to learn of its end.
	if !w.mem.admitted || w.removed || terminal(&w.pod.Status) {
		return
	}
	w.checkpoint.set(makeCheckpoint(f, w.mem), needsCheckpoint(f.pod))
	if w.checkpoint.unsaved() == nil {
		return
	}
	save, saver := action{task: task{verb: saveCheckpoint}}, planner{facts: f, mem: w.mem, plan: *p}
	if saver.want(save) {
		w.mem.begin(save)
	}
	*p = saver.plan
}

func (w *worker) takeNews(ctx context.Context) {
	w.mu.Lock()
	n := w.news
	w.news = news{}
	w.mu.Unlock()

	now := time.Now()
	if changed := w.readStore(); changed || n.retry {
		w.mem.retryNow()
		for _, f := range w.flights {
			f.woken = true
		}
	}
	for _, r := range n.results {
		w.finish(ctx, r, now)
	}
	for _, t := range n.terminations {
		failure := &status.Failure{Reason: t.Reason, Message: t.Message, Disruption: t.Disruption}
		w.mem.end(endWithin(min(t.Grace, specGrace(w.pod)), now, failure))
	}
	w.reclaims = slices.DeleteFunc(append(w.reclaims, n.reclaims...), reclaimRequest.isAbandoned)
	if n.stale {
		w.observed.fresh, w.observed.retryAt = false, time.Time{}
	}
}

// readStore takes the newest pod, and reports whether hooks would see a change.
func (w *worker) readStore() bool {
	snapshot := w.m.store.Get(w.uid)
	if w.orphan || snapshot == nil {
		w.removed = true
		return false
	}
	old, pod := w.pod, snapshot.Pod
	w.pod, w.removed = pod, snapshot.Removed
	if old == pod || maps.Equal(old.Labels, pod.Labels) && maps.Equal(old.Annotations, pod.Annotations) &&
		old.Generation == pod.Generation && (pod.Generation != 0 || equality.Semantic.DeepEqual(&old.Spec, &pod.Spec)) {
		return false
	}
	w.mem.podChanged = len(w.m.hooks.updaters) > 0
	return true
}

// observe reads the state from the runtime, unless the last one still holds.
func (w *worker) observe(ctx context.Context) {
	o := &w.observed
	if o.fresh || time.Now().Before(o.retryAt) {
		return
	}
	before, _ := w.checkpoint.get()
	state, err := w.m.runtime.ObservePod(ctx, w.uid)
	if err == nil {
		if o.state == nil {
			w.inherit(state)
		}
		*o = observation{state: state, starts: before.Starts, fresh: true}
		return
	}
	if o.delay == 0 && ctx.Err() == nil {
		logr.FromContextOrDiscard(ctx).Error(err, "Could not read the pod's state from the runtime")
	}
	o.delay = min(max(2*o.delay, firstRetryDelay), maxRetryDelay)
	o.retryAt = time.Now().Add(o.delay)
	w.leaveQueue()
}

func (w *worker) launch(ctx context.Context, a action, f facts) {
	logr.FromContextOrDiscard(ctx).V(3).Info("Starting an action", "action", a.verb, "target", a.target)
	actionCtx, cancel := context.WithCancel(ctx)
	w.flights[a.task] = &flight{cancel: cancel}
	w.actions.Go(func() {
		defer cancel()
		o := w.perform(actionCtx, a, f)
		o.cancelled = actionCtx.Err() != nil
		w.post(func(n *news) { n.results = append(n.results, result{a.task, o}) })
	})
}

func (w *worker) finish(ctx context.Context, r result, now time.Time) {
	f := w.flights[r.task]
	delete(w.flights, r.task)
	a := w.mem.running[r.task]
	w.mem.finish(r.task, r.outcome, now, rand.Float64())
	if r.task.verb.changesState() {
		w.observed.fresh = false
	}

	refusal, refused := errors.AsType[*nodekit.RefusalError](r.err)
	switch {
	case refused && r.task.verb == admit:
		w.refuse(ctx, refusal, now)
	case r.err != nil && !r.cancelled:
		w.warn(ctx, a, r.outcome, now)
		w.leaveQueue()
		if f != nil && f.woken {
			w.mem.retryNow()
		}
	case r.err == nil:
		delete(w.warned, r.task)
	}
	switch {
	case r.err != nil:
	case r.task.verb == release:
		w.freeName()
	case r.task.verb == cleanUp:
		close(w.cleaned)
		if !w.orphan {
			w.m.statuses.Finish(w.uid)
		}
	}
}
