package criclient

import (
	"cmp"
	"context"
	"fmt"

	"github.com/go-logr/logr"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// A CgroupDriver says who makes cgroups. Its values are those of cgroupDriver
// in the kubelet's configuration.
type CgroupDriver string

const (
	// Cgroupfs writes to the cgroup filesystem directly.
	Cgroupfs CgroupDriver = "cgroupfs"
	// Systemd asks systemd for slices and scopes.
	Systemd CgroupDriver = "systemd"
)

// CgroupDriver returns the driver that the runtime uses, which overrides the
// configured one. If the runtime cannot tell, it returns the configured driver
// and logs a hint to upgrade.
//
// An error should stop start-up: a wrong guess puts containers outside their
// pods' cgroups.
func (c *Client) CgroupDriver(ctx context.Context, configured CgroupDriver) (CgroupDriver, error) {
	response, err := c.runtime.RuntimeConfig(ctx, &runtimeapi.RuntimeConfigRequest{})
	if err != nil && status.Code(err) != codes.Unimplemented {
		return "", fmt.Errorf("asking the runtime for its cgroup driver: %w", cmp.Or(ctx.Err(), err))
	}

	// The enum's zero is SYSTEMD, so silence must not be read through the getters.
	linux := response.GetLinux()
	if linux == nil {
		if configured != Cgroupfs && configured != Systemd {
			return "", fmt.Errorf("the runtime does not report its cgroup driver, and the configured %q is neither %q nor %q", configured, Cgroupfs, Systemd)
		}
		logr.FromContextOrDiscard(ctx).Info("The runtime does not report its cgroup driver, so the configured one is used and must match it; upgrade the runtime to have it detected", "cgroupDriver", configured)
		return configured, nil
	}
	switch driver := linux.GetCgroupDriver(); driver {
	case runtimeapi.CgroupDriver_CGROUPFS:
		return Cgroupfs, nil
	case runtimeapi.CgroupDriver_SYSTEMD:
		return Systemd, nil
	default:
		return "", fmt.Errorf("the runtime reports an unknown cgroup driver, %d", driver)
	}
}
