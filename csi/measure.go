package csi

import (
	"context"
	"fmt"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

const getStats step = "NodeGetVolumeStats"

// Measure asks the driver how full a pod's volume is, by the name that Publish gave it. It
// returns nil if the driver can't tell, or the pod does not have the volume at present.
func (m *Manager) Measure(ctx context.Context, pod types.UID, name string) (*statsapi.FsStats, error) {
	var driver session
	var request *csiapi.NodeGetVolumeStatsRequest
	m.change(func() {
		p := m.pods[pod][name]
		if p == nil || p.intent != wanted || p.published != done {
			return
		}
		driver = m.sessionWith(p.volume.driver)
		driver.volume, driver.migrated = name, p.source.migrated
		request = &csiapi.NodeGetVolumeStatsRequest{VolumeId: p.volume.handle, VolumePath: m.paths.target(p.location)}
		if driver.offer().stages && !p.source.inline {
			request.StagingTargetPath = p.volume.stagingPath
		}
	})
	if driver.absence != nil || !driver.has(csiapi.NodeServiceCapability_RPC_GET_VOLUME_STATS) {
		return nil, nil
	}
	var response *csiapi.NodeGetVolumeStatsResponse
	o := driver.call(ctx, getStats, nil, func(ctx context.Context) (err error) {
		response, err = driver.client.NodeGetVolumeStats(ctx, request)
		return err
	})
	if o.err != nil || len(response.GetUsage()) == 0 {
		return nil, o.err
	}

	stats := &statsapi.FsStats{Time: metav1.Now()}
	for _, usage := range response.GetUsage() {
		if min(usage.GetTotal(), usage.GetAvailable(), usage.GetUsed()) < 0 {
			return nil, fmt.Errorf("%s of CSI driver %s gave a negative figure: %v", getStats, driver.name, usage)
		}
		total, available, used := new(uint64(usage.GetTotal())), new(uint64(usage.GetAvailable())), new(uint64(usage.GetUsed()))
		switch usage.GetUnit() {
		case csiapi.VolumeUsage_BYTES:
			stats.CapacityBytes, stats.AvailableBytes, stats.UsedBytes = total, available, used
		case csiapi.VolumeUsage_INODES:
			stats.Inodes, stats.InodesFree, stats.InodesUsed = total, available, used
		default:
		}
	}
	return stats, nil
}
