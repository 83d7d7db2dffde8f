package nodekit_test

import (
	"fmt"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/nodekit/nodekit"
)

func ExampleParseContainerID() {
	id, ok := nodekit.ParseContainerID("containerd://4f2a")
	fmt.Println(id.Runtime, id.ID, ok)
	_, ok = nodekit.ParseContainerID("4f2a")
	fmt.Println(ok)
	// Output:
	// containerd 4f2a true
	// false
}

func TestQOSClass(t *testing.T) {
	both := v1.ResourceList{v1.ResourceCPU: resource.MustParse("1"), v1.ResourceMemory: resource.MustParse("1Gi")}
	storage := v1.ResourceList{v1.ResourceEphemeralStorage: resource.MustParse("1Gi"), v1.ResourceCPU: resource.MustParse("0")}
	cpu := v1.ResourceList{v1.ResourceCPU: resource.MustParse("1000m")}
	asks := func(lists ...v1.ResourceList) (containers []v1.Container) {
		for _, list := range lists {
			containers = append(containers, v1.Container{Resources: v1.ResourceRequirements{Requests: list, Limits: list}})
		}
		return containers
	}
	for name, test := range map[string]struct {
		spec v1.PodSpec
		want v1.PodQOSClass
	}{
		"nothing that counts": {v1.PodSpec{Containers: asks(nil, storage)}, v1.PodQOSBestEffort},
		"all limited":         {v1.PodSpec{InitContainers: asks(both), Containers: asks(both, both)}, v1.PodQOSGuaranteed},
		"no memory limit":     {v1.PodSpec{Containers: asks(cpu)}, v1.PodQOSBurstable},
		"bare init container": {v1.PodSpec{InitContainers: asks(nil), Containers: asks(both)}, v1.PodQOSBurstable},
		"pod level":           {v1.PodSpec{Resources: &asks(both)[0].Resources, Containers: asks(nil, cpu)}, v1.PodQOSGuaranteed},
	} {
		if got := nodekit.QOSClass(&v1.Pod{Spec: test.spec}); got != test.want {
			t.Errorf("%s: got %s, want %s", name, got, test.want)
		}
	}
}
