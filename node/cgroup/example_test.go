package cgroup_test

import (
	"fmt"
	"log"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/node/cgroup"
)

// Paths can be had without root, since only Setup and the hooks write.
func Example() {
	amounts := func(cpu, memory string) v1.ResourceList {
		return v1.ResourceList{v1.ResourceCPU: resource.MustParse(cpu), v1.ResourceMemory: resource.MustParse(memory)}
	}
	cgroups, err := cgroup.New(amounts("8", "32Gi"), cgroup.Options{
		System: cgroup.Reservation{Resources: amounts("500m", "1Gi")},
	})
	if err != nil {
		log.Fatal(err)
	}

	pod := &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{UID: "1234"},
		Spec: v1.PodSpec{
			Containers: []v1.Container{{
				Resources: v1.ResourceRequirements{Requests: amounts("250m", "64Mi"), Limits: amounts("500m", "96Mi")},
			}},
		},
	}
	fmt.Println(cgroups.NodePath())
	fmt.Println(cgroups.QOSPath(v1.PodQOSBurstable))
	fmt.Println(cgroups.PodPath(pod))
	// Output:
	// /kubepods
	// /kubepods/burstable
	// /kubepods/burstable/pod1234
}
