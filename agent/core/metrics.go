package core

import (
	"github.com/nodekit/nodekit/node/config"
	"github.com/nodekit/nodekit/node/metrics"
	"github.com/nodekit/nodekit/pod/allocation"
)

// serveMetrics serves the kubelet's series that any node has.
func (b *Builder) serveMetrics() {
	b.Server.Register("/metrics",
		b.Metrics,
		metrics.BuildInfo(b.opts.KubeletVersion),
		metrics.FeatureGates(config.Stages(), b.Config.Enabled),
		metrics.Startup(b.Node.Startup),
		metrics.Allocation(b.countAllocations),
	)
	if b.Config.RotateCertificates {
		b.Server.Register("/metrics", metrics.ClientCertificate(b.apiClient.Certificate))
	}
}

// countAllocations asks whichever hook admits and resizes pods in the end.
func (b *Builder) countAllocations() (preempted, infeasible, grantedLate map[string]uint64) {
	hook, ok := b.Hook(AllocationHook).(interface{ Counts() allocation.Counts })
	if !ok {
		return nil, nil, nil
	}
	counts := hook.Counts()
	return counts.Preempted, counts.Infeasible, counts.GrantedLate
}
