package lifecycle

import (
	"errors"
	"time"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// step is a kind of action. A [nodekit.Observer] sees these names.
type step string

// The steps, in the order of a pod's life.
const (
	admit          step = "Admit"
	prepare        step = "Prepare"
	update         step = "Update"
	resize         step = "Resize"
	runSandbox     step = "RunSandbox"
	startContainer step = "StartContainer" // configure, create, start, postStart
	preStop        step = "PreStop"
	stopContainer  step = "StopContainer"
	stopSandbox    step = "StopSandbox"
	removeGarbage  step = "RemoveGarbage"
	release        step = "Release"
	cleanUp        step = "CleanUp"
	purge          step = "Purge"

	saveCheckpoint step = "SaveCheckpoint"
)

// changesState reports whether the pod must be observed after such an action.
func (s step) changesState() bool {
	switch s {
	case resize, runSandbox, startContainer, stopContainer, stopSandbox, removeGarbage:
		return true
	default:
		return false
	}
}

// targetsID reports whether such an action's target is the ID of an instance or sandbox.
func (s step) targetsID() bool {
	return s == preStop || s == stopContainer || s == stopSandbox
}

// task identifies an action. A pod never has two actions of one task under way.
type task struct {
	step step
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
	crashDelay   time.Duration // the back-off that will follow the new instance's exit

	// instance is the one to stop. For startContainer it is usually zero. If it is
	// not, the instance runs already and lacks only its postStart handler.
	instance nodekit.ContainerID

	// For preStop and stopContainer:
	cause    stopCause
	deadline time.Time
	announce bool // this action begins the stop, and so records the Killing event

	// For removeGarbage and purge:
	garbage Garbage
	// reclamation takes the place of garbage if the removal was asked for through [Control].
	reclamation *reclamation
}

// podAction returns the action for a step that needs no arguments.
func podAction(s step) action { return action{task: task{step: s}} }

// containerName is empty if the action is for the pod as a whole.
func (a action) containerName() string {
	if a.container.Container == nil {
		return ""
	}
	return a.container.Name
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
	allRestarting   stopCause = "AllRestarting"
	livenessFailed  stopCause = "LivenessFailed"
	startupFailed   stopCause = "StartupFailed"
	postStartFailed stopCause = "PostStartFailed"
)

// outcome is how an action ended.
type outcome struct {
	err error
	// cancelled means that the plan withdrew the action, so err is no fault.
	cancelled bool
	// answered means that err is the runtime's answer to StartContainer, which stands even so.
	answered bool
	// These describe err, as in [nodekit.WaitError].
	reason     string
	retryAfter time.Duration
	quiet      bool
	// started is the instance that startContainer started, even if its handler then failed.
	started nodekit.ContainerID
}

// needs returns the least that may put a failure of the step right.
func (o outcome) needs(s step) cure {
	if _, byHook := failedHook(o.err); byHook || s == admit {
		return curesHooks
	}
	return curesAll
}

// observed returns the error for an observer, which needs the reason too.
func (o outcome) observed() error {
	if o.err == nil {
		return nil
	}
	return &nodekit.WaitError{Reason: o.reason, Err: o.err}
}

// outcomeOf describes an error, with the given reason unless it has its own.
func outcomeOf(reason string, err error) outcome {
	if err == nil {
		return outcome{}
	}
	o := outcome{err: err, reason: reason}
	if wait, ok := errors.AsType[*nodekit.WaitError](err); ok {
		o.retryAfter = wait.RetryAfter
		o.quiet = wait.Quiet
		if wait.Reason != "" {
			o.reason = wait.Reason
		}
	}
	return o
}
