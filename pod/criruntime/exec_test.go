package criruntime_test

import (
	"context"
	"errors"
	"testing"

	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
)

func TestExecBlamesTheContainerOnlyForItsOwnFaults(t *testing.T) {
	const container, command, runtime, nobody = "the container", "the command's time", "the runtime", "nobody"
	for _, c := range []struct {
		code           codes.Code
		message, blame string
	}{
		{codes.Unknown, `OCI runtime exec failed: exec: "curl": executable file not found in $PATH`, container},
		{codes.Unknown, `unable to start container process: chdir to cwd ("/app") set in config.json failed`, container},
		{codes.DeadlineExceeded, "failed to exec in container: timeout 1s exceeded: context deadline exceeded", command},
		{codes.DeadlineExceeded, "context deadline exceeded", runtime},
		{codes.Unavailable, "connection refused", runtime},
		{codes.Unknown, "failed to exec in container: ttrpc: closed", runtime},
		{codes.Unknown, "server is not initialized yet", runtime},
		{codes.Unknown, "failed to create exec: no space left on device", nobody},
	} {
		withRig(t, critest.Options{}, func(r *rig) {
			pod := newPod("web", v1.RestartPolicyAlways)
			r.start(pod)
			critest.Before(r.cri, func(context.Context, *runtimeapi.ExecSyncRequest) error { return grpcstatus.Error(c.code, c.message) })
			id, _ := nodekit.ParseContainerID(r.main(pod).ContainerID)
			result, err := r.runtime.Exec(r.Context(), id, []string{"curl"})

			blame := nobody
			switch {
			case err == nil && result.ExitCode != 0:
				blame = container
			case errors.Is(err, context.DeadlineExceeded):
				blame = command
			case errors.Is(err, nodekit.ErrRuntimeUnavailable):
				blame = runtime
			}
			if blame != c.blame {
				r.Errorf("%q is blamed on %s, want %s", c.message, blame, c.blame)
			}
		})
	}
}
