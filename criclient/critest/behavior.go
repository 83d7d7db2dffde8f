package critest

import (
	"cmp"
	"context"
	"fmt"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const (
	startErrorCode = 128
	killedCode     = 137
)

// A Behavior is what a container's process would do. With the zero value it
// runs until it is told to stop, then exits at once with code 0.
type Behavior struct {
	// StartError, if not empty, fails StartContainer with this message and
	// leaves the container exited with code 128 and the reason StartError.
	StartError string

	// OnStart, if not nil, is the first thing that the process does. It must not use the Runtime.
	OnStart func()

	// Exit, if not nil, is how the container ends by itself, RunFor after it
	// starts. If RunFor is zero, it has ended when StartContainer returns.
	Exit   *Exit
	RunFor time.Duration

	// StopDelay is how long the container takes to obey a stop signal, and
	// StopCode is its exit code then. If the grace period is zero or ends
	// first, it is killed, with code 137.
	StopDelay time.Duration
	StopCode  int32

	// Exec answers ExecSync. Its context ends with the request's timeout. If
	// it is nil, every command succeeds with no output.
	Exec func(ctx context.Context, command []string) (*runtimeapi.ExecSyncResponse, error)
}

// An Exit is how a container ended.
type Exit struct {
	Code int32
	// Reason defaults to Completed or Error, by the code. OOMKilled is the other usual one.
	Reason  string
	Message string
}

// SetBehavior has f choose the behaviour of each container created from now on
// by CreateContainer. It may be called from several goroutines at once.
func (r *Runtime) SetBehavior(f func(*runtimeapi.PodSandboxConfig, *runtimeapi.ContainerConfig) Behavior) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.behavior = f
}

// Exit ends a running container, as if its process had exited.
func (r *Runtime) Exit(containerID string, exit Exit) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	c, err := r.runningContainer(containerID)
	if err != nil {
		return err
	}
	r.finish(c, exit)
	return nil
}

// ShiftTimes moves every container's times so far. A positive d is what setting the
// machine's clock back by d would do to them.
func (r *Runtime) ShiftTimes(d time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, c := range r.containers.candidates(nil) {
		for _, at := range []*int64{&c.createdAt, &c.startedAt, &c.finishedAt} {
			if *at != 0 {
				*at += int64(d)
			}
		}
	}
}

// The methods of Runtime below need mu held.

func (r *Runtime) start(c *container) error {
	if message := c.behavior.StartError; message != "" {
		r.recordExit(c, Exit{Code: startErrorCode, Reason: "StartError", Message: message})
		return fmt.Errorf("failed to start container %q: %s", c.id, message)
	}
	c.state, c.startedAt = runtimeapi.ContainerState_CONTAINER_RUNNING, r.now()
	if c.behavior.OnStart != nil {
		c.behavior.OnStart()
	}
	r.publish(runtimeapi.ContainerEventType_CONTAINER_STARTED_EVENT, c.id, c.sandbox)
	if exit := c.behavior.Exit; exit != nil {
		r.finishAfter(c, c.behavior.RunFor, *exit)
	}
	return nil
}

// finish ends c, unless it has not started or has already ended.
func (r *Runtime) finish(c *container, exit Exit) {
	if c.alive() {
		r.recordExit(c, exit)
		r.publish(runtimeapi.ContainerEventType_CONTAINER_STOPPED_EVENT, c.id, c.sandbox)
	}
}

func (r *Runtime) finishAfter(c *container, delay time.Duration, exit Exit) {
	if delay <= 0 {
		r.finish(c, exit)
		return
	}
	c.timers = append(c.timers, time.AfterFunc(delay, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.finish(c, exit)
	}))
}

func (r *Runtime) recordExit(c *container, exit Exit) {
	if exit.Code != 0 {
		exit.Reason = cmp.Or(exit.Reason, "Error")
	}
	exit.Reason = cmp.Or(exit.Reason, "Completed")
	c.state, c.finishedAt, c.exit = runtimeapi.ContainerState_CONTAINER_EXITED, r.now(), exit
	c.stopTimers()
	close(c.exited)
}
