package memorymanager

import (
	"cmp"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

// A grant is the memory that one container has been promised.
type grant struct {
	nodes nodekit.NUMANodes
	// An init container's bytes are less those that later containers have taken over.
	bytes amounts
}

// grants are those of one pod, by container. They are replaced, never changed.
type grants map[string]grant

// ledger says who has memory where. It does no I/O.
type ledger struct {
	machine *machine
	pods    map[types.UID]grants
}

// with returns a copy in which a pod has these grants.
func (l ledger) with(uid types.UID, g grants) ledger {
	l.pods = maps.Clone(l.pods)
	if l.pods[uid] = g; len(g) == 0 {
		delete(l.pods, uid)
	}
	return l
}

// nodesOf returns where a container's memory is. One that has no grant, as an init container
// that runs again, goes with the rest of its pod.
func (l ledger) nodesOf(uid types.UID, container string) nodekit.NUMANodes {
	if g, ok := l.pods[uid][container]; ok {
		return g.nodes
	}
	return l.nodesOfPod(uid)
}

func (l ledger) nodesOfPod(uid types.UID) (nodes nodekit.NUMANodes) {
	for _, g := range l.pods[uid] {
		nodes |= g.nodes
	}
	return nodes
}

// misfit returns a pod that has been promised more than the machine has, or a node that it lacks.
func (l ledger) misfit() (types.UID, bool) {
	short := l.usage().short
	for _, uid := range slices.Sorted(maps.Keys(l.pods)) {
		for _, g := range l.pods[uid] {
			isShort := func(kind v1.ResourceName) bool { return g.nodes&short[kind] != 0 }
			if g.nodes&^l.machine.nodes != 0 || slices.ContainsFunc(g.bytes.kinds(), isShort) {
				return uid, true
			}
		}
	}
	return "", false
}

// usage is what the grants leave of the machine.
type usage struct {
	free map[int]amounts
	// groups has, for each node in use, the nodes with which it serves.
	groups map[int]nodekit.NUMANodes
	// blocks counts the kinds of memory granted on each node.
	blocks map[int]int
	// short has, for each kind of memory, the nodes of the grants that find too little of it.
	short map[v1.ResourceName]nodekit.NUMANodes
}

// usage is derived afresh each time, so it can't drift from the grants.
func (l ledger) usage() usage {
	u := usage{free: map[int]amounts{}, groups: map[int]nodekit.NUMANodes{}, blocks: map[int]int{}, short: map[v1.ResourceName]nodekit.NUMANodes{}}
	for node, total := range l.machine.total {
		u.free[node] = amounts{}
		for kind := range total {
			u.free[node][kind] = l.machine.allocatable(node, kind)
		}
	}
	var all []grant
	for _, pod := range l.pods {
		all = slices.AppendSeq(all, maps.Values(pod))
	}
	// A kubelet's grants may overlap. The narrower can't move, and the wider decides the group.
	slices.SortFunc(all, func(a, b grant) int { return cmp.Or(a.nodes.Count()-b.nodes.Count(), cmp.Compare(a.nodes, b.nodes)) })
	for _, g := range all {
		u.take(g)
	}
	return u
}

// take fills a grant's nodes in the order of their numbers.
func (u usage) take(g grant) {
	for node := range g.nodes.All() {
		u.groups[node] = g.nodes
		u.blocks[node] += len(g.bytes)
	}
	for kind, bytes := range g.bytes {
		for node := range g.nodes.All() {
			if part := min(bytes, u.free[node][kind]); part > 0 {
				u.free[node][kind] -= part
				bytes -= part
			}
		}
		if bytes > 0 {
			u.short[kind] |= g.nodes
		}
	}
}

func (u usage) freeOn(nodes nodekit.NUMANodes, kind v1.ResourceName) (sum int64) {
	for node := range nodes.All() {
		sum += u.free[node][kind]
	}
	return sum
}

// mayServeTogether reports whether a grant on these nodes would leave every group as it is.
func (u usage) mayServeTogether(nodes nodekit.NUMANodes) bool {
	for node := range nodes.All() {
		if group, inUse := u.groups[node]; inUse && group != nodes {
			return false
		}
	}
	return true
}
