package core

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/methods"
	"github.com/nodekit/nodekit/node/heartbeat"
	"github.com/nodekit/nodekit/node/server"
	"github.com/nodekit/nodekit/pod/lifecycle"
)

// A StreamExecer is a runtime that can connect a command to a client, for kubectl exec.
type StreamExecer interface {
	// StreamExec runs the command in a running instance until it ends, and kills it if
	// ctx ends first. A non-zero exit is no error. It is called concurrently.
	StreamExec(ctx context.Context, id nodekit.ContainerID, command []string, streams nodekit.Streams) (exitCode int32, err error)
}

// A HealthChecker is a runtime that can tell when it has lost sight of its pods. The Node
// is then not ready, and two minutes later the health check "runtime" fails.
type HealthChecker interface {
	// Healthy returns why, or nil. It must not block.
	Healthy() error
}

// A StaticPodFinder is a runtime that may have another agent's static pods. See source.Takeover.
type StaticPodFinder interface {
	// RunningStaticUID returns the UID under which a static pod of this name runs or last ran, or "".
	RunningStaticUID(ctx context.Context, name types.NamespacedName) (types.UID, error)
}

// A PodInspector is a [StaticPodFinder] that can say how a pod was started. Its static pods
// can then be adopted without the API server. See source.Takeover.
type PodInspector interface {
	InspectPod(ctx context.Context, uid types.UID) (*nodekit.StartedPod, error)
}

// A SourceLister is a runtime that can say which pods of a source it runs. A node whose
// staticPodURL has never answered then need not wait for it. See source.Options.RunningUIDs.
type SourceLister interface {
	RunningUIDs(ctx context.Context, source nodekit.PodSource) ([]types.UID, error)
}

func checkRuntime(runtime lifecycle.Runtime) error {
	optionals := []methods.Optional{
		methods.Of[nodekit.Execer](), methods.Of[StreamExecer](), methods.Of[server.StreamingRuntime](), methods.Of[server.LogReader](),
		methods.Of[heartbeat.Runtime](), methods.Of[HealthChecker](), methods.Of[StaticPodFinder](), methods.Of[SourceLister](),
		methods.Of[server.RunningPodLister](), methods.Of[server.Checkpointer](), methods.Of[PodInspector](),
		methods.Of[nodekit.ContainerUpdater](), methods.Of[nodekit.Hook](),
	}
	return cmp.Or(methods.Check(runtime, optionals...), methods.CheckFields(runtime, optionals...))
}

func statusOf(runtime lifecycle.Runtime) heartbeat.Runtime {
	if reporter, ok := runtime.(heartbeat.Runtime); ok {
		return reporter
	}
	return alwaysReady{}
}

type alwaysReady struct{}

func (alwaysReady) Status(context.Context) (heartbeat.RuntimeStatus, error) {
	return heartbeat.RuntimeStatus{Version: "custom://unknown"}, nil
}

func healthOf(runtime lifecycle.Runtime) func() error {
	if checker, ok := runtime.(HealthChecker); ok {
		return checker.Healthy
	}
	return func() error { return nil }
}

// execOf returns nil if the runtime can't run commands.
func execOf(runtime lifecycle.Runtime) server.ExecFunc {
	streamer, ok := runtime.(StreamExecer)
	if !ok {
		execer, ok := runtime.(nodekit.Execer)
		if !ok {
			return nil
		}
		streamer = bufferedExec{execer}
	}
	return func(ctx context.Context, request nodekit.StreamRequest, streams nodekit.Streams) (int32, error) {
		state, err := runtime.ObservePod(ctx, request.Pod.UID)
		if err != nil {
			return 0, err
		}
		instance := state.Newest(request.Container)
		if instance == nil || instance.Phase != nodekit.ContainerRunning {
			return 0, fmt.Errorf("container %q: %w", request.Container, nodekit.ErrNotRunning)
		}
		return streamer.StreamExec(ctx, instance.ID, request.Command, streams)
	}
}

// bufferedExec shows a command's output once it has ended.
type bufferedExec struct{ execer nodekit.Execer }

func (e bufferedExec) StreamExec(ctx context.Context, id nodekit.ContainerID, command []string, streams nodekit.Streams) (int32, error) {
	if streams.Stdin != nil || streams.TTY {
		return 0, errors.New("this node can't give a command input or a terminal")
	}
	result, err := e.execer.Exec(ctx, id, command)
	if err == nil && streams.Stdout != nil {
		_, err = streams.Stdout.Write(result.Output)
	}
	return result.ExitCode, err
}
