package nodekit

import (
	"context"

	v1 "k8s.io/api/core/v1"
)

// Verdict is what a probe has concluded, after its thresholds.
type Verdict uint8

// The verdicts. A probe of a new container is Undecided.
const (
	Undecided Verdict = iota
	Passing
	Failing
)

// String returns the name of the constant.
func (v Verdict) String() string {
	switch v {
	case Passing:
		return "Passing"
	case Failing:
		return "Failing"
	default:
		return "Undecided"
	}
}

// ContainerVerdicts are the verdicts on one instance of a container. The zero
// value suits a new instance: alive, but not started or ready until the probes
// that it has say so.
type ContainerVerdicts struct {
	Startup, Liveness, Readiness Verdict
}

// Verdicts are the verdicts on a pod's containers. Nil is valid.
type Verdicts map[ContainerID]ContainerVerdicts

// Started reports whether a running instance of c counts as started.
func (v ContainerVerdicts) Started(c *v1.Container) bool {
	return c.StartupProbe == nil || v.Startup == Passing
}

// Ready reports whether a running instance of c counts as ready.
func (v ContainerVerdicts) Ready(c *v1.Container) bool {
	return v.Started(c) && (c.ReadinessProbe == nil || v.Readiness == Passing)
}

// Execer runs commands in containers, for probes and lifecycle handlers.
type Execer interface {
	// Exec runs command to its end. A non-zero exit is a result, not an error.
	// So is a command that the container lacks or may not run, with the exit
	// code that a shell would give. It is called concurrently.
	//
	// The time until ctx's deadline is the command's. When it is up, Exec kills
	// the command and returns an error that wraps [context.DeadlineExceeded]. No
	// other error may wrap that, because it counts against the container. See
	// also [ErrRuntimeUnavailable].
	Exec(ctx context.Context, id ContainerID, command []string) (ExecResult, error)
}

// ExecResult is the outcome of a command that ran.
type ExecResult struct {
	ExitCode int32
	Output   []byte // standard output, then standard error
}
