package criruntime

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
)

// Exec implements [nodekit.Execer].
func (r *Runtime) Exec(ctx context.Context, id nodekit.ContainerID, command []string) (nodekit.ExecResult, error) {
	request := &runtimeapi.ExecSyncRequest{ContainerId: id.ID, Cmd: command}
	if deadline, ok := ctx.Deadline(); ok {
		request.Timeout = max(wholeSeconds(time.Until(deadline)), 1)
	}
	response, err := r.cri.ExecSync(ctx, request)
	// The runtime's clock may run out a moment before ours.
	if err != nil && (errors.Is(ctx.Err(), context.DeadlineExceeded) || grpcstatus.Code(err) == codes.DeadlineExceeded ||
		deadlineNear(ctx)) {
		return nodekit.ExecResult{}, fmt.Errorf("command %q timed out: %w", command, context.DeadlineExceeded)
	}
	if err != nil {
		return nodekit.ExecResult{}, plain(err)
	}
	return nodekit.ExecResult{ExitCode: response.ExitCode, Output: append(response.Stdout, response.Stderr...)}, nil
}

func deadlineNear(ctx context.Context) bool {
	deadline, ok := ctx.Deadline()
	return ok && time.Until(deadline) < 5*time.Millisecond
}
