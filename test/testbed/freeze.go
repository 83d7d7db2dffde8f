package testbed

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// Freeze stops containerd with SIGSTOP, and waits until all its threads have stopped. Its socket stays
// open, so calls hang. Its shims and containers keep running. It thaws when the test ends, if not before.
func (r *Runtime) Freeze(t TB) {
	t.Helper()
	refuseIfShared(t, r.machine.shared, r.machine.name)
	r.process.Load().freeze(t)
}

// Thaw lets containerd go on after [Runtime.Freeze].
func (r *Runtime) Thaw(t TB) {
	t.Helper()
	r.process.Load().thaw(t)
}

// FreezeAgent stops the agent with SIGSTOP, and waits until all its threads have stopped. It thaws
// when the test ends, if not before. A frozen agent can be killed, but not stopped.
func (n *Node) FreezeAgent(t TB) {
	t.Helper()
	refuseIfShared(t, n.machine.shared, n.Name)
	n.agent.Load().freeze(t)
}

// ThawAgent lets the agent go on after [Node.FreezeAgent].
func (n *Node) ThawAgent(t TB) {
	t.Helper()
	n.agent.Load().thaw(t)
}

func (p *process) freeze(t TB) {
	t.Helper()
	if !p.running() {
		t.Fatalf("testbed: only a running process can be frozen%s", p.logTail())
	}
	must(t, p.cmd.Process.Signal(syscall.SIGSTOP))
	// The cleanups that were registered earlier, such as those of pods, need the process.
	t.Cleanup(func() {
		_ = p.cmd.Process.Signal(syscall.SIGCONT) // It fails only if the process has ended.
	})
	eventually(t, p.name()+" to freeze", p, func(context.Context) error {
		return allThreadsStopped(p.cmd.Process.Pid)
	})
}

func (p *process) thaw(t TB) {
	t.Helper()
	if !p.running() {
		t.Fatalf("testbed: the process to thaw is not running%s", p.logTail())
	}
	must(t, p.cmd.Process.Signal(syscall.SIGCONT))
}

// allThreadsStopped returns an error that names a thread which has yet to stop.
func allThreadsStopped(pid int) error {
	files, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", pid))
	if err != nil {
		return err
	}
	if len(files) == 0 {
		return fmt.Errorf("process %d has no threads", pid)
	}
	for _, file := range files {
		status, err := os.ReadFile(file)
		if err != nil {
			return err
		}
		if !strings.Contains(string(status), "State:\tT") {
			return fmt.Errorf("%s does not show the thread as stopped", file)
		}
	}
	return nil
}
