package cpumanager

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"

	v1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"
	"k8s.io/utils/cpuset"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// The options of the static policy.
const (
	optionWholeCores  = "full-pcpus-only"
	optionStrict      = "strict-cpu-reservation"
	optionAlignL3     = "prefer-align-cpus-by-uncorecache"
	optionAcrossNodes = "distribute-cpus-across-numa"
	optionAcrossCores = "distribute-cpus-across-cores"
	optionAlignSocket = "align-by-socket"
)

var conflicts = [][2]string{
	{optionAcrossCores, optionWholeCores},
	{optionAcrossCores, optionAcrossNodes},
	{optionAcrossCores, optionAlignL3},
	{optionAlignL3, optionAcrossNodes},
}

// static is the policy that gives whole CPUs to containers of Guaranteed pods.
type static struct {
	strategy      strategy
	strict        bool
	reserved      cpuset.CPUSet
	reservedCount int
}

func newStatic(config PolicyConfig) (Policy, error) {
	p := static{reserved: config.ReservedCPUs, reservedCount: int((min(config.ReservedMilliCPU, maxCPUs*1000) + 999) / 1000)}
	if p.reserved.IsEmpty() && p.reservedCount <= 0 {
		return nil, errors.New("cpuManagerPolicy: the static policy needs reservedSystemCPUs, or some cpu in kubeReserved or systemReserved")
	}
	switches := map[string]*bool{
		optionWholeCores:  &p.strategy.wholeCores,
		optionStrict:      &p.strict,
		optionAlignL3:     &p.strategy.alignL3,
		optionAcrossNodes: &p.strategy.acrossNodes,
		optionAcrossCores: &p.strategy.acrossCores,
		optionAlignSocket: &p.strategy.alignSocket,
	}
	for _, name := range slices.Sorted(maps.Keys(config.Options)) {
		if switches[name] == nil {
			return nil, fmt.Errorf("cpuManagerPolicyOptions: %q is not one of %q", name, slices.Sorted(maps.Keys(switches)))
		}
		on, err := strconv.ParseBool(config.Options[name])
		if err != nil {
			return nil, fmt.Errorf("cpuManagerPolicyOptions: %s must be true or false, not %q", name, config.Options[name])
		}
		*switches[name] = on
	}
	for _, pair := range conflicts {
		if *switches[pair[0]] && *switches[pair[1]] {
			return nil, fmt.Errorf("cpuManagerPolicyOptions: %s can't be combined with %s", pair[0], pair[1])
		}
	}
	return p, nil
}

func (static) Name() string { return "static" }

func (p static) Pools(t *Topology) (Pools, error) {
	if sockets, nodes := len(t.sockets.members), len(t.nodes.members); p.strategy.alignSocket && sockets > nodes {
		return Pools{}, fmt.Errorf("cpuManagerPolicyOptions: %s does not suit a machine with more sockets (%d) than NUMA nodes (%d)", optionAlignSocket, sockets, nodes)
	}
	reserved := p.reserved
	if reserved.IsEmpty() {
		// A kubelet that takes over must find its own reservation unassigned.
		kubelets := strategy{alignL3: p.strategy.alignL3, acrossNodes: p.strategy.acrossNodes, byID: p.strategy.acrossCores}
		reserved, _ = kubelets.pick(t, t.online, min(p.reservedCount, t.online.Size()))
	}
	pools := Pools{Shared: t.online, Assignable: t.online.Difference(reserved)}
	// If only reserved CPUs are online, containers must still run somewhere.
	if p.strict && !pools.Assignable.IsEmpty() {
		pools.Shared = pools.Assignable
	}
	return pools, nil
}

func (static) Demand(pod *v1.Pod, c *v1.Container) int {
	if nodekit.QOSClass(pod) != v1.PodQOSGuaranteed || resourcehelper.IsPodLevelResourcesSet(pod) {
		return 0
	}
	request := podspec.Requests(c)[v1.ResourceCPU]
	if whole := request.Value(); whole*1000 == request.MilliValue() {
		return int(whole)
	}
	return 0
}

func (p static) Pick(r Request) (cpuset.CPUSet, error) {
	cpus, ok := p.strategy.pick(r.Topology, r.Free, r.Count)
	switch {
	case ok:
		return cpus, nil
	case p.strategy.wholeCores:
		return cpus, &nodekit.RefusalError{
			Reason:  "SMTAlignmentError",
			Message: fmt.Sprintf("%s is set, and no choice of wholly free cores has exactly %s", optionWholeCores, countCPUs(r.Count)),
		}
	default:
		return cpus, errTooFew
	}
}
