package eviction

import (
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/nodekit/nodekit/internal/podspec"
)

// sizeLimit is nil for an emptyDir in memory, whose limit the kernel enforces.
func sizeLimit(volume v1.Volume) *resource.Quantity {
	if dir := volume.EmptyDir; dir != nil && dir.Medium == v1.StorageMediumDefault {
		return dir.SizeLimit
	}
	return nil
}

func isLimit(limit *resource.Quantity) bool { return limit != nil && limit.Sign() > 0 }

func hasStorageLimit(pod *v1.Pod) bool {
	for c := range podspec.All(pod) {
		if isLimit(c.Resources.Limits.StorageEphemeral()) {
			return true
		}
	}
	return slices.ContainsFunc(pod.Spec.Volumes, func(v v1.Volume) bool { return isLimit(sizeLimit(v)) })
}

// breachedLimit says, in the kubelet's words, which storage limit a pod exceeds.
// The kind is the label for the metric, and empty if there is none.
func breachedLimit(pod *v1.Pod, stats statsapi.PodStats) (kind, message string) {
	exceeds := func(limit *resource.Quantity, parts ...*statsapi.FsStats) bool {
		var sum int64
		for _, part := range parts {
			sum += used(part, v1.ResourceEphemeralStorage)
		}
		return isLimit(limit) && limit.CmpInt64(sum) < 0
	}
	for _, volume := range pod.Spec.Volumes {
		i := slices.IndexFunc(stats.VolumeStats, func(v statsapi.VolumeStats) bool { return v.Name == volume.Name })
		if limit := sizeLimit(volume); i >= 0 && exceeds(limit, &stats.VolumeStats[i].FsStats) {
			return "emptydirfs.limit", fmt.Sprintf("Usage of EmptyDir volume %q exceeds the limit %q.", volume.Name, limit)
		}
	}
	limits := podspec.PodLimits(pod)
	if limit := limits.StorageEphemeral(); exceeds(limit, stats.EphemeralStorage) {
		return "ephemeralpodfs.limit", fmt.Sprintf("Pod ephemeral local storage usage exceeds the total limit of containers %s.", limit)
	}
	for _, measured := range stats.Containers {
		if c, ok := podspec.Find(pod, measured.Name); ok {
			own := podspec.Limits(pod, c.Container)
			if limit := own.StorageEphemeral(); exceeds(limit, measured.Rootfs, measured.Logs) {
				return "ephemeralcontainerfs.limit", fmt.Sprintf("Container %s exceeded its local ephemeral storage limit %q.", c.Name, limit)
			}
		}
	}
	return "", ""
}
