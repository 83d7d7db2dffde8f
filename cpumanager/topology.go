package cpumanager

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"k8s.io/utils/cpuset"
)

// maxCPUs is the most that Linux can be built for.
const maxCPUs = 8192

// CPU is a logical CPU, that is one thread of a core, and its place in the machine.
type CPU struct {
	// ID is the kernel's number for it.
	ID int
	// CPUs with the same number in one of these fields share that part. The
	// numbers count across the whole machine, and may have gaps.
	Core, L3, NUMANode, Socket int
}

// Topology describes the online CPUs of a machine. It is immutable.
type Topology struct {
	cpus   []CPU // by ID
	online cpuset.CPUSet

	cores, l3s, nodes, sockets *level
	// outer is the larger of nodes and sockets, and inner the other.
	outer, inner *level
}

// level divides the CPUs into groups, such as sockets. Both are known by their
// index, which rises with their number.
type level struct {
	members [][]int // the CPUs of each group
	groupOf []int   // the group of each CPU
}

// NewTopology describes a machine with the given CPUs, in any order.
func NewTopology(cpus []CPU) (*Topology, error) {
	if len(cpus) == 0 {
		return nil, errors.New("cpumanager: a topology needs a CPU")
	}
	t := &Topology{cpus: slices.SortedFunc(slices.Values(cpus), func(a, b CPU) int { return cmp.Compare(a.ID, b.ID) })}
	ids := make([]int, len(cpus))
	for i, cpu := range t.cpus {
		if cpu.ID < 0 || cpu.ID >= maxCPUs {
			return nil, fmt.Errorf("cpumanager: CPU %d is not from 0 to %d", cpu.ID, maxCPUs-1)
		}
		if i > 0 && cpu.ID == ids[i-1] {
			return nil, fmt.Errorf("cpumanager: CPU %d is listed twice", cpu.ID)
		}
		ids[i] = cpu.ID
	}
	t.online = cpuset.New(ids...)

	t.cores = newLevel(len(cpus), func(i int) int { return t.cpus[i].Core })
	// A hypervisor may claim that a core spans NUMA nodes. Its first thread decides.
	first := func(i int) CPU { return t.cpus[t.cores.members[t.cores.groupOf[i]][0]] }
	t.l3s = newLevel(len(cpus), func(i int) int { return first(i).L3 })
	t.nodes = newLevel(len(cpus), func(i int) int { return first(i).NUMANode })
	t.sockets = newLevel(len(cpus), func(i int) int { return first(i).Socket })
	t.outer, t.inner = t.sockets, t.nodes
	if len(t.sockets.members) >= len(t.nodes.members) {
		t.outer, t.inner = t.nodes, t.sockets
	}
	return t, nil
}

func newLevel(cpus int, numberOf func(cpu int) int) *level {
	byNumber := map[int][]int{}
	for cpu := range cpus {
		number := numberOf(cpu)
		byNumber[number] = append(byNumber[number], cpu)
	}
	l := &level{groupOf: make([]int, cpus)}
	for group, number := range slices.Sorted(maps.Keys(byNumber)) {
		l.members = append(l.members, byNumber[number])
		for _, cpu := range byNumber[number] {
			l.groupOf[cpu] = group
		}
	}
	return l
}

// CPUs returns a copy of the CPUs, ordered by ID.
func (t *Topology) CPUs() []CPU { return slices.Clone(t.cpus) }

// Online returns the IDs of the CPUs.
func (t *Topology) Online() cpuset.CPUSet { return t.online }
