package nodekit

import (
	"net/netip"
	"time"

	v1 "k8s.io/api/core/v1"
)

// PodState is what a runtime observes of one pod. The zero value is a pod of
// which nothing exists.
type PodState struct {
	// Sandboxes are ordered newest first.
	Sandboxes []SandboxState
	// Containers has every instance of every container. Instances of one name
	// are ordered newest first.
	Containers []ContainerState
	// IPs are the addresses of the newest sandbox. A runtime may leave them out
	// for a pod on the host's network.
	IPs []netip.Addr
	// RecursiveReadOnly says that the pod's mounts can be made recursively read-only.
	// It decides what a status shows for those that ask for it IfPossible.
	RecursiveReadOnly bool
}

// SandboxState describes a sandbox: what a pod's containers share.
type SandboxState struct {
	ID SandboxID
	// Attempt counts the pod's sandboxes, from 0.
	Attempt uint32
	// Ready is true from the sandbox's start until it is stopped or dies.
	Ready       bool
	HostNetwork bool
}

// ContainerPhase is how far an instance of a container has come.
type ContainerPhase string

// The phases of a container instance.
const (
	ContainerCreated ContainerPhase = "Created" // exists, but was never started
	ContainerRunning ContainerPhase = "Running"
	ContainerExited  ContainerPhase = "Exited"
	ContainerUnknown ContainerPhase = "Unknown" // the runtime lost track; it may be running
)

// ContainerState describes one instance of a container. A runtime must fill
// in ID, Name, Phase and the times that have passed, and for pod/lifecycle also
// Sandbox and RestartCount.
type ContainerState struct {
	ID      ContainerID
	Name    string
	Sandbox SandboxID
	Phase   ContainerPhase
	// RestartCount is the number of earlier instances.
	RestartCount int32
	// SpecHash is the [ContainerHash] of the spec that the instance was made
	// from, or 0 if that is unknown.
	SpecHash uint32
	// Superseded means that the action RestartAllContainers has done away with the
	// instance, so its container runs again. It is the node's to set, not a runtime's.
	Superseded bool

	StartedAt  time.Time
	FinishedAt time.Time
	ExitCode   int32
	// Reason is a word for why it exited, such as OOMKilled. If it is empty, a
	// status shows Completed or Error, by the exit code.
	Reason string
	// Message is the termination message.
	Message string

	// Image is the runtime's name for the image, and ImageRef the digest
	// reference that a status shows as imageID.
	Image    string
	ImageRef string
	// User is the identity of the first process, if the runtime reports it.
	User *v1.ContainerUser
	// Resources are the requests and limits in force, if the runtime reports them.
	Resources *v1.ResourceRequirements
	// StopSignal is what asks the instance to stop, if the runtime reports it.
	StopSignal *v1.Signal
}

// Failed reports whether the instance exited unsuccessfully. One that was
// killed for memory has failed whatever its exit code.
func (c *ContainerState) Failed() bool {
	return c.Phase == ContainerExited && (c.ExitCode != 0 || c.Reason == "OOMKilled")
}

// Newest returns the newest instance of the named container, or nil.
func (s *PodState) Newest(name string) *ContainerState {
	for i := range s.Containers {
		if s.Containers[i].Name == name {
			return &s.Containers[i]
		}
	}
	return nil
}

// ReadySandbox returns the newest sandbox if it is ready, or else nil.
func (s *PodState) ReadySandbox() *SandboxState {
	if len(s.Sandboxes) == 0 || !s.Sandboxes[0].Ready {
		return nil
	}
	return &s.Sandboxes[0]
}

// StartedPod is what a runtime has kept of how a pod was started, perhaps by another
// agent. It tells a static pod whose manifest has changed since from one that may stay.
type StartedPod struct {
	// Ready is that of the newest sandbox. So are Labels and Annotations, which may have
	// more than the pod's own.
	Ready               bool
	Labels, Annotations map[string]string
	// Containers has the newest instance of each name. Those that the runtime no longer
	// has are missing.
	Containers map[string]StartedContainer
}

// StartedContainer is one container of a [StartedPod].
type StartedContainer struct {
	// SpecHash is its [ContainerHash], or 0 if that is unknown.
	SpecHash uint32
	// Process is nil if the runtime doesn't tell.
	Process *StartedProcess
}

// StartedProcess is what an agent asked a runtime to run: with references to variables
// expanded, and nothing of the image's.
type StartedProcess struct {
	Command, Args []string
	Env           map[string]string
}
