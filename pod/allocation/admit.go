package allocation

import (
	"context"
	"errors"
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/event"
)

// nodeLag is how far the agent's copy of the Node may be behind the scheduler's.
const nodeLag = time.Second

// AdmitPod implements [nodekit.Admitter]. It counts the pod in if it fits.
func (m *Manager) AdmitPod(ctx context.Context, args nodekit.AdmitArgs) error {
	defer m.lockToDecide()()
	pod, node := args.Pod, m.node()
	delete(m.resizing, m.pods.get(pod.UID))
	m.pods.remove(pod.UID)
	m.preemptors.remove(pod.UID)
	e := newEntry(pod, recordOfSpec(pod))
	short := shortages(e.requests, node.Status.Allocatable, m.used)

	refusal := mismatch(pod, node)
	if refusal == nil {
		refusal = portClash(pod, m.counted)
	}
	switch {
	case refusal == nil && len(short) == 0:
		m.pods.put(e)
		return nil
	case len(short) > 0 && (refusal != nil || !nodekit.IsCritical(pod)):
		refusal = &nodekit.RefusalError{Reason: "OutOf" + string(short[0].name), Message: short[0].String()}
	case refusal == nil:
		return m.preemptFor(ctx, e, node)
	}
	if wait := doubtAbout(pod, node); wait > 0 {
		return &nodekit.WaitError{Err: fmt.Errorf("waiting for news of the node: %s", refusal.Message), RetryAfter: wait, Quiet: true}
	}
	return refusal
}

// doubtAbout is how long to put off a refusal that may rest on an old copy of the
// Node, such as one without the label for which the pod was just scheduled.
func doubtAbout(pod *v1.Pod, node *v1.Node) time.Duration {
	seen, err := time.Parse(time.RFC3339Nano, pod.Annotations[nodekit.SeenAnnotation])
	switch {
	case err != nil, nodekit.IsStatic(pod):
		return 0
	case node.UID == "":
		return nodeLag
	default:
		return min(time.Until(seen.Add(nodeLag)), nodeLag)
	}
}

// counted yields the pods whose requests are in the account.
func (m *Manager) counted(yield func(*entry) bool) {
	for _, r := range []roster{m.pods, m.preemptors} {
		for _, e := range r.entries {
			if !yield(e) {
				return
			}
		}
	}
}

// preemptFor has pods end for a critical one, and returns the error with which that waits.
func (m *Manager) preemptFor(ctx context.Context, e *entry, node *v1.Node) error {
	var leaving, candidates []*entry
	for other := range m.counted {
		if other.preempted {
			leaving = append(leaving, other)
		} else if mayPreempt(e.desired, other.desired) {
			candidates = append(candidates, other)
		}
	}
	short := shortages(e.requests, node.Status.Allocatable, m.used.without(leaving...))
	victims, enough := chooseVictims(short, candidates)
	if !enough {
		return &nodekit.RefusalError{Reason: "OutOf" + string(short[0].name), Message: short[0].String() + ", and preemption can't free enough"}
	}
	noWait, cancel := context.WithCancel(ctx)
	cancel()
	for _, victim := range victims {
		const reason, message = "Preempting", "Preempted in order to admit critical pod"
		victim.preempted = true
		event.Pod(m.opts.Recorder, victim.desired).Warningf(reason, message)
		// Its own grace period is the shorter. The only error is that of not waiting.
		_ = m.control.EndPod(noWait, victim.desired.UID, nodekit.Termination{Reason: reason, Message: message, Grace: 24 * time.Hour, Disruption: true})
	}
	m.preemptors.put(e)
	return &nodekit.WaitError{Err: errors.New("waiting for preempted pods to stop"), Quiet: true}
}
