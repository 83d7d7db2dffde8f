package cpumanager_test

import (
	"context"
	"fmt"
	"log"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/cpuset"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/cpumanager"
)

// runtime has one container running, and prints what is done to it.
type runtime struct{}

func (runtime) LiveContainers(context.Context) ([]nodekit.LiveContainer, error) {
	return []nodekit.LiveContainer{{PodUID: "web", Name: "main", ID: nodekit.ContainerID{Runtime: "demo", ID: "web"}}}, nil
}

func (runtime) UpdateContainer(_ context.Context, id nodekit.ContainerID, values nodekit.CgroupValues) error {
	fmt.Println(id.ID, "moves to", values.CPUs)
	return nil
}

// fourCores stands in for /sys. Its cores have two threads each.
func fourCores() (*cpumanager.Topology, error) {
	var cpus []cpumanager.CPU
	for id := range 8 {
		cpus = append(cpus, cpumanager.CPU{ID: id, Core: id % 4})
	}
	return cpumanager.NewTopology(cpus)
}

func guaranteedPod(name, cpu string) *v1.Pod {
	amounts := v1.ResourceList{v1.ResourceCPU: resource.MustParse(cpu), v1.ResourceMemory: resource.MustParse("1Gi")}
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name)},
		Spec:       v1.PodSpec{Containers: []v1.Container{{Name: "main", Resources: v1.ResourceRequirements{Requests: amounts, Limits: amounts}}}},
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// These are the calls that package pod/lifecycle makes of its hooks.
func Example() {
	policy, err := cpumanager.NewPolicy(cpumanager.PolicyConfig{Name: "static", ReservedMilliCPU: 2000})
	check(err)
	manager, err := cpumanager.New(policy, runtime{}, cpumanager.Options{Topology: fourCores})
	check(err)

	ctx, pod := context.Background(), guaranteedPod("db", "4")
	container := &pod.Spec.Containers[0]
	var values nodekit.CgroupValues
	check(manager.AdmitPod(ctx, nodekit.AdmitArgs{Pod: pod}))
	check(manager.ConfigureCgroup(ctx, nodekit.CgroupArgs{Pod: pod, Container: container, Values: &values}))
	check(manager.BeforeContainerStart(ctx, nodekit.StartArgs{Pod: pod, Container: container, ID: nodekit.ContainerID{Runtime: "demo", ID: "db"}}))
	fmt.Println("db starts on", values.CPUs)

	fmt.Println(manager.AdmitPod(ctx, nodekit.AdmitArgs{Pod: guaranteedPod("cache", "3")}))
	// Output:
	// web moves to 0,3-4,7
	// db starts on 1-2,5-6
	// spec.containers[0] (main) asks for 3 CPUs of its own, but too few are free. Free: 2 CPUs (3,7)
}

// isolating hands out only CPUs that the kernel keeps its own work off, and lets no
// other container use them.
type isolating struct {
	cpumanager.Policy
	isolated cpuset.CPUSet
}

func (isolating) Name() string { return "example.com/isolating" }

func (p isolating) Pools(topology *cpumanager.Topology) (cpumanager.Pools, error) {
	return cpumanager.Pools{Shared: topology.Online().Difference(p.isolated), Assignable: p.isolated}, nil
}

// A policy can embed the static one, and change only some of its decisions.
func ExamplePolicy() {
	static, err := cpumanager.NewPolicy(cpumanager.PolicyConfig{Name: "static", ReservedMilliCPU: 1})
	check(err)
	manager, err := cpumanager.New(isolating{static, cpuset.New(2, 3, 6, 7)}, runtime{}, cpumanager.Options{Topology: fourCores})
	check(err)

	for _, pod := range []*v1.Pod{guaranteedPod("router", "2"), guaranteedPod("exporter", "100m")} {
		var values nodekit.CgroupValues
		check(manager.AdmitPod(context.Background(), nodekit.AdmitArgs{Pod: pod}))
		check(manager.ConfigureCgroup(context.Background(), nodekit.CgroupArgs{Pod: pod, Container: &pod.Spec.Containers[0], Values: &values}))
		fmt.Println(pod.Name, values.CPUs)
	}
	// Output:
	// router 2,6
	// exporter 0-1,4-5
}
