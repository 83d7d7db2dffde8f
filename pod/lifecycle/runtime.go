package lifecycle

import (
	"context"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

// Runtime runs sandboxes and containers. It is the record of what exists, also
// across a restart of the manager.
//
// Methods are called concurrently, even for one pod, but never two at once on
// one container or sandbox, ObservePod and Exec apart. The effect of a call that
// has returned must show in the next ObservePod. Stopping or removing something
// that is already stopped or gone succeeds.
//
// A runtime that is also a [nodekit.Execer] can run exec handlers. With any other,
// they fail.
type Runtime interface {
	// Watch calls report until ctx ends, one call at a time; report does not block.
	// The first report must list the pods found, if any: nothing runs before it.
	// Later ones must name each pod that changed other than by a call to the
	// runtime, as when a container exits. Reports are hints, so too many do no harm.
	//
	// It returns nil when ctx ends. An error stops the manager, so Watch should
	// itself retry what may heal.
	Watch(ctx context.Context, report func(Report)) error

	// ObservePod returns the pod's present state, which is empty if nothing of it
	// exists. The caller keeps the result, so the runtime must not change it later.
	ObservePod(ctx context.Context, uid types.UID) (*nodekit.PodState, error)

	// RunSandbox makes a ready sandbox. Unless the pod is on the host's network,
	// the sandbox must have an IP, or it is replaced. A runtime that has no such
	// thing as a sandbox just keeps a record of each.
	RunSandbox(ctx context.Context, spec SandboxSpec) error
	// StopSandbox kills what still runs in the sandbox and frees its network. The
	// sandbox stays, no longer ready, until it is removed.
	StopSandbox(ctx context.Context, id nodekit.SandboxID) error

	// CreateContainer makes an instance that does not run yet. An error may be a
	// [*nodekit.WaitError], to choose the container's waiting reason.
	CreateContainer(ctx context.Context, spec ContainerSpec) (nodekit.ContainerID, error)
	// StartContainer starts a created instance. If the program can't be run, the
	// instance should show as exited with a non-zero code, so that the restart
	// policy applies. One that stays created is removed and made again, except
	// under the policy Never: it may have run, so there it counts as failed.
	StartContainer(ctx context.Context, id nodekit.ContainerID) error
	// StopContainer signals the instance, kills it after grace, and returns once it
	// has exited. When a grace period shrinks, the call is cancelled and made again.
	StopContainer(ctx context.Context, id nodekit.ContainerID, grace time.Duration) error

	// RemoveGarbage deletes what has stopped, logs included.
	RemoveGarbage(ctx context.Context, garbage Garbage) error
}

// Report says what a runtime has, or what has changed in it.
type Report struct {
	// Changed are the pods that need to be observed again.
	Changed []types.UID
	// Found are pods that the runtime has. Those that no source wants are removed.
	Found []FoundPod
	// Partial means that the runtime could not look at all that it has. Every pod
	// is then observed again, and none of Found is removed.
	Partial bool
}

// FoundPod identifies a pod that a runtime has.
type FoundPod struct {
	UID             types.UID
	Namespace, Name string
	// Source is the [nodekit.SourceAnnotation] that the pod was started with. If it
	// is empty, the pod is left alone until every source has synced.
	Source nodekit.PodSource
}

// SandboxSpec describes a sandbox.
type SandboxSpec struct {
	Pod     *v1.Pod
	Attempt uint32
	Options *nodekit.SandboxOptions
}

// ContainerSpec describes an instance of a container.
type ContainerSpec struct {
	// SandboxID and Sandbox say where it runs. Sandbox.Pod is its pod.
	SandboxID nodekit.SandboxID
	Sandbox   SandboxSpec
	Container *v1.Container
	// RestartCount is what the instance must report. Where it is 0, a runtime that
	// knows of earlier instances may report more.
	RestartCount int32
	// Target is the instance whose processes an ephemeral container sees, if any.
	Target  nodekit.ContainerID
	Options *nodekit.ContainerOptions
}

// Garbage is what a pod no longer needs. None of it runs.
type Garbage struct {
	UID        types.UID
	Containers []nodekit.ContainerID
	Sandboxes  []nodekit.SandboxID
	// Final means that the pod's life is over: all else that is kept for it goes too.
	Final bool
}
