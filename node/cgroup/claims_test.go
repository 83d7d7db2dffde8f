package cgroup

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

// claim gives the pod amounts through a claim that the named containers share.
func claim(pod *v1.Pod, amounts string, containers ...string) *v1.NodeAllocatableResourceClaimStatus {
	status := v1.NodeAllocatableResourceClaimStatus{ResourceClaimName: "claim", Containers: containers}
	for name, amount := range list(amounts) {
		status.Mapping = append(status.Mapping, v1.NodeAllocatableMappedResources{Name: name, Quantity: &amount})
	}
	pod.Status.NodeAllocatableResourceClaimStatuses = []v1.NodeAllocatableResourceClaimStatus{status}
	return &pod.Status.NodeAllocatableResourceClaimStatuses[0]
}

func named(name string, c v1.Container) v1.Container {
	c.Name = name
	return c
}

func TestClaimsRaiseThePodAndItsContainersLimits(t *testing.T) {
	limited := sized("cpu=1,memory=10Mi", "cpu=2,memory=20Mi")
	for name, test := range map[string]struct {
		// Containers a and b share the claim, and c has no part in it.
		each      v1.Container
		podLevel  *v1.ResourceRequirements
		pod, a, c [3]int64
	}{
		"limited":     {each: limited, pod: [3]int64{7168, 1000000, 172 * mi}, a: [3]int64{1024, 600000, 131 * mi}, c: [3]int64{1024, 200000, 20 * mi}},
		"unlimited":   {each: sized("cpu=1", ""), pod: [3]int64{7168, 0, 0}, a: [3]int64{1024, 0, 0}, c: [3]int64{1024, 0, 0}},
		"best effort": {pod: [3]int64{4096, 0, 0}, a: [3]int64{2, 0, 0}, c: [3]int64{2, 0, 0}},
		"pod-level resources already count them": {
			each: sized("cpu=100m", "cpu=2"), podLevel: new(sized("cpu=5", "cpu=5,memory=1Gi").Resources),
			pod: [3]int64{5120, 500000, gi}, a: [3]int64{102, 500000, gi}, c: [3]int64{102, 200000, gi},
		},
	} {
		m, _ := start(t, v2Host, Options{})
		pod := podOf("p", named("a", test.each), named("b", test.each), named("c", test.each))
		pod.Spec.Resources = test.podLevel
		claim(pod, "cpu=4,memory=100Mi", "a", "b").Overhead = []v1.NodeAllocatableOverheadResources{
			{Name: v1.ResourceMemory, PerPod: new(resource.MustParse("10Mi")), PerContainer: new(resource.MustParse("1Mi"))},
		}
		got := [3][3]int64{
			brief(m.podValues(pod)), brief(configure(t, m, pod, &pod.Spec.Containers[0])), brief(configure(t, m, pod, &pod.Spec.Containers[2])),
		}
		if want := [3][3]int64{test.pod, test.a, test.c}; got != want {
			t.Errorf("%s: the pod, a and c have %v, want %v", name, got, want)
		}
	}
}

func TestClaimedHugePagesNeedNoLimit(t *testing.T) {
	m, k := start(t, v2Host, Options{})
	pod := podOf("p", named("a", v1.Container{}))
	claim(pod, "hugepages-2Mi=8Mi", "a")
	prepare(t, m, pod)
	own, whole := configure(t, m, pod, &pod.Spec.Containers[0]).HugePageLimits, k.cgroups[m.PodPath(pod)].hugePages
	if own["2MB"] != 8*mi || whole["2MB"] != 8*mi {
		t.Errorf("the container has %v, and the pod %v", own, whole)
	}
}

func TestClaimsCountTowardsTheBurstableClass(t *testing.T) {
	m, k := start(t, v1Host, Options{})
	pod := podOf("p", sized("cpu=1", ""))
	claim(pod, "cpu=2")
	prepare(t, m, pod)
	k.expect(t, m.QOSPath(v1.PodQOSBurstable), 3072, unlimited, unlimited)
}
