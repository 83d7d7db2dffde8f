package nodekit

import "time"

// A Wait is something that stands between a pod and where its spec wants it.
type Wait struct {
	// For completes the phrase "the pod waits for".
	For string
	// Since is when the wait began, or zero if that was when the node first saw the pod.
	Since time.Time
	// Deadline is when the node stops waiting, or zero.
	Deadline time.Time
	// Err is why the last try failed, or nil. It holds no output of a container's command.
	Err error
	// NextTry is zero while a try is under way, or if there is nothing to try.
	NextTry time.Time
	// Step and Container name the [Operation] that is waited for, if it is a step.
	Step, Container string
}

// A Trouble is something that is wrong with the node itself.
type Trouble struct {
	// What is a sentence, without its full stop.
	What string
	// Any of these may be zero.
	Since   time.Time
	Err     error
	NextTry time.Time
}
