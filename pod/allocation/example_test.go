package allocation_test

import (
	"context"
	"fmt"
	"log"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/allocation"
	"github.com/nodekit/nodekit/pod/lifecycle"
)

func Example() {
	node := &v1.Node{Status: v1.NodeStatus{Allocatable: v1.ResourceList{"cpu": resource.MustParse("2"), "pods": resource.MustParse("110")}}}
	manager, err := allocation.New(func() *v1.Node { return node }, new(lifecycle.Control), allocation.Options{})
	if err != nil {
		log.Fatal(err)
	}

	first := &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{{
		Resources: v1.ResourceRequirements{Requests: v1.ResourceList{"cpu": resource.MustParse("1500m")}},
	}}}}
	second := first.DeepCopy()
	first.UID, second.UID = "1", "2"
	fmt.Println(manager.AdmitPod(context.Background(), nodekit.AdmitArgs{Pod: first}))
	fmt.Println(manager.AdmitPod(context.Background(), nodekit.AdmitArgs{Pod: second}))
	// Output:
	// <nil>
	// Node didn't have enough resource: cpu, requested: 1500, used: 1500, capacity: 2000
}
