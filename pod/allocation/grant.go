package allocation

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	scheduling "k8s.io/component-helpers/scheduling/corev1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/event"
)

// saveRetry is when a resize that could not be saved is tried again.
const saveRetry = 5 * time.Second

// AllocatePod implements [nodekit.Resizer]. It grants the pod's desired resources if
// they fit, and says what is left to do.
func (m *Manager) AllocatePod(ctx context.Context, args nodekit.AllocateArgs) nodekit.Allocation {
	if m.noteDesired(args) {
		unlock := m.lockToDecide()
		m.grantDeferred(ctx, afterResize)
		unlock()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	e := m.pods.get(args.Pod.UID)
	switch {
	case e == nil:
		return nodekit.Allocation{Pod: args.Pod}
	case args.State == nil:
		return nodekit.Allocation{Pod: e.allocated}
	}

	allocation := nodekit.Allocation{Pod: e.allocated}
	updates, restarts := e.work(e.allocated, args.State)
	for _, r := range restarts {
		allocation.Restart = append(allocation.Restart, r.id)
	}
	// The pod's cgroup can't shrink around a container that has yet to restart.
	allocation.Pending = m.opts.Containers != nil && len(restarts) == 0 && (e.Unfinished || len(updates) > 0)
	switch busy := allocation.Pending || len(restarts) > 0; {
	case busy && e.inProgress == nil:
		e.inProgress = e.condition(nil, v1.PodResizeInProgress, "", "")
	case !busy && e.inProgress != nil:
		e.inProgress = nil
		event.Pod(m.opts.Recorder, e.desired).Normalf("ResizeCompleted", "Pod resize completed")
	}
	return allocation
}

// noteDesired takes in a pod's newest spec, and reports whether it waits for a grant.
func (m *Manager) noteDesired(args nodekit.AllocateArgs) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	e := m.pods.get(args.Pod.UID)
	if e == nil {
		return false
	}
	e.keepsRoom = false
	if e.desired != args.Pod {
		e.desired, e.allocated = args.Pod, e.laidOver(args.Pod)
	}
	if e.frozen = args.State == nil; e.waits() {
		m.resizing[e] = true
	} else if !e.frozen {
		e.pending = nil
	}
	return e.waits()
}

// grantDeferred tries every resize that waits, the most deserving first. The caller
// holds both locks.
func (m *Manager) grantDeferred(ctx context.Context, trigger string) {
	// One that takes CPU may give up memory, and so make room for one that was tried before.
	for again := true; again; {
		again = false
		maps.DeleteFunc(m.resizing, func(e *entry, _ bool) bool { return !e.waits() })
		for _, e := range slices.SortedFunc(maps.Keys(m.resizing), compareUrgency) {
			wasDeferred := e.isDeferred()
			if e.waits() && m.tryResize(ctx, e) {
				again = true
				if wasDeferred {
					m.counts.GrantedLate[trigger]++
				}
			}
		}
	}
}

// isDeferred reports whether the resize that the pod asks for now has been put off.
func (e *entry) isDeferred() bool {
	return e.pending != nil && e.pending.Reason == v1.PodReasonDeferred && e.pending.ObservedGeneration == e.desired.Generation
}

// tryResize grants a resize, or else tells the pod's users why not.
func (m *Manager) tryResize(ctx context.Context, e *entry) (granted bool) {
	reason, err := m.checkRoom(e)
	if err == nil {
		if err = m.grant(ctx, e); err == nil {
			m.control.Wake(e.desired.UID)
			return true
		}
		reason = v1.PodReasonDeferred
	}
	pending := e.condition(e.pending, v1.PodResizePending, reason, err.Error())
	if pending == e.pending {
		return false
	}
	if infeasible, ok := errors.AsType[*infeasibleError](err); ok {
		m.counts.Infeasible[infeasible.cause]++
	}
	// The spec no longer says what the pod has. If this fails, the status stands in.
	_ = m.commit(ctx, e, e.record)
	e.pending = pending
	event.Pod(m.opts.Recorder, e.desired).Warningf("Resize"+reason, "Pod resize pending: %v", err)
	m.control.Wake(e.desired.UID)
	return false
}

