package numa

import (
	"cmp"
	"math/bits"
	"slices"

	"github.com/nodekit/nodekit"
)

const maxNodes = 64

type nodes = nodekit.NUMANodes

// need is a [nodekit.NUMANeed] in a form that is quick to test.
type need struct {
	amount int64
	// own is what only that node has, and shared is what any of several has.
	own    [maxNodes]int64
	shared []supply
	// most is the most that a node can add to a set.
	most [maxNodes]int64
	// holders are the nodes that have anything. richest lists them by most, falling.
	holders nodes
	richest []int
}

type supply struct {
	nodes  nodes
	amount int64
}

func newNeed(amount int64, supplies []supply) *need {
	n := &need{amount: amount}
	for _, s := range supplies {
		if s.amount <= 0 || s.nodes == 0 {
			continue
		}
		n.holders |= s.nodes
		for id := range s.nodes.All() {
			n.most[id] += s.amount
		}
		if s.nodes.Count() == 1 {
			n.own[lowest(s.nodes)] += s.amount
		} else {
			n.shared = append(n.shared, s)
		}
	}
	n.richest = slices.AppendSeq(make([]int, 0, n.holders.Count()), n.holders.All())
	slices.SortFunc(n.richest, func(a, b int) int { return cmp.Compare(n.most[b], n.most[a]) })
	return n
}

// freeNeeds returns what a set must meet to serve the hint now.
func freeNeeds(hint *nodekit.NUMAHint) []*need {
	needs := needsBy(hint, func(s nodekit.NUMASupply) int64 { return s.Free })
	if len(hint.Near) == 0 {
		return needs
	}
	var places []supply
	for _, place := range hint.Near {
		places = append(places, supply{place, 1})
	}
	return append(needs, newNeed(int64(len(places)), places))
}

// totalNeeds returns what a set must meet to serve the hint on an empty machine.
func totalNeeds(hint *nodekit.NUMAHint) []*need {
	return needsBy(hint, func(s nodekit.NUMASupply) int64 { return s.Total })
}

func needsBy(hint *nodekit.NUMAHint, amountOf func(nodekit.NUMASupply) int64) (needs []*need) {
	for _, wanted := range hint.Needs {
		supplies := make([]supply, len(wanted.Supply))
		for i, s := range wanted.Supply {
			supplies[i] = supply{s.Nodes, amountOf(s)}
		}
		needs = append(needs, newNeed(wanted.Amount, supplies))
	}
	return needs
}

// in returns how much a set has.
func (n *need) in(set nodes) (sum int64) {
	for rest := set & n.holders; rest != 0; rest &= rest - 1 {
		sum += n.own[lowest(rest)]
	}
	for _, s := range n.shared {
		if s.nodes&set != 0 {
			sum += s.amount
		}
	}
	return sum
}

// mostFrom returns a bound on what count of the candidates can add to a set.
func (n *need) mostFrom(candidates nodes, count int) (sum int64) {
	for _, id := range n.richest {
		if count == 0 {
			break
		}
		if has(candidates, id) {
			sum += n.most[id]
			count--
		}
	}
	return sum
}

func allMet(needs []*need, set nodes) bool {
	return !slices.ContainsFunc(needs, func(n *need) bool { return n.in(set) < n.amount })
}

func has(set nodes, id int) bool { return set&(1<<id) != 0 }

func lowest(set nodes) int { return bits.TrailingZeros64(uint64(set)) }

// highest returns the set of the node with the highest number.
func highest(set nodes) nodes { return 1 << (bits.Len64(uint64(set)) - 1) }
