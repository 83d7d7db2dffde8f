package nodekit

import (
	"errors"
	"time"
)

// ErrRuntimeUnavailable says that the runtime was down or gave no answer. If an [Execer]
// wraps it, a postStart or preStop handler is run again, where any other error fails it.
var ErrRuntimeUnavailable = errors.New("the container runtime did not answer")

// ErrNotRunning says that the container or pod that a stream is for does not run.
var ErrNotRunning = errors.New("it is not running")

// RefusalError says that a pod will never run on this node. Returned from
// [Admitter.AdmitPod], it makes the pod Failed.
type RefusalError struct {
	// Reason is one CamelCase word for the pod's status, such as OutOfcpu.
	Reason string
	// Message says what was asked for, naming the field, and why it can't be had.
	Message string
}

func (e *RefusalError) Error() string { return e.Message }

// WaitError says why a pod or container can't go on yet. Any error from a hook
// is retried; this one also chooses what users see, and when to try again.
type WaitError struct {
	// Reason is one CamelCase word. It becomes a container's waiting reason,
	// such as ErrImagePull, or the reason of a pod's event, such as FailedMount.
	Reason string
	// Err gives the message. It must not be nil, nor hold a secret.
	Err error
	// RetryAfter, if positive, replaces the usual back-off.
	RetryAfter time.Duration
	// NextTry is for a hook with a back-off of its own, which until then only looks whether
	// the obstacle has gone. Explanations show it. It has no effect on retries.
	NextTry time.Time
	// Quiet means that no event is needed, because the hook records its own.
	Quiet bool
}

func (e *WaitError) Error() string { return e.Err.Error() }

// Unwrap returns Err.
func (e *WaitError) Unwrap() error { return e.Err }
