package status

import (
	"cmp"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/internal/podstate"
)

// messageBudget is the room for termination messages, which a pod's containers
// share evenly.
const messageBudget = 12 << 10

const neverRanMessage = "The container could not be located when the pod was terminated"

func (p *podView) setContainerStatuses(status *v1.PodStatus) {
	// In a pod that has ended, nothing waits but what initialization never reached.
	ended := isTerminal(status.Phase)
	reachedApps := len(p.awaitedInitContainers()) == 0
	for i := range p.containers {
		c := &p.containers[i]
		s := p.containerStatus(c)
		if ended {
			s.Ready = s.Ready && c.Kind == podspec.Init
			if s.State.Waiting != nil && (reachedApps || i == 0 || c.newest != nil) {
				s.State = v1.ContainerState{Terminated: c.unseenExit(podstate.LostExitCode, podstate.LostReason, neverRanMessage)}
			}
		}
		list := statusList(status, c.Kind)
		*list = append(*list, s)
	}
	byName := func(a, b v1.ContainerStatus) int { return cmp.Compare(a.Name, b.Name) }
	slices.SortFunc(status.ContainerStatuses, byName)
	slices.SortFunc(status.EphemeralContainerStatuses, byName)
}

func (p *podView) containerStatus(c *containerView) v1.ContainerStatus {
	s := v1.ContainerStatus{Name: c.Name, Image: c.Image, Ready: c.ready, VolumeMounts: p.volumeMounts(c)}
	if c.Kind != podspec.Ephemeral {
		s.Started = new(c.started)
	}
	if instance := c.newest; instance != nil {
		s.ContainerID, s.RestartCount = instance.ID.String(), instance.RestartCount
		s.Image, s.ImageID, s.User = cmp.Or(instance.Image, c.Image), instance.ImageRef, instance.User
		s.StopSignal = instance.StopSignal
		s.Resources, s.AllocatedResources = c.resourcesInForce(p.Pod), c.Resources.Requests
	}
	s.State, s.LastTerminationState = p.states(c)

	// The API server refuses a whole status in which a container has left a final
	// exit, as an init container does in a new sandbox. Show it at its next exit.
	if end := c.previous.State.Terminated; end != nil && s.State.Terminated == nil && p.isFinalExit(c, end.ExitCode) {
		return *c.previous.DeepCopy()
	}
	return s
}

// states returns a container's state and last state.
func (p *podView) states(c *containerView) (current, last v1.ContainerState) {
	last.Terminated = p.earlierExit(c)
	exited := c.newest != nil && c.newest.Phase == nodekit.ContainerExited
	waiting, explained := p.waitingReason(c)
	switch {
	case c.progress == running:
		current.Running = &v1.ContainerStateRunning{StartedAt: seconds(c.newest.StartedAt)}
	case c.progress == succeeded && (!exited || c.newest.Failed()):
		// An init container whose success the runtime has forgotten.
		current.Terminated = c.unseenExit(0, "Completed", "")
	case !exited:
		current.Waiting = waiting
	case c.progress == succeeded, c.progress == failed:
		current.Terminated = p.exit(c.newest)
	case explained, c.progress == restarting && p.isFinalExit(c, c.newest.ExitCode):
		current.Waiting, last.Terminated = waiting, p.exit(c.newest)
	default:
		current.Terminated = p.exit(c.newest)
	}
	return current, last
}

// waitingReason says why c's next instance doesn't run, and whether that
// should displace the newest one's exit.
func (p *podView) waitingReason(c *containerView) (waiting *v1.ContainerStateWaiting, explained bool) {
	if given := p.Waiting[c.Name]; given.Reason != "" {
		return &given, true
	}
	if before := c.previous.State.Waiting; before != nil && before.Reason != "" && c.previous.ContainerID == c.newestID() {
		// If the newest instance's exit has not been shown yet, the reason was about that instance.
		last := c.previous.LastTerminationState.Terminated
		return before, last != nil && last.ContainerID == c.newestID()
	}
	if len(p.Pod.Spec.InitContainers) > 0 {
		return &v1.ContainerStateWaiting{Reason: "PodInitializing"}, false
	}
	return &v1.ContainerStateWaiting{Reason: "ContainerCreating"}, false
}

// earlierExit is the exit of the instance before the newest, which the previous
// status may know after the runtime has removed it.
func (p *podView) earlierExit(c *containerView) *v1.ContainerStateTerminated {
	if c.older != nil && c.older.Phase == nodekit.ContainerExited {
		return p.exit(c.older)
	}
	for _, end := range []*v1.ContainerStateTerminated{c.previous.State.Terminated, c.previous.LastTerminationState.Terminated} {
		if end != nil && end.ContainerID != "" && end.ContainerID != c.newestID() {
			return end
		}
	}
	return nil
}

func (p *podView) exit(instance *nodekit.ContainerState) *v1.ContainerStateTerminated {
	message := strings.ToValidUTF8(instance.Message, "\uFFFD")
	if limit := messageBudget / len(p.containers); len(message) > limit {
		message = strings.ToValidUTF8(message[:limit], "")
	}
	reason := "Completed"
	if instance.Failed() {
		reason = "Error"
	}
	return &v1.ContainerStateTerminated{
		ContainerID: instance.ID.String(),
		ExitCode:    instance.ExitCode, Reason: cmp.Or(instance.Reason, reason), Message: message,
		StartedAt: seconds(instance.StartedAt), FinishedAt: seconds(instance.FinishedAt),
	}
}

// unseenExit is an end that the runtime did not report.
func (c *containerView) unseenExit(exitCode int32, reason, message string) *v1.ContainerStateTerminated {
	end := &v1.ContainerStateTerminated{ContainerID: c.newestID(), ExitCode: exitCode, Reason: reason, Message: message}
	if c.newest != nil {
		end.StartedAt = seconds(c.newest.StartedAt)
	}
	return end
}

// isFinalExit reports whether the API server, which knows only the restart
// policy and the exit code, expects c never to run again.
func (p *podView) isFinalExit(c *containerView, exitCode int32) bool {
	if c.Kind != podspec.Ephemeral && podspec.MayRestartAll(p.Pod) {
		return false
	}
	byPolicy := c.Container
	if byPolicy.Kind == podspec.Init {
		byPolicy.Kind = podspec.App
	}
	return !byPolicy.Restarts(p.Pod, &nodekit.ContainerState{Phase: nodekit.ContainerExited, ExitCode: exitCode})
}

func (c *containerView) newestID() string {
	if c.newest == nil {
		return ""
	}
	return c.newest.ID.String()
}

func statusList(status *v1.PodStatus, kind podspec.Kind) *[]v1.ContainerStatus {
	switch kind {
	case podspec.App:
		return &status.ContainerStatuses
	case podspec.Ephemeral:
		return &status.EphemeralContainerStatuses
	default:
		return &status.InitContainerStatuses
	}
}

// findContainer returns c's part of a status, or an empty one.
func findContainer(status *v1.PodStatus, c podspec.Container) *v1.ContainerStatus {
	list := *statusList(status, c.Kind)
	for i := range list {
		if list[i].Name == c.Name {
			return &list[i]
		}
	}
	return &v1.ContainerStatus{}
}
