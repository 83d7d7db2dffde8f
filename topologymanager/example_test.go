package topologymanager_test

import (
	"context"
	"fmt"
	"log"
	"testing/fstest"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/topologymanager"
)

const fpga = "example.com/fpga"

// cards is a vendor's hook. Each NUMA node has two of its cards, of which this many are free.
type cards []int64

func (c cards) NUMAHints(_ context.Context, args nodekit.NUMAArgs) ([]nodekit.NUMAHint, error) {
	// Under the scope pod, args.Container is nil and the hint is for the whole pod.
	var need nodekit.NUMANeed
	for _, container := range args.Pod.Spec.Containers {
		need.Amount += container.Resources.Limits.Name(fpga, resource.DecimalSI).Value()
	}
	if need.Amount == 0 {
		return nil, nil
	}
	for id, free := range c {
		need.Supply = append(need.Supply, nodekit.NUMASupply{Nodes: nodekit.NUMANode(id), Free: free, Total: 2})
	}
	return []nodekit.NUMAHint{{Resource: fpga, Needs: []nodekit.NUMANeed{need}}}, nil
}

// A vendor's hook gives hints, and learns which NUMA node to take its cards from.
func Example() {
	free := cards{1, 2}
	topology, err := topologymanager.New(topologymanager.Config{Policy: "single-numa-node", Scope: "pod"}, topologymanager.Options{
		Hinters: func() []nodekit.NUMAHinter { return []nodekit.NUMAHinter{free} },
		// Leave Sysfs out to use the real machine.
		Sysfs: fstest.MapFS{"devices/system/node/node0/cpulist": {}, "devices/system/node/node1/cpulist": {}},
	})
	if err != nil {
		log.Fatal(err)
	}
	limits := v1.ResourceList{fpga: resource.MustParse("2")}
	spec := v1.PodSpec{Containers: []v1.Container{{Name: "app", Resources: v1.ResourceRequirements{Limits: limits}}}}

	first := &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "first"}, Spec: spec}
	if err := topology.AdmitPod(context.Background(), nodekit.AdmitArgs{Pod: first}); err != nil {
		log.Fatal(err)
	}
	// The hook would do this in its own AdmitPod.
	for id := range topology.Affinity(first.UID, "app").Nodes.All() {
		fmt.Println("taking the cards of node", id)
		free[id] -= 2
	}

	second := &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "second"}, Spec: spec}
	fmt.Println(topology.AdmitPod(context.Background(), nodekit.AdmitArgs{Pod: second}))
	// Output:
	// taking the cards of node 1
	// Resources cannot be allocated with Topology locality: under the policy single-numa-node, no NUMA nodes suit all that the pod asks for. example.com/fpga: 2 fits on no set of nodes (free: 1 on node 0)
}
