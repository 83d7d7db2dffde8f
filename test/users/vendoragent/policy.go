package main

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/cpuset"

	"github.com/nodekit/nodekit/cpumanager"
)

// unlessStatic leaves a node that asks for the static policy with it.
func unlessStatic(configured cpumanager.Policy) cpumanager.Policy {
	if configured.Name() == "static" {
		return configured
	}
	return byAnnotation{}
}

// byAnnotation is a CPU policy. It gives a CPU to the container that a pod's
// annotation names, whatever the pod's QoS class.
type byAnnotation struct{}

func (byAnnotation) Name() string { return "example.com/by-annotation" }

// Pools keeps the first CPU for sharing.
func (byAnnotation) Pools(topology *cpumanager.Topology) (cpumanager.Pools, error) {
	online := topology.Online()
	return cpumanager.Pools{Shared: online, Assignable: cpuset.New(online.List()[1:]...)}, nil
}

func (byAnnotation) Demand(pod *v1.Pod, container *v1.Container) int {
	if pod.Annotations["example.com/pin"] == container.Name {
		return 1
	}
	return 0
}

// Pick hands out the highest CPUs first.
func (byAnnotation) Pick(request cpumanager.Request) (cpuset.CPUSet, error) {
	free := request.Free.List()
	return cpuset.New(free[len(free)-request.Count:]...), nil
}
