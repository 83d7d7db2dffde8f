package allocation

import (
	"cmp"
	"iter"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/internal/podstatus"
)

// record is what must be remembered of a pod. Its JSON is the state file's format.
type record struct {
	// Generation is that of the pod's spec when the record was saved.
	Generation int64                      `json:"generation"`
	Containers map[string]containerRecord `json:"containers"`
	// PodLevel is the allocated spec.resources.
	PodLevel *v1.ResourceRequirements `json:"podLevel,omitempty"`
	// AppliedPodLevel is what the pod's cgroup was last fitted to, if PodLevel has changed since.
	AppliedPodLevel *v1.ResourceRequirements `json:"appliedPodLevel,omitempty"`
	// Unfinished is set from an allocation until the pod's cgroup fits it.
	Unfinished bool `json:"unfinished,omitempty"`
}

type containerRecord struct {
	Allocated v1.ResourceRequirements `json:"allocated"`
	// Applied is what the newest instance was started with, or last accepted.
	Applied v1.ResourceRequirements `json:"applied"`
	// PodLevel is the spec.resources that went with Applied, if the pod's has changed since.
	// It lends its limits to a container that has none.
	PodLevel *v1.ResourceRequirements `json:"podLevel,omitempty"`
	// Doubtful means that an update may have taken effect unrecorded, so that one
	// is due even if Applied equals Allocated. That is how A→B→A ends at A.
	Doubtful bool `json:"doubtful,omitempty"`
}

// inForce returns what a container runs with, the limits that it borrows included.
func (r record) inForce(name string) v1.ResourceRequirements {
	own := r.Containers[name]
	return withPodLimits(own.Applied, cmp.Or(own.PodLevel, r.PodLevel))
}

// withPodLimits gives a container the pod's limit of each resource for which it has none.
func withPodLimits(own v1.ResourceRequirements, podLevel *v1.ResourceRequirements) v1.ResourceRequirements {
	if podLevel == nil {
		return own
	}
	limits := v1.ResourceList{}
	maps.Copy(limits, podLevel.Limits)
	for name, limit := range own.Limits {
		if limit.Sign() > 0 {
			limits[name] = limit
		}
	}
	own.Limits = limits
	return own
}

// resizePodLevel allocates another spec.resources, and remembers the one that is applied.
func (r *record) resizePodLevel(allocated *v1.ResourceRequirements) {
	before := cmp.Or(r.PodLevel, &v1.ResourceRequirements{})
	for name, own := range r.Containers {
		own.PodLevel = cmp.Or(own.PodLevel, before)
		own.Doubtful = true
		r.Containers[name] = own
	}
	r.AppliedPodLevel = cmp.Or(r.AppliedPodLevel, before)
	r.PodLevel = allocated
}

func (r record) clone() record {
	r.Containers = maps.Clone(r.Containers)
	return r
}

// holdsFor reports whether a saved record is still the best account of the pod. It is
// not if a kubelet may have resized the pod since.
func (r record) holdsFor(pod *v1.Pod) bool {
	for c := range resizable(pod) {
		if _, ok := r.Containers[c.Name]; !ok {
			return false
		}
	}
	return r.Generation >= pod.Status.ObservedGeneration
}

// resizable yields the containers that can have resources.
func resizable(pod *v1.Pod) iter.Seq[podspec.Container] {
	return func(yield func(podspec.Container) bool) {
		for c := range podspec.All(pod) {
			if c.Kind == podspec.Ephemeral || !yield(c) {
				return
			}
		}
	}
}

func recordOfSpec(pod *v1.Pod) record {
	r := record{Containers: map[string]containerRecord{}, PodLevel: pod.Spec.Resources}
	for c := range resizable(pod) {
		r.Containers[c.Name] = containerRecord{Allocated: c.Resources, Applied: c.Resources}
	}
	return r
}

// resizeSettled reports whether the pod's status vouches that its spec is in force.
func resizeSettled(pod *v1.Pod) bool {
	if pod.Generation <= 1 {
		return true
	}
	if pod.Status.ObservedGeneration != pod.Generation {
		return false
	}
	return podstatus.Condition(&pod.Status, v1.PodResizePending) == nil && podstatus.Condition(&pod.Status, v1.PodResizeInProgress) == nil
}

