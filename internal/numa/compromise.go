package numa

import (
	"slices"

	"github.com/nodekit/nodekit"
)

// Compromise returns the kubelet's choice for hints that share no preferred set.
//
// That is the overlap of one serving set for each hint. Its size is the nearest from below
// to the largest of the hints' narrowest sets, or else the nearest from above. A hint that
// nothing serves has no say, and if no sets overlap, the choice is all nodes.
func (c *Chooser) Compromise(given []nodekit.NUMAHint) nodekit.NUMANodes {
	m := compromise{search: c.newSearch()}
	for _, h := range c.compileAll(given) {
		if narrowest := c.bySizeAlone().narrowest(h); narrowest != 0 {
			m.hints = append(m.hints, h)
			m.target = max(m.target, narrowest.Count())
		}
	}
	m.combine(m.hints, c.Nodes, nil)
	if m.result == 0 {
		return c.Nodes
	}
	return m.result
}

type compromise struct {
	*search
	hints  []*hint
	target int
	result nodes
}

// combine tries, for each hint, its groups and its free choice. The overlap is that of the
// decisions so far, with each of the flexible hints taking all the nodes that it may.
func (m *compromise) combine(hints []*hint, overlap nodes, flexible []*hint) {
	if overlap == 0 {
		return
	}
	if len(hints) == 0 {
		m.offer(m.narrow(overlap, flexible))
		return
	}
	h := hints[0]
	for _, group := range h.groups {
		m.combine(hints[1:], overlap&group, flexible)
	}
	if allMet(h.needs, h.allowed) {
		m.combine(hints[1:], overlap&h.allowed, append(slices.Clip(flexible), h))
	}
}

func (m *compromise) offer(set nodes) {
	size, other := set.Count(), m.result.Count()
	var better bool
	switch {
	case m.result == 0:
		better = true
	case size == other:
		better = m.isBetter(set, m.result)
	case max(size, other) <= m.target:
		better = size > other
	default:
		better = size < other
	}
	if better {
		m.result = set
	}
}

// narrow brings an overlap as near to the target as it can. A node leaves it when any one
// hint does without that node.
func (m *compromise) narrow(overlap nodes, flexible []*hint) nodes {
	if overlap.Count() <= m.target || len(flexible) == 0 {
		return overlap
	}
	kept := make([]nodes, len(flexible))
	m.promising = func(chosen, undecided nodes, count int) bool {
		dropped := overlap &^ chosen &^ undecided
		if count == 0 {
			dropped |= undecided
		}
		for i, h := range flexible {
			kept[i] = h.allowed
		}
		return mostDropped(flexible, kept, overlap&^chosen) >= (overlap&^chosen).Count()-count && m.canDrop(flexible, kept, dropped)
	}
	for size := m.target; size < overlap.Count() && m.steps > 0; size++ {
		if found := m.find(overlap, size); found != 0 {
			return found
		}
	}
	if m.steps > 0 {
		return overlap
	}
	// The search was cut short. What one hint can do without alone is always possible.
	best := overlap
	for _, h := range flexible {
		best = m.narrower(best, overlap&shrink(h.needs, h.allowed))
	}
	return best
}

// canDrop reports whether the nodes can be shared out among the hints, so that each does
// without its share. Kept is what each hint still has, and is as before on return.
func (m *compromise) canDrop(hints []*hint, kept []nodes, drop nodes) bool {
	for i, h := range hints {
		if allMet(h.needs, kept[i]&^drop) {
			return true
		}
	}
	// A node that has nothing for some hint costs that hint nothing.
	for _, h := range hints {
		var holders nodes
		for _, n := range h.needs {
			holders |= n.holders
		}
		drop &= holders
	}
	if drop == 0 {
		return true
	}
	if !m.spend() || mostDropped(hints, kept, drop) < drop.Count() {
		return false
	}
	next := highest(drop)
	for i, h := range hints {
		if !allMet(h.needs, kept[i]&^next) {
			continue
		}
		kept[i] &^= next
		possible := m.canDrop(hints, kept, drop&^next)
		kept[i] |= next
		if possible {
			return true
		}
	}
	return false
}

// mostDropped returns a bound on how many of the candidates the hints can do without.
func mostDropped(hints []*hint, kept []nodes, candidates nodes) (sum int) {
	for i, h := range hints {
		most := candidates.Count()
		for _, n := range h.needs {
			most = min(most, candidates.Count()-n.fewestOf(candidates, kept[i]&^candidates))
		}
		sum += most
	}
	return sum
}

// fewestOf returns a bound on how few of the candidates must be added to a set to meet the need.
func (n *need) fewestOf(candidates, set nodes) (count int) {
	lacking := n.amount - n.in(set)
	for _, id := range n.richest {
		if lacking <= 0 {
			break
		}
		if has(candidates, id) {
			lacking -= n.most[id]
			count++
		}
	}
	return count
}
