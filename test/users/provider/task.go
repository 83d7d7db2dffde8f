package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"os/exec"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/env"
)

// task is a container's process. It stands for what a real provider submits to its back end.
type task struct {
	cmd   *exec.Cmd
	kill  context.CancelFunc
	state atomic.Pointer[nodekit.ContainerState]
}

func newTask(name string, process env.Process) (*task, error) {
	if len(process.Command) == 0 {
		return nil, fmt.Errorf("container %s: command is required", name)
	}
	ctx, kill := context.WithCancel(context.Background())
	t := &task{cmd: exec.CommandContext(ctx, process.Command[0], slices.Concat(process.Command[1:], process.Args)...), kill: kill}
	t.cmd.Env, t.cmd.SysProcAttr = []string{"PATH=/usr/bin:/bin"}, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	for _, variable := range process.Env {
		t.cmd.Env = append(t.cmd.Env, variable.Name+"="+variable.Value)
	}
	t.state.Store(&nodekit.ContainerState{
		ID: nodekit.ContainerID{Runtime: "task", ID: rand.Text()}, Name: name, Phase: nodekit.ContainerRunning, StartedAt: time.Now(),
	})
	return t, nil
}

func (t *task) observe() nodekit.ContainerState { return *t.state.Load() }

// start runs the process, and calls onExit once its exit can be observed.
func (t *task) start(onExit func()) {
	go func() {
		err, end := t.cmd.Run(), t.observe()
		end.Phase, end.FinishedAt = nodekit.ContainerExited, time.Now()
		if err != nil {
			end.ExitCode, end.Message = max(1, int32(t.cmd.ProcessState.ExitCode())), err.Error()
		}
		t.state.Store(&end)
		onExit()
	}()
}
