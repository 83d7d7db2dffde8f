package criclient

import (
	"cmp"
	"context"
	"fmt"

	"github.com/go-logr/logr"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/internal/background"
)

// WaitUntilUp returns once the runtime answers. At boot an agent often starts first.
// If ctx ends, the error wraps ctx's, and says why the runtime could not be reached.
// It fails at once if what listens is no CRI runtime, such as a containerd whose cri
// plugin is disabled.
func (c *Client) WaitUntilUp(ctx context.Context) error {
	endpoint := c.runtimeConn.endpoint
	var reason string
	for ctx.Err() == nil {
		_, err := c.runtime.Version(ctx, &runtimeapi.VersionRequest{})
		if err == nil {
			return nil
		}
		if ctx.Err() != nil {
			break
		}
		// While it recovers its state, containerd 1.6 answers Unknown.
		if code := status.Code(err); code != codes.Unavailable && code != codes.DeadlineExceeded && code != codes.Unknown {
			return fmt.Errorf("the runtime at %s does not serve CRI v1: %w", endpoint, err)
		}
		message := status.Convert(err).Message()
		if reason == "" {
			logr.FromContextOrDiscard(ctx).Info("Waiting for the container runtime", "endpoint", endpoint, "reason", message)
		}
		reason = message
		_ = background.Sleep(ctx, minRetryDelay)
	}
	return fmt.Errorf("waiting for the runtime at %s: %w: %s", endpoint, ctx.Err(), cmp.Or(reason, "it gave no answer"))
}
