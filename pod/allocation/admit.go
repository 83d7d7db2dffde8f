package allocation

import (
	"context"
	"fmt"
	"iter"
	"maps"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
)

// nodeLag is how far the agent's copy of the Node may be behind the scheduler's.
const nodeLag = time.Second

// ProposePod implements [nodekit.Proposer]. It says whether the pod fits.
func (m *Manager) ProposePod(_ context.Context, args nodekit.ProposeArgs) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.fit(args).verdict()
}

// AdmitPod implements [nodekit.Admitter]. It counts the pod in if it fits.
func (m *Manager) AdmitPod(_ context.Context, args nodekit.AdmitArgs) error {
	defer m.lockToDecide()()
	pod := args.Pod
	delete(m.resizing, m.pods.get(pod.UID))
	m.pods.remove(pod.UID)
	if err := m.fit(nodekit.ProposeArgs{Pod: pod}).verdict(); err != nil {
		return err
	}
	e := newEntry(pod, recordOfSpec(pod))
	e.keepsRoom = m.preemptors.remove(pod.UID)
	m.pods.put(e)
	return nil
}

// A fit is how a pod compares with the room that its neighbours leave.
type fit struct {
	pod        *v1.Pod
	node       *v1.Node
	neighbours iter.Seq[*entry]
	short      []shortage
	// conflict is what no amount of resources would cure, or nil.
	conflict *nodekit.RefusalError
}

// fit looks at the node as args describe it. The result is valid while the caller holds mu.
func (m *Manager) fit(args nodekit.ProposeArgs) fit {
	used := maps.Clone(m.used)
	// The room that is kept for preemptors counts only if they are among the arriving pods.
	for _, e := range m.preemptors.entries {
		used.subtract(e.requests)
	}
	gone := args.Leaving.Clone().Insert(args.Pod.UID)
	for uid := range gone {
		if e := m.pods.get(uid); e != nil {
			used.subtract(e.requests)
		}
	}
	var arriving []*entry
	for _, pod := range args.Arriving {
		e := newEntry(pod, recordOfSpec(pod))
		arriving = append(arriving, e)
		used.add(e.requests)
	}

	f := fit{pod: args.Pod, node: m.node()}
	f.neighbours = func(yield func(*entry) bool) {
		for uid, e := range m.pods.entries {
			if !gone.Has(uid) && !yield(e) {
				return
			}
		}
		for _, e := range arriving {
			if !yield(e) {
				return
			}
		}
	}
	f.short = shortages(requestsOf(f.pod), f.node.Status.Allocatable, used)
	f.conflict = mismatch(f.pod, f.node)
	if f.conflict == nil {
		f.conflict = portClash(f.pod, f.neighbours)
	}
	return f
}

// verdict is nil if the pod fits. Of several reasons, it gives the one that the kubelet would.
func (f fit) verdict() error {
	critical := nodekit.IsCritical(f.pod)
	switch {
	case len(f.short) == 0 && f.conflict == nil:
		return nil
	case len(f.short) == 0:
		return f.refuseUnlessInDoubt(f.conflict)
	case !critical:
		return f.refuseUnlessInDoubt(f.short[0].refusal())
	case f.conflict != nil:
		return f.refuseUnlessInDoubt(f.conflict)
	}
	refusal := f.short[0].refusal()
	if !needOf(f.short).isMetBy(f.candidates()) {
		refusal.Message += ", and preemption can't free enough"
	}
	return refusal
}

func (f fit) refuseUnlessInDoubt(refusal *nodekit.RefusalError) error {
	if wait := doubtAbout(f.pod, f.node); wait > 0 {
		return &nodekit.WaitError{Err: fmt.Errorf("waiting for a current copy of the Node: %s", refusal.Message), RetryAfter: wait, Quiet: true}
	}
	return refusal
}

// doubtAbout is how long to put off a refusal that may rest on an old copy of the
// Node, such as one without the label for which the pod was just scheduled.
func doubtAbout(pod *v1.Pod, node *v1.Node) time.Duration {
	seen, err := time.Parse(time.RFC3339Nano, pod.Annotations[nodekit.SeenAnnotation])
	switch {
	case err != nil, nodekit.IsMirrored(pod):
		return 0
	case node.UID == "":
		return nodeLag
	case seen.After(time.Now()): // The clock has been set back.
		return 0
	default:
		return time.Until(seen.Add(nodeLag))
	}
}
