package status

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/internal/podspec"
)

// The kernel's least CPU settings, in millicores. Smaller values are raised to them.
const (
	minCPURequest = 2
	minCPULimit   = 10
)

// resourcesInForce are the spec's, corrected by what the runtime reports of a
// running container. The limits include what its claims add.
func (c *containerView) resourcesInForce(pod *v1.Pod) *v1.ResourceRequirements {
	wanted := c.Resources
	wanted.Limits = podspec.Limits(pod, c.Container.Container)
	resources := wanted.DeepCopy()
	if actual := c.newest.Resources; actual != nil && c.progress == running {
		overlay(resources.Requests, actual.Requests, v1.ResourceCPU, minCPURequest)
		overlay(resources.Limits, actual.Limits, v1.ResourceCPU, minCPULimit)
		overlay(resources.Limits, actual.Limits, v1.ResourceMemory, 0)
	}
	return resources
}

// overlay replaces a wanted quantity with the actual one, unless the two differ
// only by being raised to floor thousandths.
func overlay(wanted, actual v1.ResourceList, name v1.ResourceName, floor int64) {
	want := wanted[name]
	got, reported := actual[name]
	if wanted != nil && reported && got.Cmp(want) != 0 && max(got.MilliValue(), want.MilliValue()) > floor {
		wanted[name] = got
	}
}

func (p *podView) volumeMounts(c *containerView) []v1.VolumeMountStatus {
	var mounts []v1.VolumeMountStatus
	for _, mount := range c.VolumeMounts {
		status := v1.VolumeMountStatus{Name: mount.Name, MountPath: mount.MountPath, ReadOnly: mount.ReadOnly}
		if mount.ReadOnly {
			status.RecursiveReadOnly = new(p.recursiveMode(mount.RecursiveReadOnly))
		}
		mounts = append(mounts, status)
	}
	return mounts
}

func (p *podView) recursiveMode(asked *v1.RecursiveReadOnlyMode) v1.RecursiveReadOnlyMode {
	mode := ptr.Deref(asked, v1.RecursiveReadOnlyDisabled)
	possible := mode == v1.RecursiveReadOnlyIfPossible && p.State.RecursiveReadOnly
	if mode == v1.RecursiveReadOnlyEnabled || possible {
		return v1.RecursiveReadOnlyEnabled
	}
	return v1.RecursiveReadOnlyDisabled
}