// compareUrgency puts first the resizes that only make room, and then goes by
// priority, class and time spent waiting.
func compareUrgency(a, b *entry) int {
	last := func(condition bool) int {
		if condition {
			return 1
		}
		return 0
	}
	grows := func(e *entry) bool { return len(increases(e)) > 0 }
	since := func(e *entry) time.Time {
		if e.pending == nil {
			return time.Now()
		}
		return e.pending.LastTransitionTime.Time
	}
	return cmp.Or(
		last(grows(a))-last(grows(b)),
		cmp.Compare(scheduling.PodPriority(b.desired), scheduling.PodPriority(a.desired)),
		last(nodekit.QOSClass(a.desired) != v1.PodQOSGuaranteed)-last(nodekit.QOSClass(b.desired) != v1.PodQOSGuaranteed),
		since(a).Compare(since(b)), cmp.Compare(a.desired.UID, b.desired.UID),
	)
}

// increases are the desired requests that exceed the allocated ones. Only they
// need to fit, so that a pod can shrink on a node that is over-committed.
func increases(e *entry) v1.ResourceList {
	requests := requestsOf(e.desired)
	for name, amount := range requests {
		if amount.Cmp(e.requests[name]) <= 0 {
			delete(requests, name)
		}
	}
	return requests
}

// checkRoom says why the desired resources can't be allocated now, or nil.
func (m *Manager) checkRoom(e *entry) (reason string, err error) {
	if err := m.checkFeasible(e); err != nil {
		return v1.PodReasonInfeasible, err
	}
	if short := shortages(increases(e), m.node().Status.Allocatable, m.used.without(e)); len(short) > 0 {
		return v1.PodReasonDeferred, errors.New(short[0].String())
	}
	return "", nil
}

// grant allocates the desired resources, unless that can't be saved.
func (m *Manager) grant(ctx context.Context, e *entry) error {
	pod := e.desired
	next := e.clone()
	next.Unfinished = true
	for c := range resizable(pod) {
		if own := next.Containers[c.Name]; differAtAll(own.Allocated, c.Resources) {
			own.Allocated, own.Doubtful = c.Resources, true
			next.Containers[c.Name] = own
		}
	}
	if !next.coversPodLevel(pod) {
		next.resizePodLevel(pod.Spec.Resources)
	}
	if err := m.commit(ctx, e, next); err != nil {
		if !e.retryDue {
			e.retryDue = true
			time.AfterFunc(saveRetry, func() {
				m.mu.Lock()
				defer m.mu.Unlock()
				e.retryDue = false
				m.control.Wake(pod.UID)
			})
		}
		return err
	}
	e.grants++
	e.pending, e.inProgress = nil, e.condition(nil, v1.PodResizeInProgress, "", "")
	event.Pod(m.opts.Recorder, pod).Normalf("ResizeStarted", "Pod resize started")
	return nil
}

func (m *Manager) checkFeasible(e *entry) error {
	switch pod := e.desired; {
	case m.opts.Containers == nil:
		return &infeasibleError{infeasibleOff, "in-place resize is turned off on this node"}
	case nodekit.IsMirrored(pod):
		return &infeasibleError{infeasibleStatic, "a static pod can't be resized"}
	case m.opts.PinGuaranteed && nodekit.QOSClass(pod) == v1.PodQOSGuaranteed:
		return &infeasibleError{infeasiblePinned, "a Guaranteed pod can't be resized under the node's CPU or memory policy"}
	}
	if short := shortages(increases(e), m.node().Status.Allocatable, nil); len(short) > 0 {
		message := fmt.Sprintf("Node didn't have enough capacity: %s, requested: %d, capacity: %d", short[0].name, short[0].requested, short[0].capacity)
		return &infeasibleError{infeasibleSize, message}
	}
	return nil
}
