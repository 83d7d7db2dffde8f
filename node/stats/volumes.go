package stats

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// VolumeMetrics returns the series kubelet_volume_stats_*, for the claims among [Options.Volumes].
func (p *Provider) VolumeMetrics() prometheus.Collector {
	c := &volumeCollector{provider: p}
	gauge := func(name, help string) family {
		return c.gauge("kubelet_volume_stats_"+name, help, "namespace", "persistentvolumeclaim")
	}
	c.capacity = gauge("capacity_bytes", "The size of the volume.")
	c.available = gauge("available_bytes", "The bytes that are free in the volume.")
	c.used = gauge("used_bytes", "The bytes that are used in the volume.")
	c.inodes = gauge("inodes", "The most inodes that the volume can have.")
	c.inodesFree = gauge("inodes_free", "The inodes that are free in the volume.")
	c.inodesUsed = gauge("inodes_used", "The inodes that are used in the volume.")
	return c
}

type volumeCollector struct {
	families
	provider                       *Provider
	capacity, available, used      family
	inodes, inodesFree, inodesUsed family
}

func (c *volumeCollector) Collect(metrics chan<- prometheus.Metric) {
	claims := map[statsapi.PVCReference]statsapi.FsStats{} // Pods may share one.
	for _, volumes := range c.provider.opts.Volumes(context.Background()) {
		for _, volume := range volumes {
			if volume.PVCRef != nil {
				claims[*volume.PVCRef] = volume.FsStats
			}
		}
	}
	for claim, usage := range claims {
		collect := func(f family, value *uint64) {
			if value != nil {
				metrics <- f.series(time.Time{}, float64(*value), claim.Namespace, claim.Name)
			}
		}
		collect(c.capacity, usage.CapacityBytes)
		collect(c.available, usage.AvailableBytes)
		collect(c.used, usage.UsedBytes)
		collect(c.inodes, usage.Inodes)
		collect(c.inodesFree, usage.InodesFree)
		collect(c.inodesUsed, usage.InodesUsed)
	}
}

// VolumeHealthMetrics returns the series kubelet_volume_stats_health_status_abnormal, for the
// claims that abnormal returns at each scrape. Package csi's Manager.AbnormalClaims fits.
func VolumeHealthMetrics(abnormal func() map[types.NamespacedName]bool) prometheus.Collector {
	c := &volumeHealthCollector{claims: abnormal}
	c.abnormal = c.gauge("kubelet_volume_stats_health_status_abnormal", "1 if the volume has an adverse condition, and else 0.", "namespace", "persistentvolumeclaim")
	return c
}

type volumeHealthCollector struct {
	families
	claims   func() map[types.NamespacedName]bool
	abnormal family
}

func (c *volumeHealthCollector) Collect(metrics chan<- prometheus.Metric) {
	for claim, isAbnormal := range c.claims() {
		var value float64
		if isAbnormal {
			value = 1
		}
		metrics <- c.abnormal.series(time.Time{}, value, claim.Namespace, claim.Name)
	}
}
