// Package podstate completes what a runtime observes of a pod, so that the
// planner and the status always judge the same facts.
package podstate

import (
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/internal/podstatus"
)

// The end that is reported for a container that vanished while it ran.
const (
	LostExitCode = 137
	LostReason   = "ContainerStatusUnknown"
	lostMessage  = "The container could not be located when the pod was terminated"
)

// Complete returns the state with the pod's IPs as a status shows them, and with
// the instances that the previous status has and the runtime has forgotten. Both
// state and previous may be nil. Completing a state again changes nothing.
//
// A recalled instance has exited and has no Sandbox. Thanks to it, a finished
// container never runs again and a restart count never falls.
func Complete(pod *v1.Pod, state *nodekit.PodState, previous *v1.PodStatus, hostIPs []netip.Addr) *nodekit.PodState {
	var complete nodekit.PodState
	if state != nil {
		complete = *state
	}
	complete.IPs = podIPs(pod, complete.IPs, hostIPs)
	for status := range podstatus.Containers(previous) {
		lost, ok := lastInstance(status)
		if ok && Forgotten(&complete, &lost) {
			complete.Containers = append([]nodekit.ContainerState{lost}, complete.Containers...)
		}
		if ok && status.State.Terminated != nil {
			keepEnd(pod, &complete, &lost)
		}
	}
	return &complete
}

// keepEnd makes an instance agree with the end that has been shown for it.
func keepEnd(pod *v1.Pod, state *nodekit.PodState, shown *nodekit.ContainerState) {
	i := slices.IndexFunc(state.Containers, func(c nodekit.ContainerState) bool { return c.ID == shown.ID })
	if i < 0 {
		return
	}
	instance := state.Containers[i]
	// The message's file goes when the pod is cleaned up.
	if len(shown.Message) > len(instance.Message) {
		instance.Message = shown.Message
	}
	// A new image doesn't revive it: after a final exit, the API server accepts no other state.
	if c, ok := podspec.Find(pod, instance.Name); ok && c.Outdated(&instance) && !c.Restarts(pod, &instance) {
		instance.SpecHash = 0
	}
	if instance != state.Containers[i] {
		state.Containers = slices.Clone(state.Containers)
		state.Containers[i] = instance
	}
}

// Forgotten reports whether the state has neither the instance nor a successor to it.
func Forgotten(state *nodekit.PodState, instance *nodekit.ContainerState) bool {
	return !slices.ContainsFunc(state.Containers, func(c nodekit.ContainerState) bool {
		return c.Name == instance.Name && (c.ID == instance.ID || c.RestartCount >= instance.RestartCount)
	})
}

// lastInstance is the newest instance that a status shows to have run, as it
// would be reported had it vanished.
func lastInstance(status *v1.ContainerStatus) (nodekit.ContainerState, bool) {
	id, ok := nodekit.ParseContainerID(status.ContainerID)
	instance := nodekit.ContainerState{
		ID: id, Name: status.Name, Phase: nodekit.ContainerExited, RestartCount: status.RestartCount,
		Image: status.Image, ImageRef: status.ImageID, User: status.User,
	}
	if running := status.State.Running; running != nil {
		instance.StartedAt = running.StartedAt.Time
		instance.ExitCode, instance.Reason, instance.Message = LostExitCode, LostReason, lostMessage
		return instance, ok
	}
	end := status.State.Terminated
	if end == nil {
		end = status.LastTerminationState.Terminated
	}
	if end == nil {
		return instance, false
	}
	instance.StartedAt, instance.FinishedAt = end.StartedAt.Time, end.FinishedAt.Time
	instance.ExitCode, instance.Reason, instance.Message = end.ExitCode, end.Reason, end.Message
	return instance, ok
}

// podIPs keeps one address of each family, the node's primary family first.
func podIPs(pod *v1.Pod, observed, hostIPs []netip.Addr) []netip.Addr {
	if pod.Spec.HostNetwork && len(hostIPs) > 0 {
		return hostIPs
	}
	if len(observed) < 2 {
		return observed
	}
	primaryIs4 := len(hostIPs) == 0 || hostIPs[0].Is4()
	var ips []netip.Addr
	for _, want4 := range []bool{primaryIs4, !primaryIs4} {
		if i := slices.IndexFunc(observed, func(ip netip.Addr) bool { return ip.Is4() == want4 }); i >= 0 {
			ips = append(ips, observed[i])
		}
	}
	return ips
}

// Initialized reports whether an app container has been made in the newest
// sandbox, which proves that the init containers finished there, whatever has
// become of them. Where there are no sandboxes, any app container counts.
func Initialized(pod *v1.Pod, state *nodekit.PodState) bool {
	for c := range podspec.All(pod) {
		if instance := state.Newest(c.Name); c.Kind == podspec.App && instance != nil && InNewestSandbox(state, instance) {
			return true
		}
	}
	return false
}

// InNewestSandbox reports whether an instance belongs to the pod's newest
// sandbox. Where there are no sandboxes, all instances do. A superseded one never does.
func InNewestSandbox(state *nodekit.PodState, instance *nodekit.ContainerState) bool {
	if instance.Superseded {
		return false
	}
	return len(state.Sandboxes) == 0 || instance.Sandbox == state.Sandboxes[0].ID
}
