package server

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"k8s.io/cri-streaming/pkg/streaming/remotecommand"
	utilexec "k8s.io/utils/exec"

	"github.com/nodekit/nodekit"
)

// The kubelet's limits on a stream.
const (
	streamIdleTimeout     = 4 * time.Hour
	streamCreationTimeout = 30 * time.Second
)

// An ExecFunc runs a command for kubectl exec until it ends or ctx does, which is
// when the client has gone. It is called concurrently.
type ExecFunc func(ctx context.Context, request nodekit.StreamRequest, streams nodekit.Streams) (exitCode int32, err error)

// serveExec speaks SPDY and WebSocket itself, for a runtime that has no streaming server.
func (s *Server) serveExec(w http.ResponseWriter, r *http.Request) {
	request, err := s.streamRequest(r, parseExec)
	if err != nil {
		writeError(w, err)
		return
	}
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	options := &remotecommand.Options{Stdin: request.Stdin, Stdout: request.Stdout, Stderr: request.Stderr, TTY: request.TTY}
	remotecommand.ServeExec(w, r.WithContext(whileConnected(ctx)), executor{s.opts.Exec, request},
		request.Pod.Name, string(request.Pod.UID), request.Container, request.Command,
		options, streamIdleTimeout, streamCreationTimeout, remotecommand.SupportedStreamingProtocols)
}

// executor is an ExecFunc as package remotecommand calls it.
type executor struct {
	exec    ExecFunc
	request nodekit.StreamRequest
}

func (e executor) ExecInContainer(ctx context.Context, _, _, _ string, _ []string, stdin io.Reader, stdout, stderr io.WriteCloser,
	tty bool, resize <-chan remotecommand.TerminalSize, _ time.Duration,
) error {
	streams := nodekit.Streams{TTY: tty}
	if e.request.Stdin {
		streams.Stdin = stdin
	}
	if e.request.Stdout {
		streams.Stdout = stdout
	}
	if e.request.Stderr {
		streams.Stderr = stderr
	}
	if resize != nil {
		streams.Resize = terminalSizes(ctx, resize)
	}
	code, err := e.exec(ctx, e.request, streams)
	if errors.Is(err, nodekit.ErrNotRunning) {
		return containerNotFound(e.request.Container)
	}
	if err == nil && code != 0 {
		return utilexec.CodeExitError{Err: fmt.Errorf("exit code %d", code), Code: int(code)}
	}
	return err
}

func terminalSizes(ctx context.Context, from <-chan remotecommand.TerminalSize) <-chan nodekit.TerminalSize {
	to := make(chan nodekit.TerminalSize)
	go func() {
		defer close(to)
		for size := range from {
			select {
			case to <- nodekit.TerminalSize(size):
			case <-ctx.Done():
			}
		}
	}()
	return to
}
