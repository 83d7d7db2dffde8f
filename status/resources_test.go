package status_test

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/nodekit/nodekit/status"
)

func TestClaimsShowInAContainersLimitsOnly(t *testing.T) {
	pod := newPod(v1.RestartPolicyAlways, "app")
	own := v1.ResourceList{v1.ResourceMemory: resource.MustParse("1Gi")}
	pod.Spec.Containers[0].Resources = v1.ResourceRequirements{Requests: own, Limits: own}
	pod.Status.NodeAllocatableResourceClaimStatuses = []v1.NodeAllocatableResourceClaimStatus{{
		Containers: []string{"app"},
		Mapping:    []v1.NodeAllocatableMappedResources{{Name: v1.ResourceMemory, Quantity: new(resource.MustParse("2Gi"))}},
	}}
	s := status.Compute(status.Input{Pod: pod, State: sandboxed(exited("app", 0, 1)), Now: epoch}).ContainerStatuses[0]
	got := [3]string{s.AllocatedResources.Memory().String(), s.Resources.Requests.Memory().String(), s.Resources.Limits.Memory().String()}
	if want := [3]string{"1Gi", "1Gi", "3Gi"}; got != want {
		t.Errorf("the allocation, request and limit are %v, want %v", got, want)
	}
}
