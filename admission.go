package nodekit

import (
	"context"
	"iter"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
)

// Admitter decides whether a new pod may run. Admission has these steps:
//
//   - Propose. Every [Proposer] says whether the pod fits, and takes nothing.
//     Hooks that must agree, as on NUMA nodes, do so here: see [NUMAHinter].
//   - Commit. If it fits, every Admitter is called, and takes what the pod needs.
//   - Check. If it doesn't fit, or is refused while other pods are stopping, all
//     hooks are asked about the node as it will be without those pods, and without
//     the victims that a [Preemptor] would choose. A refusal is then final.
//   - Preempt. Only if every hook has agreed are the victims ended. The pod waits
//     for the pods that it counts on, and begins again.
type Admitter interface {
	// AdmitPod is called for one pod at a time, so it must be quick: a call to a
	// plugin belongs in [Preparer]. It may reserve resources: unless the pod is
	// admitted, every [Releaser] is called before the next attempt. A [*RefusalError]
	// fails the pod for good, and other errors are retried.
	AdmitPod(ctx context.Context, args AdmitArgs) error
}

// AdmitArgs are the arguments of [Admitter].
type AdmitArgs struct {
	Pod *v1.Pod
	// Active yields, in no order, the other pods that were admitted and not yet
	// released, and the critical pods for which room is being made. In a check, it
	// leaves out those that will have gone. It may be used only during the call.
	Active iter.Seq[*v1.Pod]
}

// Proposer is an [Admitter] that keeps its own account of what pods hold, and can
// tell what it would decide if some of them had gone. In a check, it is asked
// through ProposePod alone, so a type that embeds one overrides both methods or neither.
//
// An Admitter that goes by the pod and [AdmitArgs.Active] needs no such method. If
// one that is a [Releaser] lacks it, its refusals are put off while a pod that has
// left its source is still stopping, since that pod may hold what is missing.
type Proposer interface {
	Admitter
	// ProposePod returns what AdmitPod would, and reserves nothing. It is serialised
	// with AdmitPod.
	ProposePod(ctx context.Context, args ProposeArgs) error
}

// ProposeArgs are the arguments of [Proposer], and of [Preemptor.ChooseVictims].
// With only a Pod, they ask about the node as it is. All are read-only.
type ProposeArgs struct {
	Pod *v1.Pod
	// Leaving are pods to count as released. The hook may not know them all.
	Leaving sets.Set[types.UID]
	// Arriving are pods to count as admitted: the critical ones for which room is
	// being made.
	Arriving []*v1.Pod
}

// Preemptor makes room for a pod that [IsCritical]. At most one hook may be one.
// Its calls are serialised with those of [Admitter].
type Preemptor interface {
	// ChooseVictims names the pods that must end, besides args.Leaving, for the pod
	// to fit. It names none if that would not be enough, and has no effect.
	ChooseVictims(ctx context.Context, args ProposeArgs) []types.UID
	// Preempt begins to end the victims, and does not wait. It is called each time
	// that the pod is left to wait for room, with no victims if enough are leaving.
	Preempt(ctx context.Context, args PreemptArgs)
}

// PreemptArgs are the arguments of [Preemptor.Preempt].
type PreemptArgs struct {
	Pod     *v1.Pod
	Victims []types.UID
}
