package numa

import (
	"math"
	"slices"
)

const (
	// exactNodes is the kubelet's usual limit. Up to it, no search is cut short.
	exactNodes = 8
	maxSteps   = 30_000
)

// A Chooser picks among the NUMA nodes of one machine.
type Chooser struct {
	Nodes nodes
	// Distances, by the nodes' numbers, break ties of size in favour of close nodes. Without
	// them, and between sets that are as close, the one with the lowest mask wins.
	Distances [][]int
}

// A search goes through the sets of one size in the order of their masks, by deciding about the
// highest node first and trying to do without it.
type search struct {
	*Chooser
	// promising reports whether adding count of the undecided nodes may give an acceptable
	// set. It must be exact if count is 0.
	promising func(chosen, undecided nodes, count int) bool
	steps     int

	best         nodes
	bestDistance int
	// nearest are the least distances, of a node to itself and to another.
	nearestSelf, nearestOther int
}

func (c *Chooser) newSearch() *search {
	s := &search{Chooser: c, steps: math.MaxInt, nearestSelf: math.MaxInt32, nearestOther: math.MaxInt32}
	if c.Nodes.Count() > exactNodes {
		s.steps = maxSteps
	}
	if c.Distances == nil {
		return s
	}
	for a := range c.Nodes.All() {
		s.nearestSelf = min(s.nearestSelf, c.Distances[a][a])
		for b := range (c.Nodes &^ (1 << a)).All() {
			s.nearestOther = min(s.nearestOther, c.Distances[a][b])
		}
	}
	return s
}

// spend reports false once the search has gone on for too long.
func (s *search) spend() bool {
	s.steps--
	return s.steps >= 0
}

// find returns the best set of a size among the candidates, or 0.
func (s *search) find(candidates nodes, size int) nodes {
	s.best = 0
	s.visit(0, candidates, size, 0)
	return s.best
}

// visit is given the sum of the distances among the chosen nodes.
func (s *search) visit(chosen, undecided nodes, count, distance int) {
	if undecided.Count() < count || s.cannotImprove(chosen, count, distance) {
		return
	}
	if !s.spend() || !s.promising(chosen, undecided, count) {
		return
	}
	if count == 0 {
		s.best, s.bestDistance = chosen, distance
		return
	}
	next := highest(undecided)
	s.visit(chosen, undecided&^next, count, distance)
	s.visit(chosen|next, undecided&^next, count-1, distance+s.addedDistance(chosen, lowest(next)))
}

func (s *search) cannotImprove(chosen nodes, count, distance int) bool {
	if s.best == 0 || s.Distances == nil {
		return s.best != 0
	}
	newPairs := count * (2*chosen.Count() + count - 1)
	return distance+count*s.nearestSelf+newPairs*s.nearestOther >= s.bestDistance
}

// addedDistance is what one more node adds to the sum over all pairs, each node with itself included.
func (c *Chooser) addedDistance(set nodes, id int) int {
	if c.Distances == nil {
		return 0
	}
	sum := c.Distances[id][id]
	for other := range set.All() {
		sum += c.Distances[id][other] + c.Distances[other][id]
	}
	return sum
}

// isBetter compares two sets of one size.
func (c *Chooser) isBetter(a, b nodes) bool {
	distance := func(set nodes) (sum int) {
		for id := range set.All() {
			sum += c.addedDistance(set&(1<<id-1), id)
		}
		return sum
	}
	if distanceA, distanceB := distance(a), distance(b); distanceA != distanceB {
		return distanceA < distanceB
	}
	return a < b
}

// mayMeet reports whether adding count of the undecided nodes may meet all the needs.
func mayMeet(needs []*need, chosen, undecided nodes, count int) bool {
	// shares has, for each node, the sum of the parts of the open needs that it could meet.
	var shares [maxNodes]float64
	open := 0
	for _, n := range needs {
		lacking := n.amount - n.in(chosen)
		if lacking <= 0 {
			continue
		}
		if n.mostFrom(undecided, count) < lacking {
			return false
		}
		open++
		for _, id := range n.richest {
			if has(undecided, id) {
				shares[id] += float64(min(n.most[id], lacking)) / float64(lacking)
			}
		}
	}
	if open < 2 {
		return true
	}
	// Each need could be met, but perhaps only by nodes of its own.
	slices.Sort(shares[:])
	sum := 0.0
	for _, share := range shares[maxNodes-count:] {
		sum += share
	}
	const roundingError = 1e-9
	return sum+roundingError >= float64(open)
}

// smallest returns the smallest set of the candidates that meets the needs, or 0.
func (c *Chooser) smallest(needs []*need, candidates nodes) nodes {
	if !allMet(needs, candidates) {
		return 0
	}
	s := c.newSearch()
	s.promising = func(chosen, undecided nodes, count int) bool { return mayMeet(needs, chosen, undecided, count) }
	for size := 1; size <= candidates.Count() && s.steps > 0; size++ {
		if found := s.find(candidates, size); found != 0 {
			return found
		}
	}
	return shrink(needs, candidates)
}

// shrink leaves out of a set that meets the needs, from the top, each node that it can do without.
func shrink(needs []*need, set nodes) nodes {
	for rest := set; rest != 0; rest &^= highest(rest) {
		if smaller := set &^ highest(rest); smaller != 0 && allMet(needs, smaller) {
			set = smaller
		}
	}
	return set
}
