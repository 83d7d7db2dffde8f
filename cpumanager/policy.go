package cpumanager

import (
	"fmt"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/cpuset"
)

// Policy decides which containers get which CPUs to themselves. The [Manager]
// does the bookkeeping and checks every answer, so a policy needs no state. Its
// methods must not block, nor call the manager.
//
// To change one decision of the static policy, embed it and override a method.
type Policy interface {
	// Name goes in the state file. A kubelet accepts only its own policy's name there.
	Name() string
	// Pools divides the machine. It is called again when CPUs come or go.
	Pools(topology *Topology) (Pools, error)
	// Demand is the number of exclusive CPUs for an init, sidecar or app container,
	// or 0. It is asked often. If the answer changes with the pod, the container moves.
	Demand(pod *v1.Pod, container *v1.Container) int
	// Pick returns request.Count of request.Free. It is not asked if too few are free.
	// Any error refuses the pod, with a message that it completes: "… asks for 2 CPUs
	// of its own, but <error>". A [*nodekit.RefusalError] also chooses the reason.
	Pick(request Request) (cpuset.CPUSet, error)
}

// Pools say what each CPU may be used for. CPUs that are not online are ignored.
// The zero value leaves containers free to run anywhere.
type Pools struct {
	// Shared, less what has been assigned, is where all other containers run.
	Shared cpuset.CPUSet
	// Assignable may be given to one container.
	Assignable cpuset.CPUSet
}

// Request is the argument of [Policy.Pick].
type Request struct {
	Topology  *Topology
	Pod       *v1.Pod
	Container *v1.Container
	// Count is positive, and at most the size of Free. It is below the container's
	// demand if an init container borrows the rest from its pod.
	Count int
	// Free are the CPUs to choose from. For an init container they may be those of
	// the containers that start after it. If the container has a NUMA affinity, they are
	// on its nodes, unless those are full.
	Free cpuset.CPUSet
}

// PolicyConfig is the part of a KubeletConfiguration that chooses a policy.
type PolicyConfig struct {
	// Name is cpuManagerPolicy: "none", which is the default, or "static".
	Name string
	// Options is cpuManagerPolicyOptions. The package's guide lists them.
	Options map[string]string
	// ReservedCPUs are never assigned. If it is empty, ReservedMilliCPU is rounded up
	// to whole CPUs, which are picked as the kubelet picks them. The static policy
	// needs one of the two.
	ReservedCPUs     cpuset.CPUSet
	ReservedMilliCPU int64
}

// NewPolicy returns one of the kubelet's policies.
func NewPolicy(config PolicyConfig) (Policy, error) {
	switch config.Name {
	case "", none{}.Name():
		if len(config.Options) > 0 {
			return nil, fmt.Errorf("cpuManagerPolicyOptions: the policy %q has no options", none{}.Name())
		}
		return none{}, nil
	case static{}.Name():
		return newStatic(config)
	default:
		return nil, fmt.Errorf(`cpuManagerPolicy: %q is neither "none" nor "static"`, config.Name)
	}
}

// none is the policy that confines nothing.
type none struct{}

func (none) Name() string                        { return "none" }
func (none) Pools(*Topology) (Pools, error)      { return Pools{}, nil }
func (none) Demand(*v1.Pod, *v1.Container) int   { return 0 }
func (none) Pick(Request) (cpuset.CPUSet, error) { return cpuset.New(), nil }
