package prober

import (
	"context"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/event"
)

// The first gap between extra readiness tries. Each is half as long again as the last.
const (
	firstGap     = 20 * time.Millisecond
	firstExecGap = 100 * time.Millisecond
)

// worker runs one probe on one instance of a container. Between attempts it is
// only a timer, with no goroutine. Manager.mu guards it.
type worker struct {
	manager   *Manager
	container *container
	kind      Kind
	probe     *v1.Probe
	ctx       context.Context
	cancel    context.CancelFunc
	timer     *time.Timer

	due   time.Time     // of the next regular attempt
	extra bool          // the timer is set for an extra try, before due
	gap   time.Duration // before the next extra try
	seat  *seat         // nil until the probe is steady

	successes, failures int32 // in a row
	// sparedUntil is when the first attempt may begin whose failure kills the container.
	sparedUntil time.Time
	progress
}

func (m *Manager) startWorker(c *container, kind Kind, now time.Time) *worker {
	spec, _ := c.probe(kind)
	// A copy, or the worker would keep its first version of the whole pod alive.
	w := &worker{manager: m, container: c, kind: kind, probe: spec.DeepCopy(), gap: firstGap}
	w.ctx, w.cancel = context.WithCancel(m.ctx)
	if spec.Exec != nil {
		w.gap = firstExecGap
	}

	var age time.Duration
	if !c.startedAt.IsZero() {
		age = max(now.Sub(c.startedAt), 0) // The runtime's clock may be ahead.
	}
	if kind != Readiness {
		w.sparedUntil = now.Add(tolerance(spec) - age)
	}
	wait := seconds(spec.InitialDelaySeconds) - age
	w.due = now.Add(max(wait, 0))
	if c.established && wait <= 0 {
		// Otherwise a restarted agent would fire every probe of the node at once.
		w.takeSeat(now)
	}
	w.progress = progress{passedAt: now, nextTry: w.due}
	w.timer = time.AfterFunc(w.due.Sub(now), w.attempt)
	return w
}

// stop cancels an attempt under way, whose outcome is then dropped.
func (w *worker) stop() {
	w.cancel()
	w.timer.Stop()
	if w.seat != nil {
		w.manager.slots.leave(*w.seat)
	}
	delete(w.container.workers, w.kind)
}

func (w *worker) takeSeat(now time.Time) {
	taken := w.manager.slots.take(w.probe)
	w.seat, w.due = &taken, taken.next(w.manager.epoch, now)
}

// attempt runs on the timer's goroutine, and is the only method that takes the lock.
func (w *worker) attempt() {
	m, c := w.manager, w.container
	m.mu.Lock()
	if w.ctx.Err() != nil {
		m.mu.Unlock()
		return
	}
	m.attempts.Add(1)
	defer m.attempts.Done()
	w.nextTry = time.Time{}
	pod, request := c.pod.spec, Request{Probe: w.probe, Container: c.spec, ID: c.id, PodIP: c.pod.ip}
	m.mu.Unlock()

	began := time.Now()
	result, err := Check(w.ctx, request, m.opts)
	now := time.Now()

	m.mu.Lock()
	if w.ctx.Err() != nil {
		m.mu.Unlock()
		return
	}
	quiet, verdictChanged := w.extra, false
	if !w.extra || result.Passed {
		w.count(result, err, now.Sub(began))
		verdictChanged = err == nil && w.judge(result.Passed, began)
	}
	w.remember(result, err, now)
	w.schedule(result.Passed, now)
	m.mu.Unlock()

	// The event goes first, so that it precedes those of whoever acts on the verdict.
	if !quiet {
		w.report(pod, request.Container.Name, result, err)
	}
	if verdictChanged {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.announce(pod.UID)
	}
}

func (w *worker) count(result Result, err error, took time.Duration) {
	all := w.container.counters
	if all[w.kind] == nil {
		all[w.kind] = &counters{}
	}
	all[w.kind].add(result, err, took)
}

// judge applies the thresholds, and reports whether the verdict changed.
func (w *worker) judge(passed bool, began time.Time) bool {
	c := w.container
	_, verdict := c.probe(w.kind)
	before := *verdict
	if passed {
		w.successes, w.failures = min(w.successes+1, successesNeeded(w.probe)), 0
	} else {
		w.successes, w.failures = 0, min(w.failures+1, failuresNeeded(w.probe))
	}
	switch {
	case w.successes == successesNeeded(w.probe):
		*verdict = nodekit.Passing
	case w.failures == failuresNeeded(w.probe) && !began.Before(w.sparedUntil):
		*verdict = nodekit.Failing
	}
	if *verdict == before {
		return false
	}
	c.wasReady = c.wasReady || c.verdicts.Readiness == nodekit.Passing
	c.pod.publish()
	w.manager.reconcile(c, time.Now())
	return true
}

// schedule sets the timer after an attempt, unless that ended the worker.
func (w *worker) schedule(passed bool, now time.Time) {
	if w.ctx.Err() != nil {
		return
	}
	every := period(w.probe)
	_, verdict := w.container.probe(w.kind)
	switch {
	case w.seat == nil && passed && *verdict == nodekit.Passing && !w.mustKeepItsPeriod(now):
		// Only now can a short period not hasten a verdict.
		w.takeSeat(now)
	case w.extra && passed:
		w.due = now.Add(every)
	case !w.extra:
		// Of the attempts that a slow one overran, the last is made at once.
		w.due = w.due.Add(max(every, now.Sub(w.due).Truncate(every)))
	}

	wait := w.due.Sub(now)
	w.extra = w.kind == Readiness && !w.container.wasReady && w.successes == 0 && w.gap < wait
	if w.extra {
		wait = w.gap
		w.gap += w.gap / 2
	}
	w.nextTry = now.Add(wait)
	w.timer.Reset(wait)
}

// mustKeepItsPeriod reports whether a short period could waste the one failure that
// is meant to kill, by bringing it while the container is still spared.
func (w *worker) mustKeepItsPeriod(now time.Time) bool {
	return failuresNeeded(w.probe) == 1 && now.Before(w.sparedUntil)
}

func (w *worker) report(pod *v1.Pod, container string, result Result, err error) {
	if result == (Result{Passed: true}) {
		return
	}
	reason, outcome, message := "Unhealthy", "failed", result.Message
	if err != nil {
		outcome, message = "errored", clip(err.Error())
	} else if result.Passed {
		reason, outcome = "ProbeWarning", "warning"
	}
	logr.FromContextOrDiscard(w.ctx).V(1).Info("Probe "+outcome,
		"pod", pod.Namespace+"/"+pod.Name, "container", container, "kind", w.kind, "message", message)
	event.Container(w.manager.opts.Recorder, pod, container).Warningf(reason, "%s probe %s: %s", w.kind, outcome, message)
}
