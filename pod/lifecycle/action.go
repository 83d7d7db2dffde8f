package lifecycle

import (
	"time"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// verb is a kind of action.
type verb string

// The verbs, in the order of a pod's life.
const (
	admit          verb = "admit"
	prepare        verb = "prepare"
	update         verb = "update"
	resize         verb = "resize"
	runSandbox     verb = "run sandbox"
	startContainer verb = "start container" // configure, create, start, postStart
	preStop        verb = "run preStop handler"
	stopContainer  verb = "stop container"
	stopSandbox    verb = "stop sandbox"
	removeGarbage  verb = "remove garbage"
	release        verb = "release"
	cleanUp        verb = "clean up"
	purge          verb = "purge"

	saveCheckpoint verb = "save checkpoint"
)

// changesState reports whether the pod must be observed after such an action.
func (v verb) changesState() bool {
	switch v {
	case resize, runSandbox, startContainer, stopContainer, stopSandbox, removeGarbage:
		return true
	default:
		return false
	}
}

// task identifies an action. A pod never has two of one task under way.
type task struct {
	verb verb
	// target is the container's name for startContainer, and the ID of what is
	// stopped for preStop, stopContainer and stopSandbox.
	target string
}

func starting(name string) task { return task{startContainer, name} }

// action is a task and its arguments.
type action struct {
	task
	// container is the spec to start or stop. An instance that is stopped because
	// no spec describes it gets one with only a name.
	container podspec.Container
	// sandbox is the one to run, stop, or start a container in.
	sandbox nodekit.SandboxState

	// For startContainer:
	restartCount int32
	crashDelay   time.Duration // that follows the new instance's exit

	// instance is the one to stop. For startContainer it is usually zero. If it is
	// not, the instance runs already and lacks only its postStart handler.
	instance nodekit.ContainerID

	// For preStop and stopContainer:
	cause    stopCause
	deadline time.Time
	announce bool // this is the first step of the stop

	// For removeGarbage and purge:
	garbage Garbage
	// reclamation takes the place of garbage if the removal was asked for through [Control].
	reclamation *reclamation
}

// stopCause is why an instance is stopped. Checkpoints hold these values.
type stopCause string

const (
	podEnding       stopCause = "PodEnding"
	sandboxLost     stopCause = "SandboxLost"
	stray           stopCause = "Stray" // not in the spec, or not the newest of its name
	unknownState    stopCause = "UnknownState"
	specChanged     stopCause = "SpecChanged"
	resized         stopCause = "Resized"
	livenessFailed  stopCause = "LivenessFailed"
	startupFailed   stopCause = "StartupFailed"
	postStartFailed stopCause = "PostStartFailed"
)
