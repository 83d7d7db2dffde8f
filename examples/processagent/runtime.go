package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/node/heartbeat"
	"github.com/nodekit/nodekit/pod/lifecycle"
)

// runtime is a [lifecycle.Runtime]. It decides nothing: it keeps a record of
// processes, and starts and stops them when it is told to.
type runtime struct {
	dir       string // has a directory for each pod
	ip        netip.Addr
	inherited []lifecycle.FoundPod // the pods whose directories an earlier agent left
	exits     chan types.UID

	mu        sync.Mutex
	sandboxes []sandbox  // newest first
	processes []*process // likewise
}

// sandbox is only a record, because a pod's processes share the host.
type sandbox struct {
	nodekit.SandboxState
	pod types.UID
}

var podUID = regexp.MustCompile(`^[0-9a-f-]{36}$`)

func newRuntime(root string, ip netip.Addr) (*runtime, error) {
	r := &runtime{dir: filepath.Join(root, "processes"), ip: ip, exits: make(chan types.UID)}
	// The core keeps volumes in the first. In both, what belongs to no pod gets removed.
	for _, dir := range []string{filepath.Join(root, "pods"), r.dir} {
		entries, err := os.ReadDir(dir)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		for _, entry := range entries {
			if !podUID.MatchString(entry.Name()) {
				return nil, fmt.Errorf("%s holds %q, which is no pod's: give -dir a directory of its own", dir, entry.Name())
			}
			r.inherited = append(r.inherited, lifecycle.FoundPod{UID: types.UID(entry.Name())})
		}
	}
	return r, nil
}

func (r *runtime) podDir(uid types.UID) string { return filepath.Join(r.dir, string(uid)) }

// Status makes it a [heartbeat.Runtime] too.
func (*runtime) Status(context.Context) (heartbeat.RuntimeStatus, error) {
	return heartbeat.RuntimeStatus{Version: "process://1"}, nil
}

func (r *runtime) Watch(ctx context.Context, report func(lifecycle.Report)) error {
	report(lifecycle.Report{Found: r.inherited})
	for {
		select {
		case uid := <-r.exits:
			report(lifecycle.Report{Changed: []types.UID{uid}})
		case <-ctx.Done():
			return nil
		}
	}
}

func (r *runtime) ObservePod(_ context.Context, uid types.UID) (*nodekit.PodState, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var state nodekit.PodState
	for _, s := range r.sandboxes {
		if s.pod == uid {
			state.Sandboxes, state.IPs = append(state.Sandboxes, s.SandboxState), []netip.Addr{r.ip}
		}
	}
	for _, p := range r.processes {
		if p.pod == uid {
			state.Containers = append(state.Containers, p.observe())
		}
	}
	return &state, nil
}

func (r *runtime) RunSandbox(_ context.Context, spec lifecycle.SandboxSpec) error {
	if err := os.MkdirAll(r.podDir(spec.Pod.UID), 0o700); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.sandboxes = slices.Insert(r.sandboxes, 0, sandbox{pod: spec.Pod.UID, SandboxState: nodekit.SandboxState{
		ID: nodekit.SandboxID(rand.Text()), Attempt: spec.Attempt, Ready: true, HostNetwork: spec.Pod.Spec.HostNetwork,
	}})
	return nil
}

func (r *runtime) StopSandbox(ctx context.Context, id nodekit.SandboxID) (err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if i := slices.IndexFunc(r.sandboxes, func(s sandbox) bool { return s.ID == id }); i >= 0 {
		r.sandboxes[i].Ready = false
	}
	for _, p := range r.processes {
		if p.observe().Sandbox == id {
			err = errors.Join(err, p.stop(ctx, 0))
		}
	}
	return err
}

func (r *runtime) CreateContainer(_ context.Context, spec lifecycle.ContainerSpec) (nodekit.ContainerID, error) {
	if err := checkContainer(spec.Container); err != nil { // Ephemeral containers come after admission.
		return nodekit.ContainerID{}, err
	}
	p := newProcess(spec, r.podDir(spec.Sandbox.Pod.UID))
	r.mu.Lock()
	defer r.mu.Unlock()
	r.processes = slices.Insert(r.processes, 0, p)
	return p.id, nil
}

func (r *runtime) StartContainer(_ context.Context, id nodekit.ContainerID) error {
	p := r.find(id)
	if p == nil {
		return fmt.Errorf("%s is gone", id)
	}
	return p.start(func() { r.exits <- p.pod })
}

func (r *runtime) StopContainer(ctx context.Context, id nodekit.ContainerID, grace time.Duration) error {
	if p := r.find(id); p != nil {
		return p.stop(ctx, grace)
	}
	return nil
}

func (r *runtime) Exec(ctx context.Context, id nodekit.ContainerID, command []string) (nodekit.ExecResult, error) {
	var output bytes.Buffer
	code, err := r.StreamExec(ctx, id, command, nodekit.Streams{Stdout: &output, Stderr: &output})
	return nodekit.ExecResult{ExitCode: code, Output: output.Bytes()}, err
}

// StreamExec serves kubectl exec.
func (r *runtime) StreamExec(ctx context.Context, id nodekit.ContainerID, command []string, streams nodekit.Streams) (int32, error) {
	p := r.find(id)
	switch {
	case p == nil:
		return 0, nodekit.ErrNotRunning
	case streams.TTY:
		return 0, errors.New("a process can't be given a terminal")
	default:
		return p.exec(ctx, command, streams)
	}
}

func (r *runtime) RemoveGarbage(_ context.Context, garbage lifecycle.Garbage) error {
	r.mu.Lock()
	r.sandboxes = slices.DeleteFunc(r.sandboxes, func(s sandbox) bool { return slices.Contains(garbage.Sandboxes, s.ID) })
	r.processes = slices.DeleteFunc(r.processes, func(p *process) bool { return slices.Contains(garbage.Containers, p.id) })
	r.mu.Unlock()
	if garbage.Final {
		return os.RemoveAll(r.podDir(garbage.UID))
	}
	return nil
}

func (r *runtime) find(id nodekit.ContainerID) *process {
	r.mu.Lock()
	defer r.mu.Unlock()
	if i := slices.IndexFunc(r.processes, func(p *process) bool { return p.id == id }); i >= 0 {
		return r.processes[i]
	}
	return nil
}

// killAll ends every process, because the next agent would have no record of it.
func (r *runtime) killAll() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, p := range r.processes {
		_ = p.stop(context.Background(), 0) // It fails only if its context ends.
	}
}
