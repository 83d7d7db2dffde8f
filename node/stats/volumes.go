package stats

import (
	"context"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

var claimLabels = []string{"namespace", "persistentvolumeclaim"}

type claimUsage map[statsapi.PVCReference]*statsapi.FsStats

// VolumeMetrics returns the series kubelet_volume_stats_*, for the claims among [Options.Volumes].
func (p *Provider) VolumeMetrics() prometheus.Collector {
	c := &collector[claimUsage]{measure: func() (claimUsage, error) { return p.claimUsage(), nil }}
	gauge := func(name, help string, value func(*statsapi.FsStats) *uint64) {
		c.add(newFamily(gaugeKind, "kubelet_volume_stats_"+name, help, claimLabels...), func(p *page, claims claimUsage) {
			for claim, usage := range claims {
				p.add(labels{}, figureOf(value(usage)).untimed(), claim.Namespace, claim.Name)
			}
		})
	}
	gauge("capacity_bytes", "The size of the volume.", func(s *statsapi.FsStats) *uint64 { return s.CapacityBytes })
	gauge("available_bytes", "The bytes that are free in the volume.", func(s *statsapi.FsStats) *uint64 { return s.AvailableBytes })
	gauge("used_bytes", "The bytes that are used in the volume.", func(s *statsapi.FsStats) *uint64 { return s.UsedBytes })
	gauge("inodes", "The most inodes that the volume can have.", func(s *statsapi.FsStats) *uint64 { return s.Inodes })
	gauge("inodes_free", "The inodes that are free in the volume.", func(s *statsapi.FsStats) *uint64 { return s.InodesFree })
	gauge("inodes_used", "The inodes that are used in the volume.", func(s *statsapi.FsStats) *uint64 { return s.InodesUsed })
	return c
}

func (p *Provider) claimUsage() claimUsage {
	claims := claimUsage{} // Pods may share one.
	for _, volumes := range p.opts.Volumes(context.Background()) {
		for _, volume := range volumes {
			if volume.PVCRef != nil {
				claims[*volume.PVCRef] = &volume.FsStats
			}
		}
	}
	return claims
}

// VolumeHealthMetrics returns the series kubelet_volume_stats_health_status_abnormal, for the
// claims that abnormal returns at each scrape. Package csi's Manager.AbnormalClaims fits.
func VolumeHealthMetrics(abnormal func() map[types.NamespacedName]bool) prometheus.Collector {
	type health = map[types.NamespacedName]bool
	c := &collector[health]{measure: func() (health, error) { return abnormal(), nil }}
	const help = "1 if the volume has an adverse condition, and else 0."
	c.add(newFamily(gaugeKind, "kubelet_volume_stats_health_status_abnormal", help, claimLabels...), func(p *page, claims health) {
		for claim, isAbnormal := range claims {
			p.add(labels{}, oneIf(isAbnormal), claim.Namespace, claim.Name)
		}
	})
	return c
}
