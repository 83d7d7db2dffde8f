package lifecycle

import (
	"slices"

	v1 "k8s.io/api/core/v1"
)

// lastOfEachType drops the conditions that a later one of their type replaces. So a
// hook can append its condition, whether or not the status has the last version of it.
func lastOfEachType(conditions []v1.PodCondition) []v1.PodCondition {
	var kept []v1.PodCondition
	for _, condition := range conditions {
		sameType := func(other v1.PodCondition) bool { return other.Type == condition.Type }
		if i := slices.IndexFunc(kept, sameType); i >= 0 {
			kept[i] = condition
		} else {
			kept = append(kept, condition)
		}
	}
	return kept
}

// amendedConditions returns those that hooks have added or changed.
func amendedConditions(before, after []v1.PodCondition) []v1.PodCondition {
	var amended []v1.PodCondition
	for i := range after {
		if i < len(before) && before[i] == after[i] {
			continue
		}
		// A hook may have moved it, by removing an earlier one.
		moved := len(after) < len(before) && slices.Contains(before, after[i])
		if !moved {
			amended = append(amended, after[i])
		}
	}
	return amended
}
