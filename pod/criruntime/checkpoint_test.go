package criruntime_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/pod/criruntime"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// checkpointingClient gives the fake runtime checkpoints.
type checkpointingClient struct {
	criruntime.Client
	runtimeapi.RuntimeServiceClient
	checkpoint func(context.Context, *runtimeapi.CheckpointContainerRequest) error
}

func (c *checkpointingClient) RuntimeService() runtimeapi.RuntimeServiceClient { return c }

func (c *checkpointingClient) CheckpointContainer(ctx context.Context, request *runtimeapi.CheckpointContainerRequest, _ ...grpc.CallOption) (*runtimeapi.CheckpointContainerResponse, error) {
	return &runtimeapi.CheckpointContainerResponse{}, c.checkpoint(ctx, request)
}

func TestEachCheckpointHasAnArchiveOfItsOwn(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		pod := newPod("web", v1.RestartPolicyNever)
		r.start(pod)
		id, _ := nodekit.ParseContainerID(r.main(pod).ContainerID)
		client := &checkpointingClient{Client: r.cri.Client(), RuntimeServiceClient: r.cri.Client().RuntimeService()}
		runtime, err := criruntime.New(client, r.opts)
		r.must(err)
		ctx, leave := context.WithCancel(r.Context())
		defer leave()
		checkpoint := func(timeout time.Duration) (string, error) {
			return runtime.CheckpointContainer(ctx, nodekit.PodRef{UID: pod.UID, Namespace: "ns", Name: "web"}, "main", timeout)
		}
		archive := func(later time.Duration) string {
			return filepath.Join(r.opts.RootDir, "checkpoints", "checkpoint-web_ns-main-"+time.Now().Add(later).Format(time.RFC3339)+".tar")
		}

		// A second checkpoint begins before the first has written anything.
		var timeouts []int64
		client.checkpoint = func(_ context.Context, request *runtimeapi.CheckpointContainerRequest) error {
			check.Equal(r, "the container", request.ContainerId, id.ID)
			if timeouts = append(timeouts, request.Timeout); len(timeouts) == 1 {
				second, err := checkpoint(time.Hour)
				r.must(err)
				check.Equal(r, "the second archive", second, archive(time.Second))
			}
			return os.WriteFile(request.Location, nil, 0o600)
		}
		first, err := checkpoint(0)
		r.must(err)
		check.Equal(r, "the first archive", first, archive(0))
		check.Equal(r, "timeouts", timeouts, []int64{120, 3600})
		dir, err := os.Stat(filepath.Dir(first))
		r.must(err)
		check.Equal(r, "the directory's mode", dir.Mode().Perm(), 0o700)

		full := errors.New("disk full")
		client.checkpoint = func(_ context.Context, request *runtimeapi.CheckpointContainerRequest) error {
			return errors.Join(os.WriteFile(request.Location, nil, 0o600), full)
		}
		if _, err := checkpoint(0); !errors.Is(err, full) {
			r.Errorf("got %v, want the runtime's error", err)
		}
		check.Equal(r, "archives after a failure", len(r.files("root/checkpoints/*")), 2)

		client.checkpoint = func(call context.Context, request *runtimeapi.CheckpointContainerRequest) error {
			leave()
			if call.Err() != nil {
				r.Errorf("the runtime's call ended with the client's")
			}
			return os.WriteFile(request.Location, nil, 0o600)
		}
		if _, err := checkpoint(0); !errors.Is(err, context.Canceled) {
			r.Errorf("got %v, want the context's error", err)
		}
		check.Equal(r, "archives after the client left", len(r.files("root/checkpoints/*")), 2)
	})
}
