package nodekit

import (
	"context"
	"net/netip"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Hook takes part in the life of every pod. Besides this interface, it
// implements one or more of the following, listed in the order of their calls:
//
//	[Proposer]                the pod is new: would it fit?
//	[NUMAHinter]              on which NUMA nodes could it have its resources?
//	[Admitter] or [Restorer]  the pod is new, or was already on the node
//	[Preemptor]               a critical pod lacks room, and nothing else
//	[Preparer]                before anything of the pod is started
//	[SandboxConfigurer]       before each sandbox
//	[ContainerConfigurer]     before each instance of a container is created
//	[CgroupConfigurer]        likewise
//	[BeforeStarter]           between its creation and its start
//	[PodUpdater]              the pod's spec, labels or annotations changed
//	[Resizer]                 its requests or limits changed
//	[StatusAmender]           before each status is published
//	[Releaser]                all has stopped; before the terminal status
//	[Cleaner]                 after the terminal status
//	[LeftoverLister]          once, to find what an earlier agent left behind
//
// Hooks are called in the order that they were given, and the first error ends
// the step; Releaser and Cleaner run in reverse order. A failed step is retried
// from its first hook, so every method must be safe to repeat. See [WaitError].
//
// Calls for different pods are concurrent, and so may be calls for different
// containers of a pod. Release and cleanup begin only when the pod's other
// calls have returned, StatusAmender's apart. A context lasts for one call. It
// is cancelled early when the step is no longer wanted or the agent stops.
type Hook interface {
	// HookName is a short name for logs.
	HookName() string
}

// Restorer learns of pods that were admitted before the agent started.
type Restorer interface {
	// RestorePod takes the place of AdmitPod, and is serialised with it. The pods
	// that a source already has running are restored before any of its new pods
	// is admitted. A hook can't refuse such a pod. The [Resizer] is called first.
	RestorePod(ctx context.Context, args RestoreArgs)
}

// RestoreArgs are the arguments of [Restorer].
type RestoreArgs struct {
	Pod *v1.Pod
}

// Preparer provides what a pod needs before it starts, such as its volumes.
type Preparer interface {
	// PreparePod may block. It is called again after an agent restart, beside the
	// running containers, and must then adopt what it finds without disturbing it.
	// Until it has succeeded, no container is started, or stopped to be restarted.
	PreparePod(ctx context.Context, args PodArgs) error
}

// PodUpdater learns of changes to a prepared pod.
type PodUpdater interface {
	// UpdatePod is given the newest pod; changes in between may be skipped.
	UpdatePod(ctx context.Context, args PodArgs) error
}

// PodArgs are the arguments of [Preparer] and [PodUpdater].
type PodArgs struct {
	Pod *v1.Pod
}

// SandboxConfigurer shapes a pod's sandbox.
type SandboxConfigurer interface {
	// ConfigureSandbox edits args.Options. After an agent restart or a resize it is
	// also called for a sandbox that exists, and only the resources should differ.
	// For a new one, its context lasts until the runtime has made it, or failed to.
	ConfigureSandbox(ctx context.Context, args SandboxArgs) error
}

// SandboxArgs are the arguments of [SandboxConfigurer].
type SandboxArgs struct {
	Pod     *v1.Pod
	Options *SandboxOptions
}

// ContainerConfigurer shapes a container.
type ContainerConfigurer interface {
	// ConfigureContainer edits args.Options, which hold the work of the hooks
	// before it. It may block, as an image pull does.
	ConfigureContainer(ctx context.Context, args ContainerArgs) error
}

// ContainerArgs are the arguments of [ContainerConfigurer].
type ContainerArgs struct {
	Pod *v1.Pod
	// Container is an init, app or ephemeral container of Pod.
	Container *v1.Container
	// PodIPs has at most one address of each family, the node's primary family
	// first. A pod on the host's network has the HostIPs.
	PodIPs  []netip.Addr
	HostIPs []netip.Addr
	// Sandbox is how the pod's sandbox was configured. It is read-only.
	Sandbox *SandboxOptions
	Options *ContainerOptions
}

// CgroupConfigurer sets a container's resource controls.
type CgroupConfigurer interface {
	// ConfigureCgroup edits args.Values and must have no other effect. It is also
	// called for a running container that is resized.
	ConfigureCgroup(ctx context.Context, args CgroupArgs) error
}

// CgroupArgs are the arguments of [CgroupConfigurer].
type CgroupArgs struct {
	Pod       *v1.Pod
	Container *v1.Container
	Values    *CgroupValues
}

// BeforeStarter acts when a container has an ID but does not yet run.
type BeforeStarter interface {
	// BeforeContainerStart keeps the container from starting if it fails.
	BeforeContainerStart(ctx context.Context, args StartArgs) error
}

// StartArgs are the arguments of [BeforeStarter].
type StartArgs struct {
	Pod       *v1.Pod
	Container *v1.Container
	ID        ContainerID
}

// StatusAmender adds to a pod's status.
type StatusAmender interface {
	// AmendStatus edits args.Status. It must not block. To set a condition, append it:
	// the last of each type counts, its times are filled in, and the node writes it.
	AmendStatus(args StatusArgs)
}

// StatusArgs are the arguments of [StatusAmender].
type StatusArgs struct {
	Pod   *v1.Pod
	State *PodState
	// Status and its slices are new, but the maps and pointers within them may be
	// shared: replace those, don't change them.
	Status *v1.PodStatus
}

// Releaser gives back what the scheduler counts as free once a pod has ended,
// such as CPUs and devices.
type Releaser interface {
	// ReleasePod holds up the pod's terminal status until it succeeds. It may be
	// called for a pod that the hook has never seen.
	ReleasePod(ctx context.Context, args EndArgs) error
}

// Cleaner removes the rest of an ended pod, such as volumes and cgroups.
type Cleaner interface {
	// CleanUpPod holds up the pod's deletion until it succeeds. It may be called
	// for a pod that the hook has never seen.
	CleanUpPod(ctx context.Context, args EndArgs) error
}

// EndArgs are the arguments of [Releaser] and [Cleaner]. They have no spec,
// because a pod that was deleted while the agent was down has none.
type EndArgs struct {
	UID types.UID
}

// LeftoverLister names the pods for which a hook holds state that outlives the
// agent, such as directories. Those that no source wants are released and
// cleaned up, even if the runtime has forgotten them.
type LeftoverLister interface {
	// ListLeftovers is called once every source has synced. It may also name pods
	// that are alive.
	ListLeftovers(ctx context.Context) ([]types.UID, error)
}
