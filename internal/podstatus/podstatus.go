// Package podstatus answers questions about a pod's status that several packages
// must answer alike. Its functions take nil for a status that is yet to be made.
package podstatus

import (
	"iter"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
)

// Terminal reports whether the pod has succeeded or failed.
func Terminal(status *v1.PodStatus) bool {
	return status != nil && (status.Phase == v1.PodSucceeded || status.Phase == v1.PodFailed)
}

// Condition returns the status's own condition of a type, or nil.
func Condition(status *v1.PodStatus, kind v1.PodConditionType) *v1.PodCondition {
	if status == nil {
		return nil
	}
	for i := range status.Conditions {
		if status.Conditions[i].Type == kind {
			return &status.Conditions[i]
		}
	}
	return nil
}

// Containers yields the statuses of the init, app and ephemeral containers, in that order.
func Containers(status *v1.PodStatus) iter.Seq[*v1.ContainerStatus] {
	return func(yield func(*v1.ContainerStatus) bool) {
		if status == nil {
			return
		}
		for _, list := range [][]v1.ContainerStatus{status.InitContainerStatuses, status.ContainerStatuses, status.EphemeralContainerStatuses} {
			for i := range list {
				if !yield(&list[i]) {
					return
				}
			}
		}
	}
}

// Running yields the containers that are shown as running, with their IDs.
func Running(status *v1.PodStatus) iter.Seq2[nodekit.ContainerID, *v1.ContainerStatus] {
	return func(yield func(nodekit.ContainerID, *v1.ContainerStatus) bool) {
		for c := range Containers(status) {
			if id, ok := nodekit.ParseContainerID(c.ContainerID); ok && c.State.Running != nil && !yield(id, c) {
				return
			}
		}
	}
}
