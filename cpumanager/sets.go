package cpumanager

import (
	"slices"

	"k8s.io/utils/cpuset"
)

// same is Equals, except that the zero value equals an empty set.
func same(a, b cpuset.CPUSet) bool { return a.Size() == b.Size() && a.IsSubsetOf(b) }

func overlap(a, b cpuset.CPUSet) bool {
	if a.Size() > b.Size() {
		a, b = b, a
	}
	return slices.ContainsFunc(a.UnsortedList(), b.Contains)
}

// A CPUSet is a map, and building maps is most of an allocation's cost. Sets never
// change, so minus and union return an argument where they can.

func minus(a, b cpuset.CPUSet) cpuset.CPUSet {
	if b.IsEmpty() {
		return a
	}
	return a.Difference(b)
}

func union(sets ...cpuset.CPUSet) cpuset.CPUSet {
	if sets = slices.DeleteFunc(sets, cpuset.CPUSet.IsEmpty); len(sets) == 1 {
		return sets[0]
	}
	return cpuset.New().Union(sets...)
}
