package nodekit

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// Observer sees every step in a pod's life, every call of a hook, and every call to
// a CRI runtime. Metrics and traces are built on it.
//
// Its methods are called concurrently, on the goroutine that does the work, so they
// must not block.
type Observer interface {
	// Begin is called before an operation, and returns the context for it. The
	// operations that are part of this one begin with that context.
	Begin(ctx context.Context, op Operation) context.Context
	// End is called after the operation, with the context that Begin returned.
	End(ctx context.Context, op Operation, result OperationResult)
}

// Operation is a piece of work that an [Observer] sees.
type Operation struct {
	Kind OperationKind
	// Name is the step's name, such as "StartContainer", or else the method's.
	Name string
	// Hook is the [Hook.HookName] of the hook that is called, or that makes the call.
	Hook string
	// Pod is zero if the work is not for one pod, as when all containers are listed.
	Pod PodRef
	// Container is the container's name, if the work is for one container.
	Container string
	// Subject is what else the work is on, such as a volume or an image, by its name in the pod.
	Subject string
	// Provider is who does the work: a volume plugin such as "kubernetes.io/secret", a
	// driver, a device plugin's resource, a credential provider or a runtime handler.
	Provider string
	// Migrated means that the work is on an in-tree volume which a CSI driver provides.
	Migrated bool
}

// OperationKind tells the levels of work apart.
type OperationKind string

// The kinds of operation. A step calls hooks and the runtime, and so may a hook.
const (
	OperationStep OperationKind = "Step"
	OperationHook OperationKind = "Hook"
	OperationCRI  OperationKind = "CRI"
	// OperationHandler is the postStart handler with which a container's start ends.
	OperationHandler OperationKind = "Handler"
)

// The kinds of the parts' own work. Most of it is nested in a call of their hooks.
const (
	// OperationRelist lists all of a runtime's pods. Its name is "Verify" if the runtime's
	// events have told of changes since the last one, and else "Poll".
	OperationRelist OperationKind = "Relist"
	// OperationVolume is "SetUp" or "TearDown" of a volume, or a stage on the way.
	OperationVolume OperationKind = "Volume"
	// OperationImage is a pod's "Pull", or its parts "GetCredentials" and "AwaitTurn".
	OperationImage OperationKind = "Image"
	// OperationCgroup is "Create", "Update" or "Destroy" of a pod's cgroup.
	OperationCgroup OperationKind = "Cgroup"

	// These are calls to a driver or plugin, by the gRPC method's name.
	OperationCSI          OperationKind = "CSI"
	OperationDRA          OperationKind = "DRA"
	OperationDevicePlugin OperationKind = "DevicePlugin"
	// OperationPodResources is a call that the pod resources API serves.
	OperationPodResources OperationKind = "PodResources"
)

// OperationResult is how an operation ended.
type OperationResult struct {
	Duration time.Duration
	// Err is, for a step, a [*WaitError] with the reason that users see.
	Err error
}

// PodRef names a pod. An orphan may be known by its UID alone.
type PodRef struct {
	UID             types.UID
	Namespace, Name string
}
