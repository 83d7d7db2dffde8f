package criclient

import (
	"context"
	"fmt"
	"time"

	"github.com/go-logr/logr"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// WaitUntilUp returns once the runtime answers, or with ctx's error. At boot an
// agent often starts first. It fails at once if what listens is no CRI runtime,
// such as a containerd whose cri plugin is disabled.
func (c *Client) WaitUntilUp(ctx context.Context) error {
	for first := true; ; first = false {
		_, err := c.runtime.Version(ctx, &runtimeapi.VersionRequest{})
		switch code := status.Code(err); {
		case err == nil:
			return nil
		case ctx.Err() != nil:
			return ctx.Err()
		// While it recovers its state, containerd 1.6 answers Unknown.
		case code != codes.Unavailable && code != codes.DeadlineExceeded && code != codes.Unknown:
			return fmt.Errorf("the runtime does not serve CRI v1: %w", err)
		case first:
			logr.FromContextOrDiscard(ctx).Info("Waiting for the container runtime", "reason", status.Convert(err).Message())
		}
		select {
		case <-ctx.Done():
		case <-time.After(minRetryDelay):
		}
	}
}
