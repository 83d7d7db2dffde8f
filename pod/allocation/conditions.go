package allocation

import (
	"cmp"
	"maps"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// AmendStatus implements [nodekit.StatusAmender]. It adds the resize conditions, which
// are absent, never False, and the pod's own resources.
func (m *Manager) AmendStatus(args nodekit.StatusArgs) {
	m.mu.Lock()
	defer m.mu.Unlock()
	e := m.pods.get(args.Pod.UID)
	if e == nil {
		return
	}
	for _, condition := range []*v1.PodCondition{e.pending, e.inProgress} {
		if condition != nil {
			args.Status.Conditions = append(args.Status.Conditions, *condition)
		}
	}
	switch shown := args.Pod.Status.Resources; {
	case e.PodLevel != nil:
		args.Status.Resources = cmp.Or(e.AppliedPodLevel, e.PodLevel)
	case shown != nil: // A kubelet has written it, and the scheduler prefers it to the containers' own.
		args.Status.Resources = e.appliedSums(shown)
	default:
		return
	}
	// The scheduler adds the overhead to what a status says.
	args.Status.AllocatedResources = podspec.PodRequests(podspec.WithoutOverhead(e.allocated))
}

// appliedSums adds up what the containers run with. It has the limits that shown has.
func (e *entry) appliedSums(shown *v1.ResourceRequirements) *v1.ResourceRequirements {
	applied := e.clone()
	for name, own := range applied.Containers {
		applied.Containers[name] = containerRecord{Allocated: own.Applied}
	}
	pod := podspec.WithoutOverhead(applied.laidOver(e.desired))
	sums := &v1.ResourceRequirements{Requests: podspec.PodRequests(pod), Limits: podspec.PodLimits(pod)}
	maps.DeleteFunc(sums.Limits, func(name v1.ResourceName, _ resource.Quantity) bool {
		_, isShown := shown.Limits[name]
		return !isShown
	})
	return sums
}

// condition speaks of the desired generation. It returns before if that says the
// same, even in other words: what other pods use changes all the time.
func (e *entry) condition(before *v1.PodCondition, kind v1.PodConditionType, reason, message string) *v1.PodCondition {
	if before != nil && before.Reason == reason && before.ObservedGeneration == e.desired.Generation {
		return before
	}
	next := &v1.PodCondition{
		Type: kind, Status: v1.ConditionTrue, Reason: reason, Message: message,
		ObservedGeneration: e.desired.Generation, LastTransitionTime: metav1.NewTime(time.Now().Truncate(time.Second)),
	}
	if before != nil {
		next.LastTransitionTime = before.LastTransitionTime
	}
	return next
}
