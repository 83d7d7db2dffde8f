package cpumanager

import (
	"context"
	"maps"
	"slices"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/cpuset"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

var _ nodekit.NUMAHinter = (*Manager)(nil)

// NUMAHints says where a container's exclusive CPUs could be. Those that it has already stay.
func (m *Manager) NUMAHints(ctx context.Context, args nodekit.NUMAArgs) ([]nodekit.NUMAHint, error) {
	if err := m.reclaimFromDeadPods(ctx, args.Pod); err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.ledger.wants(args.Pod) {
		return nil, nil
	}
	if err := m.catchUp(logr.FromContextOrDiscard(ctx), args.Pod); err != nil {
		return nil, err
	}
	return m.ledger.forecast(args.ProposeArgs).hints(args)
}

func (l *ledger) hints(args nodekit.NUMAArgs) ([]nodekit.NUMAHint, error) {
	p := l.placementOf(args.Pod)
	demandOf := func(c *v1.Container) int64 { return int64(max(l.policy.Demand(args.Pod, c), 0)) }
	var demand int64
	var held cpuset.CPUSet
	if args.Container != nil {
		demand, held = demandOf(args.Container), l.exclusive(args.Pod.UID, args.Container.Name)
	} else if demand = podspec.Peak(args.Pod, demandOf); l.pods[args.Pod.UID] != nil {
		held = l.pods[args.Pod.UID].assigned.all()
	}
	if !held.IsEmpty() {
		return []nodekit.NUMAHint{p.hint(int64(held.Size()), held, held)}, nil
	}

	free, reusable, refusal := p.rehearse(args.Placed)
	switch {
	case refusal != nil:
		return nil, l.unlessUnclaimed(args.Pod, refusal)
	case demand == 0:
		return nil, nil
	default:
		return []nodekit.NUMAHint{p.hint(demand, free, reusable)}, nil
	}
}

// rehearse gives the placed containers their CPUs in the order of their starts, as the
// kubelet does, so that the next one gets the kubelet's hint. It returns the CPUs that are
// then free, and those among them that init containers have used.
func (p *placement) rehearse(placed map[string]nodekit.NUMAAffinity) (free, reusable cpuset.CPUSet, _ *nodekit.RefusalError) {
	free = p.pools.Assignable
	for c := range podspec.All(p.pod) {
		affinity, ok := placed[c.Name]
		if !ok || p.demand(c) == 0 {
			continue
		}
		cpus, err := p.pickNear(affinity.Nodes, c, free, p.demand(c))
		switch {
		case err != nil:
			return free, reusable, p.refuse(c, free, err)
		case c.Kind == podspec.Init:
			reusable = union(reusable, cpus)
		default:
			free, reusable = free.Difference(cpus), reusable.Difference(cpus)
		}
	}
	return free, reusable, nil
}

// hint asks for count of the free CPUs, on nodes that include those of the reusable ones.
func (p *placement) hint(count int64, free, reusable cpuset.CPUSet) nodekit.NUMAHint {
	t, s := p.topology, strategyOf(p.policy)
	usable := s.usable(t, free)
	supplies, sockets := map[int]nodekit.NUMASupply{}, map[int]nodekit.NUMANodes{}
	var near nodekit.NUMANodes
	hint := nodekit.NUMAHint{Resource: v1.ResourceCPU, Excluded: ^nodekit.NUMANodes(0)}
	for i, cpu := range t.cpus {
		node := nodekit.NUMANode(cpu.NUMANode)
		supply := supplies[cpu.NUMANode]
		supply.Nodes = node
		supply.Total++
		if usable[i] {
			supply.Free++
		}
		supplies[cpu.NUMANode] = supply
		sockets[cpu.Socket] |= node
		hint.Excluded &^= node
		if reusable.Contains(cpu.ID) {
			near |= node
		}
	}

	need := nodekit.NUMANeed{Amount: count}
	for _, id := range slices.Sorted(maps.Keys(supplies)) {
		need.Supply = append(need.Supply, supplies[id])
	}
	hint.Needs = []nodekit.NUMANeed{need}
	for id := range near.All() {
		hint.Near = append(hint.Near, nodekit.NUMANode(id))
	}
	if s.alignSocket {
		hint.Sockets = slices.Sorted(maps.Values(sockets))
	}
	return hint
}

// pickNear takes as many of the CPUs as it can from the given nodes, or from their sockets
// if the policy aligns by those. With no nodes, any will do.
func (p *placement) pickNear(nodes nodekit.NUMANodes, c podspec.Container, free cpuset.CPUSet, count int) (cpuset.CPUSet, error) {
	if nodes == 0 || count > free.Size() {
		return p.pick(c, free, count)
	}
	near := p.usableNear(nodes, free)
	switch {
	case near.Size() >= count:
		return p.pick(c, near, count)
	case near.IsEmpty():
		return p.pick(c, free, count)
	default:
		rest, err := p.pick(c, free.Difference(near), count-near.Size())
		return near.Union(rest), err
	}
}

// worthBorrowing leaves out the borrowable CPUs that are off an init container's nodes, if
// free ones on those nodes can make up for them.
func (p *placement) worthBorrowing(nodes nodekit.NUMANodes, borrowable cpuset.CPUSet, demand int) cpuset.CPUSet {
	if nodes == 0 || borrowable.IsEmpty() {
		return borrowable
	}
	near, held := p.usableNear(nodes, borrowable), p.assigned.all()
	lacking := demand - near.Size()
	if p.usableNear(nodes, minus(p.pools.Assignable, held)).Size() < lacking {
		return borrowable
	}
	if minus(p.pools.Shared, held).Size() <= lacking {
		return borrowable // The last shared CPU can't be taken.
	}
	return near
}

func (p *placement) usableNear(nodes nodekit.NUMANodes, free cpuset.CPUSet) cpuset.CPUSet {
	t, s := p.topology, strategyOf(p.policy)
	isOnNodes := func(cpu CPU) bool { return nodes&nodekit.NUMANode(cpu.NUMANode) != 0 }
	sockets := map[int]bool{}
	for _, cpu := range t.cpus {
		if s.alignSocket && isOnNodes(cpu) {
			sockets[cpu.Socket] = true
		}
	}
	var near []int
	for i, usable := range s.usable(t, free) {
		if cpu := t.cpus[i]; usable && (isOnNodes(cpu) || sockets[cpu.Socket]) {
			near = append(near, cpu.ID)
		}
	}
	return cpuset.New(near...)
}

// strategyOf knows only the static policy's. Under any other, each free CPU counts.
func strategyOf(policy Policy) strategy {
	if p, ok := policy.(static); ok {
		return p.strategy
	}
	return strategy{}
}