// recordOfStatus rebuilds a record from what the last agent published.
func recordOfStatus(pod *v1.Pod) record {
	r := recordOfSpec(pod)
	interrupted := podstatus.Condition(&pod.Status, v1.PodResizeInProgress) != nil
	statuses := slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses)
	if len(statuses) == 0 { // It may have started containers from an earlier spec.
		for name, c := range r.Containers {
			c.Doubtful = true
			r.Containers[name] = c
		}
	}
	for _, s := range statuses {
		c, ok := r.Containers[s.Name]
		if !ok || s.Resources == nil {
			continue
		}
		limits := withoutClaims(pod, &v1.Container{Name: s.Name, Resources: c.Applied}, s.Resources.Limits)
		c.Applied.Requests, c.Applied.Limits = shown(c.Applied.Requests, s.Resources.Requests), shown(c.Applied.Limits, limits)
		c.Allocated.Requests, c.Allocated.Limits = shown(c.Allocated.Requests, s.AllocatedResources), c.Applied.Limits
		if c.Doubtful = interrupted; !interrupted {
			// The status has the runtime's figure, which rounding or a plugin may have changed.
			c.Applied.Requests = c.Allocated.Requests
		}
		r.Containers[s.Name] = c
	}
	r.Unfinished = interrupted
	if wanted, applied := pod.Spec.Resources, pod.Status.Resources; wanted != nil && applied != nil {
		// What was granted beyond this is asked for again.
		r.PodLevel = &v1.ResourceRequirements{Requests: shown(wanted.Requests, applied.Requests), Limits: shown(wanted.Limits, applied.Limits)}
	}
	return r
}

// withoutClaims undoes [podspec.Limits] for the limits in a container's status.
// Otherwise its claims would be added to them a second time.
func withoutClaims(pod *v1.Pod, c *v1.Container, inForce v1.ResourceList) v1.ResourceList {
	own, wanted := inForce.DeepCopy(), podspec.Limits(pod, c)
	for name, claimed := range podspec.Claimed(pod, c.Name) {
		limit, isLimited := own[name]
		switch {
		case !isLimited:
		case limit.Equal(wanted[name]): // A pod-level limit may have cut the sum short.
			own[name] = c.Resources.Limits[name]
		case limit.Cmp(claimed) > 0:
			limit.Sub(claimed)
			own[name] = limit
		}
	}
	return own
}

// shown gives the spec's amounts their values in the status. What only the status
// has, such as a limit that the pod lends its container, is not the container's own.
func shown(spec, status v1.ResourceList) v1.ResourceList {
	list := maps.Clone(spec)
	for _, name := range resizableResources {
		if _, wanted := spec[name]; !wanted {
			continue
		}
		if amount, ok := status[name]; ok {
			list[name] = amount
		} else {
			delete(list, name)
		}
	}
	return list
}

// resizableResources are in the order in which they are applied.
var resizableResources = []v1.ResourceName{v1.ResourceMemory, v1.ResourceCPU}

func differ(a, b v1.ResourceRequirements, name v1.ResourceName) bool {
	return !a.Requests[name].Equal(b.Requests[name]) || !a.Limits[name].Equal(b.Limits[name])
}

func differAtAll(a, b v1.ResourceRequirements) bool {
	return differ(a, b, v1.ResourceMemory) || differ(a, b, v1.ResourceCPU)
}

// covers reports whether the pod desires just what the record allocates.
func (r record) covers(pod *v1.Pod) bool {
	for c := range resizable(pod) {
		if own, ok := r.Containers[c.Name]; ok && differAtAll(own.Allocated, c.Resources) {
			return false
		}
	}
	return r.coversPodLevel(pod)
}

func (r record) coversPodLevel(pod *v1.Pod) bool {
	return r.PodLevel == pod.Spec.Resources || equality.Semantic.DeepEqual(r.PodLevel, pod.Spec.Resources)
}

// laidOver returns the pod with the record's resources in place of its own.
func (r record) laidOver(desired *v1.Pod) *v1.Pod {
	if r.covers(desired) {
		return desired
	}
	pod := *desired
	pod.Spec.InitContainers, pod.Spec.Containers = slices.Clone(pod.Spec.InitContainers), slices.Clone(pod.Spec.Containers)
	for c := range resizable(&pod) {
		if own, ok := r.Containers[c.Name]; ok {
			c.Resources = own.Allocated
		}
	}
	pod.Spec.Resources = r.PodLevel
	return &pod
}

// entry is an admitted pod.
type entry struct {
	record
	// desired is the newest spec, and allocated that spec with the record's resources.
	desired, allocated *v1.Pod
	// requests are allocated's, summed as the scheduler does.
	requests v1.ResourceList
	// started is the instance of each container that this agent last started.
	started map[string]nodekit.ContainerID

	// pending and inProgress are the resize conditions, or nil.
	pending, inProgress *v1.PodCondition
	// grants counts the resizes that were allocated.
	grants int
	// frozen pods are granted nothing. retryDue ones have a wake-up ahead.
	frozen, retryDue bool
	// keepsRoom is set for a preemptor from this hook's admission until the pod is
	// known to have passed the other hooks too.
	keepsRoom bool
}

func newEntry(pod *v1.Pod, r record) *entry {
	e := &entry{desired: pod, started: map[string]nodekit.ContainerID{}}
	e.setRecord(r)
	return e
}

// waits reports whether the pod desires resources that it has not been granted, and may be.
func (e *entry) waits() bool { return e.allocated != e.desired && !e.frozen }

func (e *entry) setRecord(r record) {
	e.record, e.allocated = r, r.laidOver(e.desired)
	e.requests = requestsOf(e.allocated)
}
