package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/lifecycle"
)

// process is one instance of a container.
type process struct {
	id     nodekit.ContainerID
	pod    types.UID
	cmd    *exec.Cmd
	log    string // the file that all instances of the container append to
	exited chan struct{}

	mu    sync.Mutex
	state nodekit.ContainerState
}

func newProcess(spec lifecycle.ContainerSpec, dir string) *process {
	c, id := spec.Container, nodekit.ContainerID{Runtime: "process", ID: rand.Text()}
	env := []string{"PATH=" + os.Getenv("PATH")}
	for _, variable := range spec.Options.Env {
		env = append(env, variable.Name+"="+variable.Value)
	}
	for _, wanted := range c.VolumeMounts {
		for _, mount := range spec.Options.Mounts {
			if mount.ContainerPath == filepath.Join("/", wanted.MountPath) {
				env = append(env, "VOLUME_"+strings.ToUpper(strings.ReplaceAll(wanted.Name, "-", "_"))+"="+mount.HostPath)
			}
		}
	}
	return &process{
		id: id, pod: spec.Sandbox.Pod.UID, log: filepath.Join(dir, c.Name+".log"), exited: make(chan struct{}),
		cmd: command(context.Background(), slices.Concat(spec.Options.Command, spec.Options.Args), env, cmp.Or(c.WorkingDir, dir)),
		state: nodekit.ContainerState{
			ID: id, Name: c.Name, Sandbox: spec.SandboxID, Phase: nodekit.ContainerCreated,
			RestartCount: spec.RestartCount, SpecHash: nodekit.ContainerHash(c),
		},
	}
}

func (p *process) observe() nodekit.ContainerState {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.state
}

// start starts the process, and calls onExit once its exit can be observed.
func (p *process) start(onExit func()) error {
	log, err := os.OpenFile(p.log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	p.cmd.Stdout, p.cmd.Stderr = log, log

	p.mu.Lock()
	defer p.mu.Unlock()
	s := &p.state
	s.Phase, s.StartedAt = nodekit.ContainerRunning, time.Now()
	if err := p.cmd.Start(); err != nil { // It shows as an exit, so that the restart policy applies.
		s.Phase, s.FinishedAt, s.ExitCode, s.Reason, s.Message = nodekit.ContainerExited, s.StartedAt, 128, "StartError", err.Error()
		return err
	}
	go func() {
		code := wait(p.cmd)
		p.mu.Lock()
		s.Phase, s.FinishedAt, s.ExitCode = nodekit.ContainerExited, time.Now(), code
		p.mu.Unlock()
		close(p.exited)
		onExit()
	}()
	return nil
}

// stop sends SIGTERM, and SIGKILL after grace. Either fails only if the process has ended.
func (p *process) stop(ctx context.Context, grace time.Duration) error {
	if p.observe().Phase != nodekit.ContainerRunning {
		return nil
	}
	_ = p.cmd.Process.Signal(syscall.SIGTERM)
	defer time.AfterFunc(grace, func() { _ = p.cmd.Process.Kill() }).Stop()
	select {
	case <-p.exited:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// exec runs a command with the process's variables and directory.
func (p *process) exec(ctx context.Context, argv []string, streams nodekit.Streams) (int32, error) {
	cmd := command(ctx, argv, p.cmd.Env, p.cmd.Dir)
	cmd.Stdout, cmd.Stderr = streams.Stdout, streams.Stderr
	cmd.WaitDelay = time.Second // for a child that keeps the output open
	// Given a reader, Wait would also wait for the client's next input.
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return 0, err
	}
	if err := cmd.Start(); err != nil {
		if streams.Stderr != nil {
			fmt.Fprintln(streams.Stderr, err)
		}
		return 127, ctx.Err()
	}
	go func() {
		defer stdin.Close()
		if streams.Stdin != nil {
			_, _ = io.Copy(stdin, streams.Stdin) // It ends with the command or the client.
		}
	}()
	return wait(cmd), ctx.Err()
}

// command leads a process group of its own, and dies if the agent is killed.
func command(ctx context.Context, argv, env []string, dir string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.Env, cmd.Dir, cmd.SysProcAttr = env, dir, &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	return cmd
}

// wait returns a command's exit code. As in a container, its children end with it.
func wait(cmd *exec.Cmd) int32 {
	_ = cmd.Wait() // The status says more.
	_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
	if status := cmd.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
		return 128 + int32(status.Signal())
	}
	return int32(cmd.ProcessState.ExitCode())
}
