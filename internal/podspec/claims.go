package podspec

import (
	"maps"
	"strings"

	v1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"
)

// PodRequests returns what the scheduler charges for a pod: its containers and
// node-allocatable claims, or else its pod-level requests, and its overhead.
func PodRequests(pod *v1.Pod) v1.ResourceList {
	return resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{UseDRANodeAllocatableResourceClaimStatus: true})
}

// PodLimits sums limits as [PodRequests] does requests. It does not check that every
// container has one.
func PodLimits(pod *v1.Pod) v1.ResourceList {
	return resourcehelper.PodLimits(pod, resourcehelper.PodResourcesOptions{UseDRANodeAllocatableResourceClaimStatus: true})
}

// WithoutOverhead returns a shallow copy, for sums that leave the pod's overhead out.
func WithoutOverhead(pod *v1.Pod) *v1.Pod {
	bare := *pod
	bare.Spec.Overhead = nil
	return &bare
}

// Claimed returns how much of the node's resources a container may use through its
// claims. Containers that share a claim each get all of it.
func Claimed(pod *v1.Pod, container string) v1.ResourceList {
	if len(pod.Status.NodeAllocatableResourceClaimStatuses) == 0 {
		return nil
	}
	return resourcehelper.GetContainerDRAAllocations(pod, container)
}

// Limits returns a container's limits, raised by what it has [Claimed]. What is
// unlimited stays so, and a pod-level limit is never passed. The result is read-only.
func Limits(pod *v1.Pod, c *v1.Container) v1.ResourceList {
	claimed := Claimed(pod, c.Name)
	if len(claimed) == 0 {
		return c.Resources.Limits
	}
	var podLevel v1.ResourceList
	if pod.Spec.Resources != nil {
		podLevel = pod.Spec.Resources.Limits
	}
	limits := maps.Clone(c.Resources.Limits)
	for name, amount := range claimed {
		own, ceiling := limits[name], podLevel[name]
		// Huge pages differ: with no limit at either level, a container can use none.
		startsAtZero := strings.HasPrefix(string(name), v1.ResourceHugePagesPrefix) && ceiling.IsZero()
		if own.IsZero() && !startsAtZero {
			continue
		}
		raised := own.DeepCopy()
		raised.Add(amount)
		// Cgroup v1 refuses a CPU quota above the parent's.
		if !ceiling.IsZero() && raised.Cmp(ceiling) > 0 {
			raised = ceiling
		}
		if limits == nil {
			limits = v1.ResourceList{}
		}
		limits[name] = raised
	}
	return limits
}
