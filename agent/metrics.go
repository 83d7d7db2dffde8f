package agent

import (
	"cmp"
	"context"
	"strconv"

	"k8s.io/client-go/rest"

	"github.com/nodekit/nodekit/node/apiclient"
	"github.com/nodekit/nodekit/node/metrics"
	"github.com/nodekit/nodekit/topologymanager"
)

// addMetrics serves the kubelet's series that are read from this package's parts.
func (b *Builder) addMetrics(context.Context) error {
	cfg := b.Config
	placement := metrics.Placement{CPUs: b.CPUs.Usage, InOneCache: b.CPUs.PinnedInOneCache, Memory: b.Memory.PinnedContainers}
	placement.WholeCores, _ = strconv.ParseBool(cfg.CPUManagerPolicyOptions["full-pcpus-only"]) // It is false if it is unset.
	if cfg.TopologyManagerPolicy == string(topologymanager.SingleNUMANode) {
		placement.SingleNUMAScope = cmp.Or(cfg.TopologyManagerScope, string(topologymanager.ContainerScope))
	}
	b.Server.Register("/metrics",
		b.Metrics.Placement(placement),
		metrics.CgroupVersion(b.Cgroups.IsV2()),
		metrics.Volumes(b.countVolumes, b.countCSIVolumes),
		metrics.Claims(b.claims.CountClaims),
		metrics.ImageRemovals(b.countImageRemovals),
		metrics.Logs(cfg.PodLogsDir, b.Pods.All),
	)
	return nil
}

// timed has a client's waits for its rate limit counted.
func (b *Builder) timed(client rest.Interface) rest.Interface {
	return apiclient.TimeRateLimit(client, b.Metrics.RateLimitPassed)
}

// countVolumes asks whichever hook looks after volumes in the end.
func (b *Builder) countVolumes() (wanted, setUp map[string]int) {
	type counter interface {
		CountVolumes() (wanted, setUp map[string]int)
	}
	if volumes, ok := b.Hook(VolumeHook).(counter); ok {
		return volumes.CountVolumes()
	}
	return nil, nil
}

func (b *Builder) countCSIVolumes() (wanted, setUp map[string]int) {
	if b.CSI == nil {
		return nil, nil
	}
	return b.CSI.CountVolumes()
}

// countImageRemovals asks whichever hook looks after images in the end.
func (b *Builder) countImageRemovals() map[string]uint64 {
	if images, ok := b.Hook(ImageHook).(interface{ Removals() map[string]uint64 }); ok {
		return images.Removals()
	}
	return nil
}
