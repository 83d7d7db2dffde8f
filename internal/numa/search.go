package numa

import (
	"math"
	"slices"
)

const (
	// exactNodes is the kubelet's usual limit. Up to it, no search is cut short.
	exactNodes = 8
	// Beyond it, a search may take maxSteps to find a set, and then maxRefiningSteps to
	// find a closer one. To miss the first costs a refusal, and the second only some speed.
	maxSteps         = 30_000
	maxRefiningSteps = 1_000
)

// A Chooser picks among the NUMA nodes of one machine.
type Chooser struct {
	Nodes nodes
	// Distances break ties of size in favour of close nodes. Without
	// them, and between sets that are as close, the one with the lowest mask wins.
	Distances *Distances
}

// A search goes through the sets of one size in the order of their masks, by deciding about the
// highest node first and trying to do without it.
type search struct {
	*Chooser
	// needs must be met by the set.
	needs []*need
	// promising, if not nil, reports whether adding count of the undecided nodes may give
	// a set that is acceptable in other ways. It must be exact if count is 0.
	promising func(chosen, undecided nodes, count int) bool
	// steps are those that are left, and refiningSteps those taken since a set was found.
	steps, refiningSteps int

	best         nodes
	bestDistance int
}

func (c *Chooser) newSearch() *search {
	if c.Nodes.Count() > exactNodes {
		return &search{Chooser: c, steps: maxSteps}
	}
	return &search{Chooser: c, steps: math.MaxInt}
}

// spend reports false once the search has gone on for too long.
func (s *search) spend() bool {
	if s.best != 0 && s.Nodes.Count() > exactNodes {
		s.refiningSteps++
		return s.refiningSteps <= maxRefiningSteps
	}
	s.steps--
	return s.steps >= 0
}

// find returns the best set of a size among the candidates, or 0.
func (s *search) find(candidates nodes, size int) nodes {
	s.best, s.refiningSteps = 0, 0
	s.visit(0, candidates, size, 0)
	return s.best
}

// visit is given the sum of the distances among the chosen nodes.
func (s *search) visit(chosen, undecided nodes, count, distance int) {
	if s.best != 0 && s.Distances == nil {
		return
	}
	if undecided.Count() < count || !s.spend() {
		return
	}
	if count == 0 {
		s.offer(chosen, distance)
		return
	}
	undecided = richEnough(s.needs, chosen, undecided, count)
	if s.best != 0 && undecided.Count() >= count {
		undecided = s.Distances.closeEnough(chosen, undecided, count, s.bestDistance-distance)
	}
	if undecided.Count() < count || !s.isPromising(chosen, undecided, count) {
		return
	}
	next := highest(undecided)
	s.visit(chosen, undecided&^next, count, distance)
	s.visit(chosen|next, undecided&^next, count-1, distance+s.Distances.added(chosen, lowest(next)))
}

func (s *search) isPromising(chosen, undecided nodes, count int) bool {
	return s.promising == nil || s.promising(chosen, undecided, count)
}

// offer keeps a complete set if it is acceptable and the best so far.
func (s *search) offer(set nodes, distance int) {
	if s.best != 0 && distance >= s.bestDistance {
		return
	}
	if !allMet(s.needs, set) || !s.isPromising(set, 0, 0) {
		return
	}
	s.best, s.bestDistance = set, distance
}

// isBetter compares two sets of one size.
func (c *Chooser) isBetter(a, b nodes) bool {
	if distanceA, distanceB := c.Distances.within(a), c.Distances.within(b); distanceA != distanceB {
		return distanceA < distanceB
	}
	return a < b
}

// richEnough leaves out undecided nodes that can't be among count which, with the chosen,
// meet all the needs. There must be at least count of them, and count is above 0.
func richEnough(needs []*need, chosen, undecided nodes, count int) nodes {
	// shares has, for each node, the sum of the parts of the open needs that it could meet.
	var shares [maxNodes]float64
	open := 0
	for _, n := range needs {
		lacking := n.amount - n.in(chosen)
		if lacking <= 0 {
			continue
		}
		if n.mostFrom(undecided, count) < lacking {
			return 0
		}
		open++
		least := lacking - n.mostFrom(undecided, count-1)
		for id := range undecided.All() {
			if n.most[id] < least {
				undecided &^= 1 << id
			}
			shares[id] += float64(min(n.most[id], lacking)) / float64(lacking)
		}
	}
	if open < 2 || undecided.Count() < count {
		return undecided
	}

	// Each need could be met, but perhaps only by nodes of its own.
	sorted := make([]float64, 0, maxNodes)
	for id := range undecided.All() {
		sorted = append(sorted, shares[id])
	}
	slices.Sort(sorted)
	largest := sorted[len(sorted)-count:]
	const roundingError = 1e-9
	least := float64(open) - roundingError
	for _, share := range largest[1:] {
		least -= share
	}
	for id := range undecided.All() {
		if min(shares[id], largest[0]) < least {
			undecided &^= 1 << id
		}
	}
	return undecided
}

// smallest returns the smallest set of the candidates that meets the needs, or 0.
func (c *Chooser) smallest(needs []*need, candidates nodes) nodes {
	if !allMet(needs, candidates) {
		return 0
	}
	s := c.newSearch()
	s.needs = needs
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
