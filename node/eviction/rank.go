package eviction

import (
	"cmp"
	"time"

	v1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"
)

// candidate is a pod's share in a shortage.
type candidate struct {
	pod           *v1.Pod
	measured      bool
	used, request int64
	// layersAt is when the runtime measured the layer that it knows least well, if any counts.
	layersAt *time.Time
}

// weigh picks out of a pod's figures those for one resource. For storage, only
// the given contents count.
func weigh(pod *v1.Pod, stats statsapi.PodStats, name v1.ResourceName, counts contents) candidate {
	// A resize that was not granted must not protect the pod.
	sum := resourcehelper.PodResourcesOptions{UseStatusResources: true, UseDRANodeAllocatableResourceClaimStatus: true}
	request := resourcehelper.PodRequests(pod, sum)[name]
	c := candidate{pod: pod, request: request.Value()}
	switch {
	case name == v1.ResourceMemory && stats.Memory != nil:
		c.measured, c.used = stats.Memory.WorkingSetBytes != nil, amount(stats.Memory.WorkingSetBytes)
	case name == resourcePIDs && stats.ProcessStats != nil:
		c.measured, c.used = stats.ProcessStats.ProcessCount != nil, amount(stats.ProcessStats.ProcessCount)
	case (name == v1.ResourceEphemeralStorage || name == resourceInodes) && stats.EphemeralStorage != nil:
		var layers int64
		for _, container := range stats.Containers {
			layers += used(container.Rootfs, name)
		}
		c.measured = true
		if counts.layers {
			c.used += layers
			c.layersAt = oldestLayer(stats.Containers)
		}
		if counts.volumesAndLogs {
			c.used += used(stats.EphemeralStorage, name) - layers
		}
	}
	return c
}

func oldestLayer(containers []statsapi.ContainerStats) (oldest *time.Time) {
	for _, c := range containers {
		if c.Rootfs == nil {
			continue
		}
		if oldest == nil || c.Rootfs.Time.Time.Before(*oldest) {
			oldest = &c.Rootfs.Time.Time
		}
	}
	return oldest
}

// used returns the inodes, or else the bytes, that part of a filesystem takes.
func used(fs *statsapi.FsStats, name v1.ResourceName) int64 {
	switch {
	case fs == nil:
		return 0
	case name == resourceInodes:
		return amount(fs.InodesUsed)
	default:
		return amount(fs.UsedBytes)
	}
}

// evictionOrder returns a comparison that puts the first pod to evict first.
func evictionOrder(name v1.ResourceName) func(a, b candidate) int {
	return func(a, b candidate) int {
		unmeasured := trueFirst(!a.measured, !b.measured)
		priority := cmp.Compare(ptr.Deref(a.pod.Spec.Priority, 0), ptr.Deref(b.pod.Spec.Priority, 0))
		excess := cmp.Compare(b.used-b.request, a.used-a.request)
		if name == resourcePIDs { // which can't be requested
			return cmp.Or(priority, unmeasured, excess)
		}
		return cmp.Or(unmeasured, trueFirst(a.used > a.request, b.used > b.request), priority, excess)
	}
}

func trueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	default:
		return 1
	}
}
