package status

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/internal/podstate"
)

// Input is all that a pod's status follows from. Only Pod and Now are required.
type Input struct {
	// Pod is the spec being synced. Its Status field is the API server's view,
	// from which others' conditions and fields are carried over.
	Pod *v1.Pod
	// Previous is the status last computed or, after a restart, last published.
	// It supplies what a runtime forgets. If nil, Pod.Status stands in.
	Previous *v1.PodStatus
	// State is what the runtime observes. It need not have any sandboxes, and its
	// lists may be in any order.
	State *nodekit.PodState
	// Verdicts are what the probes of the running containers found.
	Verdicts nodekit.Verdicts
	// Waiting says, by container name, why the next instance doesn't run yet:
	// CrashLoopBackOff, ErrImagePull and so on. A reason stays in the status
	// until another is given or that instance exists. An entry, even an empty one,
	// also says that there will be a next instance, whatever the restart policy.
	Waiting map[string]v1.ContainerStateWaiting
	// HostIPs are the node's addresses, the primary one first.
	HostIPs []netip.Addr

	// RestartingAll says that the containers are being stopped for the action RestartAllContainers.
	RestartingAll bool
	// Ending says that the pod is being torn down, so that nothing starts again.
	// A deletion timestamp, a Failure or a terminal phase implies it.
	Ending bool
	// Failure makes the pod end as Failed, however its containers exit.
	Failure *Failure
	// Held keeps back a terminal phase, as a running container does. The
	// scheduler counts a terminal pod's resources as free: set Held until they are.
	Held bool

	// Now is the time of any transition that this status is the first to show.
	Now time.Time
}

// Failure is why the node ends a pod: a refusal, a deadline or an eviction.
//
// A pod that fails before it has any container status counts as refused. It
// gets none, so that kubectl shows the Reason.
type Failure struct {
	Reason, Message string
	// Disruption adds the DisruptionTarget condition, by which a Job tells that
	// the pod was not at fault.
	Disruption bool
}

// Compute returns the status that the kubelet would report. It is pure. Inputs
// that differ only in Now give equal statuses, once the result is Previous.
//
// The status and its slices are new. Maps and pointers within them may be shared
// with the input: replace those, don't change them.
func Compute(in Input) *v1.PodStatus {
	p := newPodView(in)
	status := &v1.PodStatus{
		ObservedGeneration: p.generation(),
		StartTime:          cmp.Or(p.Previous.StartTime, p.Pod.Status.StartTime, new(seconds(p.Now))),
		QOSClass:           nodekit.QOSClass(p.Pod),

		NominatedNodeName:                    p.Pod.Status.NominatedNodeName,
		ResourceClaimStatuses:                slices.Clone(p.Pod.Status.ResourceClaimStatuses),
		ExtendedResourceClaimStatus:          p.Pod.Status.ExtendedResourceClaimStatus,
		NodeAllocatableResourceClaimStatuses: slices.Clone(p.Pod.Status.NodeAllocatableResourceClaimStatuses),
	}
	end := p.outcome()
	if end.phase != "" && !p.Ending {
		in.Ending = true // Not even a sidecar restarts now.
		p = newPodView(in)
	}
	p.setPhase(status, end)
	p.setAddresses(status)
	if !p.refused() {
		p.setContainerStatuses(status)
	}
	p.setConditions(status, end)
	return status
}

// podView is an Input with its gaps filled, and each container judged.
type podView struct {
	Input
	// initialized is true if the init containers are known to have finished in
	// the newest sandbox.
	initialized bool
	// initsPassed counts the init containers that have had their turn there.
	initsPassed int
	containers  []containerView
}

func newPodView(in Input) *podView {
	p := &podView{Input: in}
	p.Previous = cmp.Or(in.Previous, &in.Pod.Status)
	p.State = podstate.Complete(in.Pod, podstate.NewestFirst(in.State), p.Previous, in.HostIPs)
	p.Ending = in.Ending || in.Failure != nil || in.Pod.DeletionTimestamp != nil || p.finalStatus() != nil
	p.initialized = podstate.Initialized(p.Pod, p.State)

	spec := &in.Pod.Spec
	for i := range spec.InitContainers {
		if instance := p.State.Newest(spec.InitContainers[i].Name); instance != nil && podstate.InNewestSandbox(p.State, instance) {
			p.initsPassed = i
		}
	}
	p.containers = make([]containerView, 0, len(spec.InitContainers)+len(spec.Containers)+len(spec.EphemeralContainers))
	for c := range podspec.All(p.Pod) {
		p.containers = append(p.containers, p.judge(c))
	}
	return p
}

// generation is 0 for a static pod, whose mirror counts generations of its own.
func (p *podView) generation() int64 {
	if nodekit.IsMirrored(p.Pod) {
		return 0
	}
	return p.Pod.Generation
}

func (p *podView) refused() bool {
	failed := p.Failure != nil || p.Previous.Phase == v1.PodFailed
	return failed && len(p.State.Containers) == 0 && len(p.Previous.ContainerStatuses) == 0
}

// setAddresses keeps the previous addresses while there are no new ones: a
// stopped sandbox has none to report.
func (p *podView) setAddresses(status *v1.PodStatus) {
	for _, ip := range p.HostIPs {
		status.HostIPs = append(status.HostIPs, v1.HostIP{IP: ip.String()})
	}
	if len(status.HostIPs) > 0 {
		status.HostIP = status.HostIPs[0].IP
	} else {
		status.HostIP, status.HostIPs = p.Previous.HostIP, slices.Clone(p.Previous.HostIPs)
	}

	for _, ip := range p.State.IPs {
		status.PodIPs = append(status.PodIPs, v1.PodIP{IP: ip.String()})
	}
	if len(status.PodIPs) > 0 {
		status.PodIP = status.PodIPs[0].IP
	} else {
		status.PodIP, status.PodIPs = p.Previous.PodIP, slices.Clone(p.Previous.PodIPs)
	}
}

// seconds drops what the API server would, so that its copy compares equal.
func seconds(t time.Time) metav1.Time {
	return metav1.NewTime(t.Truncate(time.Second))
}
