package memorymanager_test

import (
	"context"
	"fmt"
	"log"
	"testing/fstest"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/memorymanager"
)

// Three pods of 3 GiB come to a machine with two NUMA nodes of 4 GiB.
func Example() {
	manager, err := memorymanager.New(memorymanager.Config{
		Policy:         memorymanager.Static,
		ReservedMemory: []v1beta1.MemoryReservation{{NumaNode: 0, Limits: v1.ResourceList{"memory": resource.MustParse("512Mi")}}},
	}, memorymanager.Options{
		// Leave Sysfs out to use the real machine. With a RootDir, also call Run.
		Sysfs: fstest.MapFS{
			"devices/system/node/node0/meminfo": {Data: []byte("Node 0 MemTotal: 4194304 kB")},
			"devices/system/node/node1/meminfo": {Data: []byte("Node 1 MemTotal: 4194304 kB")},
		},
	})
	if err != nil {
		log.Fatal(err)
	}

	ctx := context.Background()
	limits := v1.ResourceList{"cpu": resource.MustParse("1"), "memory": resource.MustParse("3Gi")}
	app := v1.Container{Name: "app", Resources: v1.ResourceRequirements{Requests: limits, Limits: limits}}
	for _, uid := range []types.UID{"a", "b", "c"} {
		pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}, Spec: v1.PodSpec{Containers: []v1.Container{app}}}
		if err := manager.AdmitPod(ctx, nodekit.AdmitArgs{Pod: pod}); err != nil {
			fmt.Println(uid, err)
			continue
		}
		var values nodekit.CgroupValues
		if err := manager.ConfigureCgroup(ctx, nodekit.CgroupArgs{Pod: pod, Container: &app, Values: &values}); err != nil {
			log.Fatal(err)
		}
		fmt.Println(uid, "has cpuset.mems", values.MemoryNodes)
	}
	// Output:
	// a has cpuset.mems 0
	// b has cpuset.mems 1
	// c spec.containers[0] (app) asks for 3Gi of memory, but no NUMA nodes that may serve it together have that free. Free: 512Mi of memory on node 0 (in use), 1Gi of memory on node 1 (in use)
}
