package csi

import (
	"testing"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

func TestMeasure(t *testing.T) {
	type row struct {
		usage   []*csiapi.VolumeUsage
		answer  codes.Code
		unable  bool
		want    *statsapi.FsStats
		wantErr string
	}
	usage := []*csiapi.VolumeUsage{
		{Unit: csiapi.VolumeUsage_BYTES, Total: 9, Available: 5, Used: 4},
		{Unit: csiapi.VolumeUsage_INODES, Total: 3, Available: 2, Used: 1},
		{Unit: csiapi.VolumeUsage_UNKNOWN, Total: 7},
	}
	n := func(n uint64) *uint64 { return &n }
	forEach(t, map[string]row{
		"whole":         {usage: usage, want: &statsapi.FsStats{CapacityBytes: n(9), AvailableBytes: n(5), UsedBytes: n(4), Inodes: n(3), InodesFree: n(2), InodesUsed: n(1)}},
		"no capability": {usage: usage, unable: true},
		"empty":         {},
		"negative":      {usage: []*csiapi.VolumeUsage{{Unit: csiapi.VolumeUsage_BYTES, Used: -1}}, wantErr: "negative"},
		"hang":          {answer: codes.DeadlineExceeded, wantErr: "NodeGetVolumeStats of CSI driver"},
	}, func(b *bed, c row) {
		if !c.unable {
			b.driver.offer(csiapi.NodeServiceCapability_RPC_GET_VOLUME_STATS)
		}
		b.driver.usage = c.usage
		b.driver.answer(getStats, c.answer)
		b.start()
		name := b.mustPublish(newPod("a"), b.newPV("disk", v1.ReadWriteOnce)).Name
		got, err := b.Measure(b.Context(), "a", name)
		if c.wantErr != "" {
			b.wantError(err, c.wantErr)
		} else {
			b.must(err)
		}
		if got != nil {
			got.Time = metav1.Time{}
		}
		b.equal("stats", got, c.want)

		b.mustUnpublish("a")
		got, err = b.Measure(b.Context(), "a", name)
		b.must(err)
		b.equal("there are stats of a pod that has left", got != nil, false)
	})
}
