package cpumanager

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/cpuset"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

var (
	errTooFew     = errors.New("too few are free")
	errLastShared = errors.New("that would leave no CPU for the containers that share")
)

// assignment has the exclusive CPUs of a pod's containers, by name. No set is empty.
type assignment map[string]cpuset.CPUSet

func (a assignment) all() cpuset.CPUSet {
	return union(slices.Collect(maps.Values(a))...)
}

// placement works out the assignment of one pod.
type placement struct {
	policy   Policy
	topology *Topology
	affinity func(types.UID, string) nodekit.NUMAAffinity
	// pools are what the other pods leave.
	pools Pools
	pod   *v1.Pod

	assigned assignment
	// refusal tells of the first container that had to go without.
	refusal *nodekit.RefusalError
}

// place serves as many containers as it can, and moves none that current serves well.
//
// Sidecars and app containers choose first, since they run longest. Init containers
// borrow from those that start after them, and add only what they lack. So a pod
// holds no more than it needs at one time, which is what the scheduler charges, except
// to keep an init container on its NUMA nodes.
func (p *placement) place(current assignment) {
	p.assigned = assignment{}
	var homeless []podspec.Container
	for c := range podspec.All(p.pod) {
		keepsRunning := c.Kind == podspec.Sidecar || c.Kind == podspec.App
		if !keepsRunning || p.demand(c) == 0 {
			continue
		}
		if cpus := current[c.Name]; cpus.Size() == p.demand(c) && !overlap(cpus, p.assigned.all()) {
			p.assigned[c.Name] = cpus
		} else {
			homeless = append(homeless, c)
		}
	}
	undisturbed := true
	for c := range podspec.All(p.pod) {
		undisturbed = undisturbed && current[c.Name].Size() == p.demand(c)
	}
	for _, c := range homeless {
		p.serve(c, cpuset.New())
	}

	sidecars, short := cpuset.New(), p.refusal != nil
	for c := range podspec.All(p.pod) {
		switch {
		case c.Kind == podspec.Sidecar:
			sidecars = sidecars.Union(p.assigned[c.Name])
		case c.Kind != podspec.Init || p.demand(c) == 0:
		case undisturbed && !overlap(current[c.Name], sidecars):
			p.assigned[c.Name] = current[c.Name]
		default:
			// CPUs that no later container takes over would stand idle while it shares.
			if borrowable := minus(p.assigned.all(), sidecars); !short || borrowable.Size() >= p.demand(c) {
				p.serve(c, borrowable)
			}
		}
	}
}

func (p *placement) demand(c podspec.Container) int {
	if c.Kind == podspec.Ephemeral {
		return 0
	}
	return max(p.policy.Demand(p.pod, c.Container), 0)
}

// serve gives a container its CPUs, first of all from those that it may borrow.
func (p *placement) serve(c podspec.Container, borrowable cpuset.CPUSet) {
	var nodes nodekit.NUMANodes
	if p.affinity != nil {
		nodes = p.affinity(p.pod.UID, c.Name).Nodes
	}
	demand, held := p.demand(c), p.assigned.all()
	borrowable = p.worthBorrowing(nodes, borrowable, demand)
	free, count, borrowed := minus(p.pools.Assignable, held), demand-borrowable.Size(), borrowable
	if count <= 0 {
		free, count, borrowed = borrowable, demand, cpuset.New()
	}
	cpus, err := p.pickNear(nodes, c, free, count)
	if err == nil && p.pools.Shared.IsSubsetOf(union(held, cpus)) {
		err = errLastShared
	}
	if err == nil {
		p.assigned[c.Name] = union(cpus, borrowed)
		return
	}
	p.refusal = cmp.Or(p.refusal, p.refuse(c, free.Union(borrowed), err))
}

func (p *placement) refuse(c podspec.Container, free cpuset.CPUSet, err error) *nodekit.RefusalError {
	reason := "UnexpectedAdmissionError" // The kubelet's word for a shortage of CPUs.
	if refusal, ok := errors.AsType[*nodekit.RefusalError](err); ok {
		reason = refusal.Reason
	}
	return &nodekit.RefusalError{Reason: reason, Message: fmt.Sprintf(
		"spec.%s[%d] (%s) asks for %s of its own, but %v. Free: %s",
		c.Kind.Field(), c.Index, c.Name, countCPUs(p.demand(c)), err, describe(free))}
}

// pick asks the policy, and checks its answer.
func (p *placement) pick(c podspec.Container, free cpuset.CPUSet, count int) (cpuset.CPUSet, error) {
	if count > free.Size() {
		return cpuset.New(), errTooFew
	}
	cpus, err := p.policy.Pick(Request{Topology: p.topology, Pod: p.pod, Container: c.Container, Count: count, Free: free})
	if err == nil && (cpus.Size() != count || !cpus.IsSubsetOf(free)) {
		err = fmt.Errorf("the policy %q wrongly picked %s", p.policy.Name(), describe(cpus))
	}
	return cpus, err
}

func countCPUs(n int) string {
	if n == 1 {
		return "1 CPU"
	}
	return fmt.Sprintf("%d CPUs", n)
}

func describe(cpus cpuset.CPUSet) string {
	if cpus.IsEmpty() {
		return "none"
	}
	return fmt.Sprintf("%s (%s)", countCPUs(cpus.Size()), cpus)
}
