package eviction

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

func claims(name v1.ResourceName, amount int64) podOption {
	return func(p *v1.Pod) {
		p.Status.NodeAllocatableResourceClaimStatuses = []v1.NodeAllocatableResourceClaimStatus{{
			Containers: []string{"main"},
			Mapping:    []v1.NodeAllocatableMappedResources{{Name: name, Quantity: resource.NewQuantity(amount, resource.BinarySI)}},
		}}
	}
}

func TestClaimedMemoryCountsAsRequested(t *testing.T) {
	pod := newPod("p", requests(v1.ResourceMemory, 10), claims(v1.ResourceMemory, 500))
	equal(t, "the request", weigh(pod, statsapi.PodStats{}, v1.ResourceMemory, contents{}).request, 510)
}

func TestClaimedStorageRaisesTheLimits(t *testing.T) {
	pod := newPod("p", storageLimit(10), claims(v1.ResourceEphemeralStorage, 500))
	for bytes, want := range map[uint64]string{510: "", 511: "ephemeralpodfs.limit"} {
		stats := statsapi.PodStats{EphemeralStorage: takes(bytes), Containers: []statsapi.ContainerStats{{Name: "main", Rootfs: takes(bytes)}}}
		kind, _ := breachedLimit(pod, stats)
		equal(t, "the limit breached", kind, want)
	}
}
