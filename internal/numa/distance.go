package numa

import (
	"maps"
	"slices"
)

// Distances say how far apart a machine's nodes are. Nil ones make all sets equally close.
type Distances struct {
	self [maxNodes]int
	// rings has, for each node, the others by their distance, rising.
	rings [maxNodes][]ring
}

// A ring is the nodes that are equally far from some node, there and back.
type ring struct {
	nodes     nodes
	roundTrip int
}

func newDistances(all nodes, table *[maxNodes][maxNodes]int) *Distances {
	d := &Distances{}
	for a := range all.All() {
		d.self[a] = table[a][a]
		byRoundTrip := map[int]nodes{}
		for b := range (all &^ (1 << a)).All() {
			byRoundTrip[table[a][b]+table[b][a]] |= 1 << b
		}
		for _, roundTrip := range slices.Sorted(maps.Keys(byRoundTrip)) {
			d.rings[a] = append(d.rings[a], ring{byRoundTrip[roundTrip], roundTrip})
		}
	}
	return d
}

// within returns the sum over all ordered pairs in a set, each node with itself included.
func (d *Distances) within(set nodes) (sum int) {
	for id := range set.All() {
		sum += d.added(set&(1<<id-1), id)
	}
	return sum
}

// added returns what one more node adds to the sum within a set.
func (d *Distances) added(set nodes, id int) int {
	if d == nil {
		return 0
	}
	sum := d.self[id]
	for _, r := range d.rings[id] {
		sum += r.roundTrip * (r.nodes & set).Count()
	}
	return sum
}

// toNearest returns the sum of the round trips from a node to the count nearest others in a set.
func (d *Distances) toNearest(set nodes, id, count int) (sum int) {
	for _, r := range d.rings[id] {
		taken := min(count, (r.nodes & set).Count())
		sum += taken * r.roundTrip
		if count -= taken; count == 0 {
			break
		}
	}
	return sum
}

// closeEnough leaves out candidates that can't be among count which together add less than
// limit to the sum within chosen. There must be at least count candidates, and count is above 0.
func (d *Distances) closeEnough(chosen, candidates nodes, count, limit int) nodes {
	// A node bears half of each round trip to another new node, so all figures are doubled.
	var least, sorted [maxNodes]int
	n := 0
	for id := range candidates.All() {
		least[id] = 2*d.added(chosen, id) + d.toNearest(candidates, id, count-1)
		sorted[n] = least[id]
		n++
	}
	slices.Sort(sorted[:n])
	room := 2 * limit
	for _, other := range sorted[:count-1] {
		room -= other
	}
	for id := range candidates.All() {
		if max(least[id], sorted[count-1]) >= room {
			candidates &^= 1 << id
		}
	}
	return candidates
}
