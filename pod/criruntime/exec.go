package criruntime

import (
	"context"
	"fmt"
	"regexp"
	"time"

	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/exectimeout"
)

// exitCannotExecute is a shell's exit code for a command that it can't run.
const exitCannotExecute = 126

// CRI has no codes for these errors, so only the words of the runtimes tell them apart.
var (
	// unrunnable matches what runc and crun say of a command, user or working
	// directory that the container lacks or may not use.
	unrunnable = regexp.MustCompile(`exec: ".*": |executable file .*not found|open executable|chdir to |unable to find (user|group)`)
	// commandTimedOut matches what containerd says when the command's time is up.
	commandTimedOut = regexp.MustCompile(`timeout \S+ exceeded`)
	// interrupted matches what containerd says when it, or a container's shim, is going away
	// or not yet back.
	interrupted = regexp.MustCompile(`ttrpc: closed|context canceled|server is not initialized yet`)
)

// crioTimedOut is the output, with exit code -1, by which CRI-O reports a timeout.
const crioTimedOut = "command timed out"

// Exec implements [nodekit.Execer]. For a probe, the runtime counts the timeout from
// when the command has started, so a runtime that is slow to start it costs it nothing.
func (r *Runtime) Exec(ctx context.Context, id nodekit.ContainerID, command []string) (nodekit.ExecResult, error) {
	request := &runtimeapi.ExecSyncRequest{ContainerId: id.ID, Cmd: command}
	callerCounts := false
	if untimed, timeout, ok := exectimeout.Split(ctx); ok {
		ctx = untimed
		request.Timeout = wholeSeconds(timeout)
	} else if deadline, ok := ctx.Deadline(); ok {
		callerCounts = true
		request.Timeout = max(wholeSeconds(time.Until(deadline)), 1)
	}

	response, err := r.cri.ExecSync(ctx, request)
	answer := grpcstatus.Convert(err)
	timedOut := fmt.Errorf("command %q timed out: %w", command, context.DeadlineExceeded)
	switch {
	case response.GetExitCode() == -1 && string(response.GetStderr()) == crioTimedOut:
		return nodekit.ExecResult{}, timedOut
	case err == nil:
		return nodekit.ExecResult{ExitCode: response.ExitCode, Output: append(response.Stdout, response.Stderr...)}, nil
	case unrunnable.MatchString(answer.Message()):
		return nodekit.ExecResult{ExitCode: exitCannotExecute, Output: []byte(answer.Message())}, nil
	case commandTimedOut.MatchString(answer.Message()):
		return nodekit.ExecResult{}, timedOut
	case answer.Code() == codes.DeadlineExceeded && callerCounts:
		return nodekit.ExecResult{}, timedOut
	case isUnanswered(answer):
		return nodekit.ExecResult{}, fmt.Errorf("%w: %s", nodekit.ErrRuntimeUnavailable, answer.Message())
	default:
		return nodekit.ExecResult{}, plain(err)
	}
}

// isUnanswered reports whether a call failed because the runtime is down or hangs.
func isUnanswered(answer *grpcstatus.Status) bool {
	switch answer.Code() {
	case codes.Unavailable, codes.Canceled, codes.DeadlineExceeded:
		return true
	default:
		return interrupted.MatchString(answer.Message())
	}
}
