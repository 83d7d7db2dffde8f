package nodekit

import (
	"context"

	v1 "k8s.io/api/core/v1"
)

// Resizer is a hook that decides which requests and limits a pod runs with when
// its spec changes them, and applies them in place. At most one hook may be one.
// Without it, a change reaches only containers that start later.
type Resizer interface {
	// AllocatePod is called for an admitted pod whenever anything about it may have
	// changed, so in the usual case it must be quick. From then on, the other hooks
	// and the status get the result's pod.
	AllocatePod(ctx context.Context, args AllocateArgs) Allocation
	// ResizePod is called for a prepared pod while its [Allocation] is Pending.
	ResizePod(ctx context.Context, args ResizeArgs) error
}

// AllocateArgs are the arguments of [Resizer.AllocatePod].
type AllocateArgs struct {
	// Pod has the resources that its source desires.
	Pod *v1.Pod
	// State is nil while the pod is being restored or is ending. Nothing new may
	// be granted then.
	State *PodState
}

// Allocation is how a pod should run.
type Allocation struct {
	// Pod is the desired pod, or a copy with the resources that it has been granted.
	Pod *v1.Pod
	// Restart are the instances that can take those only by being replaced.
	Restart []ContainerID
	// Pending asks for a call of [Resizer.ResizePod].
	Pending bool
}

// ResizeArgs are the arguments of [Resizer.ResizePod].
type ResizeArgs struct {
	// Pod is that of the last [Allocation].
	Pod   *v1.Pod
	State *PodState
	// Values returns what the [CgroupConfigurer] hooks make of a container of Pod.
	Values func(ctx context.Context, container *v1.Container) (CgroupValues, error)
	// SandboxOptions returns what the [SandboxConfigurer] hooks make of Pod.
	SandboxOptions func(ctx context.Context) (*SandboxOptions, error)
}
