package numa

import (
	"slices"

	"github.com/nodekit/nodekit"
)

// hint is a [nodekit.NUMAHint] on one machine.
type hint struct {
	needs []*need
	// allowed are the nodes from which a set may be made freely.
	allowed nodes
	groups  []nodes
	// idealSize is that of a preferred set.
	idealSize int
	// A set in idealSockets of the sockets is preferred too.
	sockets      []nodes
	idealSockets int
}

func (c *Chooser) compile(given *nodekit.NUMAHint) *hint {
	h := &hint{needs: freeNeeds(given), allowed: c.Nodes &^ given.Excluded, sockets: given.Sockets}
	for _, group := range given.Groups {
		if group != 0 && group&^c.Nodes == 0 {
			h.groups = append(h.groups, group)
		}
	}
	h.idealSize = c.Nodes.Count()
	if ideal := c.bySizeAlone().smallest(totalNeeds(given), c.Nodes); ideal != 0 {
		h.idealSize = ideal.Count()
	}
	if len(h.sockets) > 0 {
		nodesPerSocket := max(h.allowed.Count()/len(h.sockets), 1)
		h.idealSockets = (h.idealSize + nodesPerSocket - 1) / nodesPerSocket
	}
	return h
}

func (c *Chooser) compileAll(given []nodekit.NUMAHint) []*hint {
	hints := make([]*hint, len(given))
	for i := range given {
		hints[i] = c.compile(&given[i])
	}
	return hints
}

func (c *Chooser) bySizeAlone() *Chooser { return &Chooser{Nodes: c.Nodes} }

func (h *hint) isServedBy(set nodes) bool {
	return slices.Contains(h.groups, set) || (set&^h.allowed == 0 && allMet(h.needs, set))
}

func (h *hint) socketsOf(set nodes) (count int) {
	for _, socket := range h.sockets {
		if socket&set != 0 {
			count++
		}
	}
	return count
}

func (h *hint) prefers(set nodes) bool {
	return set.Count() == h.idealSize || (len(h.sockets) > 0 && h.socketsOf(set) == h.idealSockets)
}

// narrowest returns the smallest set that serves the hint now, or 0.
func (c *Chooser) narrowest(h *hint) nodes {
	best := c.smallest(h.needs, h.allowed)
	for _, group := range h.groups {
		best = c.narrower(best, group)
	}
	return best
}

// narrower returns the better of two sets, of which either may be 0 for none.
func (c *Chooser) narrower(a, b nodes) nodes {
	switch {
	case a == 0, b == 0:
		return a | b
	case a.Count() < b.Count(), a.Count() == b.Count() && c.isBetter(a, b):
		return a
	default:
		return b
	}
}

// Narrowest returns the smallest set that serves one hint now. It has no nodes if none does.
func (c *Chooser) Narrowest(given nodekit.NUMAHint) nodekit.NUMAAffinity {
	h := c.compile(&given)
	set := c.narrowest(h)
	return nodekit.NUMAAffinity{Nodes: set, Preferred: set != 0 && h.prefers(set)}
}

// IdealSize returns how many nodes a hint needs of an empty machine.
func (c *Chooser) IdealSize(given nodekit.NUMAHint) int { return c.compile(&given).idealSize }

// Preferred returns the best set of at most maxSize nodes that serves every hint and that
// each prefers, or 0. There must be a hint.
func (c *Chooser) Preferred(given []nodekit.NUMAHint, maxSize int) nodekit.NUMANodes {
	hints := c.compileAll(given)
	suitsAll := func(set nodes) bool {
		return !slices.ContainsFunc(hints, func(h *hint) bool { return !h.prefers(set) || !h.isServedBy(set) })
	}
	var best nodes
	var needs []*need
	candidates := c.Nodes
	for _, h := range hints {
		for _, group := range h.groups {
			if group.Count() <= maxSize && suitsAll(group) {
				best = c.narrower(best, group)
			}
		}
		needs = append(needs, h.needs...)
		candidates &= h.allowed
	}

	s := c.newSearch()
	s.needs = needs
	s.promising = func(chosen, _ nodes, count int) bool {
		size := chosen.Count() + count
		spreadTooFar := func(h *hint) bool { return size != h.idealSize && h.socketsOf(chosen) > h.idealSockets }
		if slices.ContainsFunc(hints, spreadTooFar) {
			return false
		}
		return count > 0 || suitsAll(chosen)
	}
	for size := 1; size <= maxSize; size++ {
		wrongSize := func(h *hint) bool { return size != h.idealSize && len(h.sockets) == 0 }
		if slices.ContainsFunc(hints, wrongSize) {
			continue
		}
		if found := s.find(candidates, size); found != 0 {
			return c.narrower(best, found)
		}
	}
	return best
}
