package allocation

import (
	"cmp"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// AmendStatus implements [nodekit.StatusAmender]. It adds the resize conditions, which
// are absent, never False, and what a pod with spec.resources has of those.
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
	if e.PodLevel != nil {
		args.Status.AllocatedResources = podspec.PodRequests(e.allocated)
		args.Status.Resources = cmp.Or(e.AppliedPodLevel, e.PodLevel)
	}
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

func findCondition(pod *v1.Pod, kind v1.PodConditionType) *v1.PodCondition {
	for i := range pod.Status.Conditions {
		if pod.Status.Conditions[i].Type == kind {
			return &pod.Status.Conditions[i]
		}
	}
	return nil
}
