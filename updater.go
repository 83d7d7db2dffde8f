package nodekit

import (
	"context"

	"k8s.io/apimachinery/pkg/types"
)

// ContainerUpdater changes the resource controls of containers that exist. It is
// how a policy reaches containers other than the one being started.
type ContainerUpdater interface {
	// LiveContainers lists the instances that are created or running, of every
	// pod, whether or not its spec is known. An error means that some may be missing.
	LiveContainers(ctx context.Context) ([]LiveContainer, error)
	// UpdateContainer applies the fields of values that are not zero, and the keys
	// in Unified. All else stays as it is. It succeeds if the instance has exited
	// or is gone.
	UpdateContainer(ctx context.Context, id ContainerID, values CgroupValues) error
}

// SandboxUpdater tells a runtime that a pod was resized, for the sake of those that
// size a virtual machine, and of their plugins.
type SandboxUpdater interface {
	// UpdateSandbox passes on the Resources and Overhead of options. It succeeds if
	// the sandbox is gone, or the runtime has no use for them.
	UpdateSandbox(ctx context.Context, id SandboxID, options *SandboxOptions) error
}

// LiveContainer is an instance that is created or running.
type LiveContainer struct {
	PodUID types.UID
	Name   string
	ID     ContainerID
}
