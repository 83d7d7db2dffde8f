package prober

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/exectimeout"
	"github.com/nodekit/nodekit/internal/expand"
)

const (
	// lateTimeout is how long after its timeout a runtime may report that a command
	// timed out. If it takes longer, it may have been frozen while its clock ran.
	lateTimeout = 500 * time.Millisecond
	// unenforcedTimeout ends a command that hangs when timeouts are no failures.
	unenforcedTimeout = 2 * time.Minute

	timedOutPrefix = "command timed out: "
)

func tryExec(ctx context.Context, r Request, opts *Options) (Result, error) {
	if opts.Execer == nil {
		return Result{}, errors.New("this node can't run exec probes")
	}
	command, err := expandCommand(r.Probe.Exec.Command, r.Container.Env)
	if err != nil {
		return Result{}, err
	}
	limit := timeout(r.Probe)
	if opts.IgnoreExecTimeouts {
		limit = max(limit, unenforcedTimeout)
	}

	began := time.Now()
	result, err := execWithin(ctx, opts.Execer, r.ID, command, limit)
	if errors.Is(err, context.DeadlineExceeded) && time.Since(began) > limit+lateTimeout {
		result, err = execWithin(ctx, opts.Execer, r.ID, command, limit)
	}
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		// The command is shown unexpanded, since events are more widely read than pods.
		message := timedOutPrefix + fmt.Sprintf("%q timed out after %v", strings.Join(r.Probe.Exec.Command, " "), limit)
		if opts.IgnoreExecTimeouts {
			return Result{}, errors.New(message)
		}
		return Result{Message: message}, nil
	case err != nil:
		return Result{}, err
	case result.ExitCode != 0:
		return Result{Message: string(result.Output[:min(len(result.Output), maxMessageBytes)])}, nil
	default:
		return Result{Passed: true}, nil
	}
}

func execWithin(ctx context.Context, execer nodekit.Execer, id nodekit.ContainerID, command []string, limit time.Duration) (nodekit.ExecResult, error) {
	ctx, cancel := exectimeout.With(ctx, limit)
	defer cancel()
	return execer.Exec(ctx, id, command)
}

// expandCommand gives each $(NAME) the value that the spec spells out, which for
// valueFrom is empty.
func expandCommand(command []string, env []v1.EnvVar) ([]string, error) {
	values := make(map[string]string, len(env))
	for _, variable := range env {
		values[variable.Name] = variable.Value
	}
	lookup := func(name string) (string, bool) {
		value, ok := values[name]
		return value, ok
	}
	expanded, size := make([]string, len(command)), 0
	for i, arg := range command {
		var err error
		expanded[i], err = expand.String(arg, lookup)
		if size += len(expanded[i]); err != nil || size > expand.Limit {
			return nil, fmt.Errorf("exec.command %w", expand.ErrTooLarge)
		}
	}
	return expanded, nil
}
