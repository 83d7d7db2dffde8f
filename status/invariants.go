package status

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/internal/podstatus"
)

// editable copies as much of a status as the functions of this file change.
func editable(status *v1.PodStatus) *v1.PodStatus {
	clone := *status
	clone.Conditions = slices.Clone(status.Conditions)
	return &clone
}

// keepEnd makes a terminal phase final.
func keepEnd(status, before *v1.PodStatus) {
	if isTerminal(before.Phase) && status.Phase != before.Phase {
		status.Phase, status.Reason, status.Message = before.Phase, before.Reason, before.Message
	}
}

func unreadyIfEnded(status *v1.PodStatus) {
	if !isTerminal(status.Phase) {
		return
	}
	for _, conditionType := range []v1.PodConditionType{v1.PodReady, v1.ContainersReady} {
		if condition := podstatus.Condition(status, conditionType); condition != nil && condition.Status != v1.ConditionFalse {
			*condition = notReadyAtEnd(status.Phase)
			condition.Type, condition.ObservedGeneration = conditionType, status.ObservedGeneration
		}
	}
}

// keepTimes carries over the start time, and the transition times of the
// conditions that have made no transition.
func keepTimes(status, before *v1.PodStatus) {
	if before.StartTime != nil {
		status.StartTime = before.StartTime
	}
	for i := range status.Conditions {
		condition := &status.Conditions[i]
		if old := podstatus.Condition(before, condition.Type); old != nil && old.Status == condition.Status && !old.LastTransitionTime.IsZero() {
			condition.LastTransitionTime = old.LastTransitionTime
		}
	}
}

func fillTimes(status *v1.PodStatus, now time.Time) {
	if status.StartTime == nil {
		status.StartTime = new(seconds(now))
	}
	for i := range status.Conditions {
		if condition := &status.Conditions[i]; condition.LastTransitionTime.IsZero() {
			condition.LastTransitionTime = seconds(now)
		}
	}
}
