package heartbeat

import (
	"context"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/internal/background"
)

// An Amender edits the Node's labels, annotations or status. Its edits to the spec
// count only when the Node is created, since a node may not change its own taints.
//
// It is given the Node with its own earlier edits, so it must set values rather than
// add to them. Conditions are the exception: the last of each type counts, and their
// times are filled in. It must not block, and may call only [Heartbeat.Node].
type Amender func(node *v1.Node)

// Amend has the last word on the Node from now on. The amender is called at once, and
// again whenever the Node is worked out: after any change, and on [Heartbeat.Wake].
func (h *Heartbeat) Amend(amender Amender) {
	h.update(func() { h.amenders = append(h.amenders, amender) })
}

// Require keeps the Node from turning Ready for as long as check returns an error. A Node that
// is Ready stays so, as after a restart of the agent. Check is called as an [Amender] is.
func (h *Heartbeat) Require(check func() error) {
	h.update(func() { h.requirements = append(h.requirements, check) })
}

// Declare adds to the Node's status.declaredFeatures, by which schedulers place pods and API
// servers allow updates. That has nothing else, whatever an earlier agent declared. The
// function is called as an [Amender] is, once the runtime has given its status.
func (h *Heartbeat) Declare(features func(RuntimeStatus) []string) {
	h.update(func() { h.declarers = append(h.declarers, features) })
}

// declaredFeaturesLocked returns them sorted and each once, as the API server requires.
func (h *Heartbeat) declaredFeaturesLocked(runtime RuntimeStatus) (features []string) {
	for _, declare := range h.declarers {
		features = append(features, declare(runtime)...)
	}
	slices.Sort(features)
	return slices.Compact(features)
}

// Wake calls the amenders again, and has what they change written at once.
func (h *Heartbeat) Wake() {
	before := h.Node()
	h.update(func() {})
	if !equality.Semantic.DeepEqual(before, h.Node()) {
		background.Notify(h.woken)
	}
}

// Await is [Heartbeat.Wake], and then waits until the API server's copy of the Node
// satisfies a condition, or ctx ends. No write that was begun earlier can undo what
// the condition saw. Without an API server, the condition is given [Heartbeat.Node].
func (h *Heartbeat) Await(ctx context.Context, condition func(*v1.Node) bool) error {
	h.Wake()
	for {
		view := h.view.Load()
		node := view.confirmed
		if h.nodes == nil {
			node = view.node
		}
		if node != nil && condition(node) {
			return nil
		}
		select {
		case <-view.outdated:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// AwaitReady waits until this agent has found the node ready and the API server, if
// there is one, shows that.
func (h *Heartbeat) AwaitReady(ctx context.Context) error {
	// The stored condition alone may be an earlier agent's.
	return h.Await(ctx, func(stored *v1.Node) bool { return isReady(stored) && isReady(h.Node()) })
}

// amend applies the amenders to a Node. The earlier conditions give their times.
func amend(node *v1.Node, amenders []Amender, before []v1.NodeCondition, now time.Time) {
	if len(amenders) == 0 {
		return
	}
	amended := node.DeepCopy()
	for _, amender := range amenders {
		amender(amended)
	}
	node.Labels = amended.Labels
	node.Annotations = amended.Annotations
	if node.UID == "" {
		node.Spec = amended.Spec
	}
	amended.Status.Conditions = settleConditions(amended.Status.Conditions, before, now)
	node.Status = amended.Status
}

// settleConditions keeps the last condition of each type, in the place of the first.
// One whose status is as before keeps its times, or every pass would be a change.
func settleConditions(conditions, before []v1.NodeCondition, now time.Time) []v1.NodeCondition {
	var settled []v1.NodeCondition
	for _, condition := range conditions {
		condition.LastTransitionTime = metav1.NewTime(now.Truncate(time.Second))
		condition.LastHeartbeatTime = condition.LastTransitionTime
		unchanged := slices.IndexFunc(before, func(old v1.NodeCondition) bool {
			return old.Type == condition.Type && old.Status == condition.Status
		})
		if unchanged >= 0 {
			condition.LastTransitionTime = before[unchanged].LastTransitionTime
			condition.LastHeartbeatTime = before[unchanged].LastHeartbeatTime
		}
		if first := findCondition(settled, condition.Type); first != nil {
			*first = condition
		} else {
			settled = append(settled, condition)
		}
	}
	return settled
}
