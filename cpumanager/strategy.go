package cpumanager

import (
	"cmp"
	"slices"

	"k8s.io/utils/cpuset"
)

// strategy is how the static policy chooses among free CPUs. From the outside in,
// it narrows them to sockets, splits the count among NUMA nodes, and packs.
type strategy struct {
	wholeCores, alignSocket, acrossNodes, alignL3, acrossCores bool
	// byID is the kubelet's form of acrossCores, which takes CPUs in ascending order.
	byID bool
}

// pick reports false only if no choice of count CPUs exists.
func (s strategy) pick(t *Topology, free cpuset.CPUSet, count int) (cpuset.CPUSet, bool) {
	chosen := s.inFewestSockets(t, s.usable(t, free), count)
	for i, cpu := range chosen {
		chosen[i] = t.cpus[cpu].ID
	}
	return cpuset.New(chosen...), chosen != nil
}

// usable marks the free CPUs that may be picked.
func (s strategy) usable(t *Topology, free cpuset.CPUSet) mask {
	marks := make(mask, len(t.cpus))
	for i, cpu := range t.cpus {
		marks[i] = free.Contains(cpu.ID)
	}
	if s.wholeCores {
		return marks.within(t.cores, marks.wholeGroups(t.cores)...)
	}
	return marks
}

// inFewestSockets tries the fullest socket that has room, and then ever more of
// the emptiest. Like the steps below it, it returns nil if it fails.
func (s strategy) inFewestSockets(t *Topology, free mask, count int) []int {
	if !s.alignSocket {
		return s.overNodes(t, free, count)
	}
	for _, socket := range free.fullestFirst(t.sockets) {
		if chosen := s.overNodes(t, free.within(t.sockets, socket), count); chosen != nil {
			return chosen
		}
	}
	sockets := free.emptiestFirst(t.sockets)
	for n := 2; n <= len(sockets); n++ {
		if chosen := s.overNodes(t, free.within(t.sockets, sockets[:n]...), count); chosen != nil {
			return chosen
		}
	}
	return nil
}

// overNodes splits count evenly among as few NUMA nodes as can take it.
//
// What stays free is best balanced, by the sum of its squares, when the largest
// shares come from the emptiest nodes. So no other combination needs trying.
func (s strategy) overNodes(t *Topology, free mask, count int) []int {
	unit := 1
	if s.wholeCores {
		unit = max(len(free.coreWidths(t))-1, 1)
	}
	if s.acrossNodes && count%unit == 0 {
		nodes, room, units := free.emptiestFirst(t.nodes), free.counts(t.nodes), count/unit
		for n := 1; n <= min(len(nodes), units); n++ {
			share := func(rank int) int { return (units + n - 1 - rank) / n * unit }
			fits := true
			for rank, node := range nodes[:n] {
				fits = fits && share(rank) <= room[node]
			}
			var chosen []int
			for rank := 0; fits && rank < n; rank++ {
				chosen = append(chosen, s.pack(t, free.within(t.nodes, nodes[rank]), share(rank))...)
			}
			if len(chosen) == count {
				return chosen
			}
		}
	}
	return s.pack(t, free, count)
}

// mask marks some of a topology's CPUs, by index.
type mask []bool

// counts returns the number of marked CPUs in each group.
func (m mask) counts(l *level) []int {
	counts := make([]int, len(l.members))
	for cpu, marked := range m {
		if marked {
			counts[l.groupOf[cpu]]++
		}
	}
	return counts
}

// within returns a copy that keeps only the marks in the given groups.
func (m mask) within(l *level, groups ...int) mask {
	narrowed := make(mask, len(m))
	for _, group := range groups {
		for _, cpu := range l.members[group] {
			narrowed[cpu] = m[cpu]
		}
	}
	return narrowed
}

// wholeGroups returns the groups in which every CPU is marked.
func (m mask) wholeGroups(l *level) []int {
	var groups []int
	for group, count := range m.counts(l) {
		if count == len(l.members[group]) {
			groups = append(groups, group)
		}
	}
	return groups
}

// coreWidths counts the wholly marked cores, indexed by their number of threads.
func (m mask) coreWidths(t *Topology) []int {
	var cores []int
	for _, core := range m.wholeGroups(t.cores) {
		width := len(t.cores.members[core])
		for len(cores) <= width {
			cores = append(cores, 0)
		}
		cores[width]++
	}
	return cores
}

// fullestFirst orders the groups that have a mark by fewest marks, then by number.
// Groups are first ordered likewise by the levels above, given from the top down.
func (m mask) fullestFirst(l *level, above ...*level) []int {
	counts := m.counts(l)
	var groups []int
	for group, count := range counts {
		if count > 0 {
			groups = append(groups, group)
		}
	}
	countsAbove := make([][]int, len(above))
	for i, parent := range above {
		countsAbove[i] = m.counts(parent)
	}
	slices.SortFunc(groups, func(a, b int) int {
		for i, parent := range above {
			if a, b := parent.groupOf[l.members[a][0]], parent.groupOf[l.members[b][0]]; a != b {
				return cmp.Or(countsAbove[i][a]-countsAbove[i][b], a-b)
			}
		}
		return cmp.Or(counts[a]-counts[b], a-b)
	})
	return groups
}

// emptiestFirst orders the groups that have a mark by most marks, then by number.
func (m mask) emptiestFirst(l *level) []int {
	groups, counts := m.fullestFirst(l), m.counts(l)
	slices.SortStableFunc(groups, func(a, b int) int { return counts[b] - counts[a] })
	return groups
}
