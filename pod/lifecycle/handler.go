package lifecycle

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/httpaction"
	"github.com/nodekit/nodekit/internal/podspec"
)

const (
	handlerUserAgent = "kube-lifecycle/1.34"
	// maxHandlerOutput bounds how much of a failed command's output goes into the status.
	maxHandlerOutput = 1 << 10
)

// commandError is the exit of a handler's command. Its message leaves out the output, which
// may hold a secret.
type commandError nodekit.ExecResult

func (e *commandError) Error() string { return fmt.Sprintf("exit code %d", e.ExitCode) }

// withOutput adds the output of a handler's command to its error, for the status and the log.
func withOutput(err error) error {
	if command, ok := errors.AsType[*commandError](err); ok {
		return fmt.Errorf("%w, output %q", err, command.Output)
	}
	return err
}

// runHandler runs a postStart or preStop handler until it ends or is cancelled.
func (w *worker) runHandler(ctx context.Context, h *v1.LifecycleHandler, c podspec.Container, id nodekit.ContainerID, f facts) error {
	switch {
	case h.Exec != nil:
		result, err := w.exec(ctx, id, h.Exec.Command)
		if err == nil && result.ExitCode != 0 {
			err = &commandError{ExitCode: result.ExitCode, Output: bytes.Clone(result.Output[:min(len(result.Output), maxHandlerOutput)])}
		}
		if err != nil {
			return fmt.Errorf("exec handler %q failed: %w", h.Exec.Command, err)
		}
		return nil
	case h.HTTPGet != nil:
		var ip netip.Addr
		if len(f.state.IPs) > 0 {
			ip = f.state.IPs[0]
		}
		// Any answer is a success, as with the kubelet: the handler only notifies.
		if _, err := httpaction.Get(ctx, httpaction.Request{Action: h.HTTPGet, Container: c.Container, PodIP: ip, UserAgent: handlerUserAgent}); err != nil {
			return fmt.Errorf("HTTP handler failed: %w", err)
		}
		return ctx.Err()
	case h.Sleep != nil:
		var pause time.Duration
		if h.Sleep.Seconds > 0 {
			pause = seconds(h.Sleep.Seconds)
		}
		return background.Sleep(ctx, pause)
	default:
		return errors.New("the handler is not exec, httpGet or sleep")
	}
}

// exec runs a handler's command, again and again if the runtime gives no answer.
func (w *worker) exec(ctx context.Context, id nodekit.ContainerID, command []string) (nodekit.ExecResult, error) {
	execer, ok := w.m.runtime.(nodekit.Execer)
	if !ok {
		return nodekit.ExecResult{}, errors.New("this node can't run exec handlers")
	}
	var delay time.Duration
	for {
		result, err := execer.Exec(ctx, id, command)
		if !errors.Is(err, nodekit.ErrRuntimeUnavailable) {
			return result, err
		}
		delay = retryBackOff.Next(delay)
		if background.Sleep(ctx, delay) != nil {
			return result, err
		}
	}
}
