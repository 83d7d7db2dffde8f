package criruntime_test

import (
	"context"
	"errors"
	"testing"

	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
)

func TestUpdateSandboxFailsOnlyForARealFault(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		r.start()
		for answer, fails := range map[error]bool{
			grpcstatus.Error(codes.Unimplemented, "unknown method"): false,
			grpcstatus.Error(codes.NotFound, "no such sandbox"):     false,
			errors.New("not implemented yet"):                       false,
			errors.New("a plugin failed"):                           true,
		} {
			remove := critest.Before(r.cri, func(_ context.Context, u *runtimeapi.UpdatePodSandboxResourcesRequest) error {
				if u.PodSandboxId != "id" {
					r.Errorf("the request is for the sandbox %q", u.PodSandboxId)
				}
				return answer
			})
			if err := r.runtime.UpdateSandbox(r.Context(), "id", &nodekit.SandboxOptions{}); (err != nil) != fails {
				r.Errorf("the answer %q gives %v", answer, err)
			}
			remove()
		}
	})
}
