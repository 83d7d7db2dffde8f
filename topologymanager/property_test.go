package topologymanager_test

import (
	"cmp"
	"flag"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/topologymanager"
)

var cases = flag.Int("cases", 600, "how many generated machines to compare with the brute-force merge")

// reference is the kubelet's way to choose: list every set for each resource, and try every combination.
type reference struct {
	all      nodes
	distance [64][64]int
}

func subsetsOf(all nodes) (sets []nodes) {
	for set := all; set != 0; set = (set - 1) & all {
		sets = append(sets, set)
	}
	return sets
}

func holds(hint nodekit.NUMAHint, set nodes, amountOf func(nodekit.NUMASupply) int64) bool {
	for _, need := range hint.Needs {
		var sum int64
		for _, supply := range need.Supply {
			if supply.Nodes&set != 0 {
				sum += amountOf(supply)
			}
		}
		if sum < need.Amount {
			return false
		}
	}
	return true
}

func serves(hint nodekit.NUMAHint, set nodes) bool {
	if slices.Contains(hint.Groups, set) {
		return true
	}
	if set&hint.Excluded != 0 || slices.ContainsFunc(hint.Near, func(place nodes) bool { return place&set == 0 }) {
		return false
	}
	return holds(hint, set, func(s nodekit.NUMASupply) int64 { return s.Free })
}

// list returns the kubelet's hints for one resource.
func (r *reference) list(hint nodekit.NUMAHint) (listed []nodekit.NUMAAffinity) {
	least := r.all.Count()
	for _, set := range subsetsOf(r.all) {
		if holds(hint, set, func(s nodekit.NUMASupply) int64 { return s.Total }) {
			least = min(least, set.Count())
		}
	}
	for _, set := range subsetsOf(r.all) {
		if serves(hint, set) {
			listed = append(listed, nodekit.NUMAAffinity{Nodes: set, Preferred: set.Count() == least || r.isSocketAligned(hint, set, least)})
		}
	}
	return listed
}

func (r *reference) isSocketAligned(hint nodekit.NUMAHint, set nodes, least int) bool {
	if len(hint.Sockets) == 0 {
		return false
	}
	perSocket := max((r.all&^hint.Excluded).Count()/len(hint.Sockets), 1)
	touched := slices.DeleteFunc(slices.Clone(hint.Sockets), func(socket nodes) bool { return socket&set == 0 })
	return len(touched) == (least+perSocket-1)/perSocket
}

// combinations returns every distinct result of taking one hint from each list.
func (r *reference) combinations(lists [][]nodekit.NUMAAffinity) (results []nodekit.NUMAAffinity) {
	for i, list := range lists {
		if i == 0 {
			results = list
			continue
		}
		// Equal partial results have equal futures. Keeping one of each makes 8 nodes affordable.
		seen := map[nodekit.NUMAAffinity]bool{}
		var next []nodekit.NUMAAffinity
		for _, a := range results {
			for _, b := range list {
				merged := nodekit.NUMAAffinity{Nodes: a.Nodes & b.Nodes, Preferred: a.Preferred && b.Preferred && a.Nodes == b.Nodes}
				if merged.Nodes != 0 && !seen[merged] {
					seen[merged] = true
					next = append(next, merged)
				}
			}
		}
		results = next
	}
	return results
}

func (r *reference) meanDistance(set nodes) float64 {
	sum := 0
	for a := range set.All() {
		for b := range set.All() {
			sum += r.distance[a][b]
		}
	}
	return float64(sum) / float64(set.Count()*set.Count())
}

// merge returns the choice of a policy, and whether that admits the pod.
func (r *reference) merge(hints []nodekit.NUMAHint, policy topologymanager.Policy, closest bool) (nodekit.NUMAAffinity, bool) {
	if policy == topologymanager.None {
		return nodekit.NUMAAffinity{}, true
	}
	var lists [][]nodekit.NUMAAffinity
	target, allFit := 0, true
	for _, hint := range hints {
		list := r.list(hint)
		if policy == topologymanager.SingleNUMANode {
			list, closest = slices.DeleteFunc(list, func(a nodekit.NUMAAffinity) bool { return a.Nodes.Count() > 1 }), false
		}
		if len(list) == 0 {
			allFit = false // It counts as one hint for any node, which is not preferred.
			continue
		}
		lists = append(lists, list)
		target = max(target, slices.MinFunc(list, func(a, b nodekit.NUMAAffinity) int { return a.Nodes.Count() - b.Nodes.Count() }).Nodes.Count())
	}

	rank := func(a nodekit.NUMAAffinity) []int {
		switch size := a.Nodes.Count(); {
		case a.Preferred:
			return []int{0, size}
		case size <= target:
			return []int{1, -size}
		default:
			return []int{2, size}
		}
	}
	results := r.combinations(lists)
	for i := range results {
		results[i].Preferred = results[i].Preferred && allFit
	}
	best := nodekit.NUMAAffinity{Nodes: r.all}
	if len(results) > 0 {
		best = slices.MinFunc(results, func(a, b nodekit.NUMAAffinity) int {
			order := slices.Compare(rank(a), rank(b))
			if order == 0 && closest {
				order = cmp.Compare(r.meanDistance(a.Nodes), r.meanDistance(b.Nodes))
			}
			return cmp.Or(order, cmp.Compare(a.Nodes, b.Nodes))
		})
	}
	if !best.Preferred && policy != topologymanager.BestEffort {
		return nodekit.NUMAAffinity{}, false
	}
	return best, true
}

type generator struct {
	*rand.Rand
	reference
}

func newGenerator(seed int) *generator {
	g := &generator{Rand: rand.New(rand.NewPCG(uint64(seed), 0))}
	sizes := []int{1, 2, 3, 3, 4, 4, 4, 5, 5, 5, 6, 6, 6, 7, 8}
	count := sizes[g.IntN(len(sizes))]
	g.all = firstNodes(count)
	if g.oneIn(2) {
		g.all = 0
		for _, id := range g.Perm(64)[:count] {
			g.all |= nodekit.NUMANode(id)
		}
	}
	for a := range g.all.All() {
		for b := range g.all.All() {
			g.distance[a][b] = 12 + 4*g.IntN(3)
		}
		g.distance[a][a] = 10 + g.IntN(4)/3
	}
	return g
}

func (g *generator) oneIn(n int) bool { return g.IntN(n) == 0 }

// some returns at least one of the nodes, and at most that many.
func (g *generator) some(most int) (set nodes) {
	ids := slices.Collect(g.all.All())
	for range 1 + g.IntN(most) {
		set |= nodekit.NUMANode(ids[g.IntN(len(ids))])
	}
	return set
}

// need is of about width nodes, since only resources of the same width can share a preferred set.
func (g *generator) need(width int) nodekit.NUMANeed {
	perNode, busy, uneven := 1+g.Int64N(6), 1+g.IntN(5), g.oneIn(4)
	need := nodekit.NUMANeed{Amount: int64(width)*perNode - g.Int64N(perNode)}
	add := func(place nodes, total int64) {
		free := total
		if g.oneIn(busy) {
			free = g.Int64N(total + 1)
		}
		need.Supply = append(need.Supply, nodekit.NUMASupply{Nodes: place, Free: free, Total: total})
	}
	for id := range g.all.All() {
		if uneven {
			add(nodekit.NUMANode(id), g.Int64N(2*perNode))
		} else {
			add(nodekit.NUMANode(id), perNode)
		}
	}
	for g.oneIn(5) {
		add(g.some(3), 1+g.Int64N(2))
	}
	return need
}

func (g *generator) hint(width int) nodekit.NUMAHint {
	if g.oneIn(5) {
		width = 1 + g.IntN(g.all.Count())
	}
	hint := nodekit.NUMAHint{Resource: "example.com/thing", Needs: []nodekit.NUMANeed{g.need(width)}}
	for g.oneIn(6) {
		hint.Needs = append(hint.Needs, g.need(1+g.IntN(width)))
	}
	for g.oneIn(6) {
		hint.Near = append(hint.Near, g.some(2))
	}
	for g.oneIn(4) {
		group := g.some(width + 1)
		if !g.oneIn(4) {
			hint.Excluded |= group
		}
		if !g.oneIn(3) {
			hint.Groups = append(hint.Groups, group)
		}
	}
	if g.oneIn(4) {
		for ids := range slices.Chunk(slices.Collect(g.all.All()), 1+g.IntN(4)) {
			var socket nodes
			for _, id := range ids {
				socket |= nodekit.NUMANode(id)
			}
			hint.Sockets = append(hint.Sockets, socket)
		}
	}
	return hint
}

func TestSearchAgreesWithBruteForce(t *testing.T) {
	outcomes := map[string]int{}
	for seed := range *cases {
		g := newGenerator(seed)
		sysfs := sysfsOf(g.all, func(a, b int) int { return g.distance[a][b] })
		width := 1 + g.IntN((g.all.Count()+1)/2)
		var hints []nodekit.NUMAHint
		// One hinter has no opinion.
		hinters := []nodekit.NUMAHinter{always()}
		for range 1 + g.IntN(4) {
			hint := g.hint(width)
			hints, hinters = append(hints, hint), append(hinters, always(hint))
		}

		policy := policies[1]
		if seed%2 == 0 {
			policy = policies[seed/2%len(policies)]
		}
		var choices []nodekit.NUMAAffinity
		for _, closest := range []bool{false, true} {
			m := newManager(configOf(policy, closest), sysfs, hinters...)
			err := admit(m, newPod("pod", "app"))
			got := m.Affinity("pod", "app")
			want, admitted := g.merge(hints, policy, closest)
			if got != want || admitted != (err == nil) {
				t.Fatalf("seed %d, %s, closest %t, nodes %s: got %+v and error %v, want %+v and admitted %t\nhints: %+v", seed, policy, closest, g.all, got, err, want, admitted, hints)
			}
			choices = append(choices, got)
		}
		switch got := choices[0]; {
		case policy == topologymanager.None:
		case got != choices[1] && got.Preferred:
			outcomes["preferred, by distance"]++
		case got != choices[1]:
			outcomes["compromise, by distance"]++
		case got.Nodes == 0:
			outcomes["refused by "+string(policy)]++
		case got.Preferred:
			outcomes["preferred by "+string(policy)]++
		default:
			outcomes["compromise"]++
		}
	}
	t.Log(outcomes)
	if len(outcomes) != 8 {
		t.Errorf("the generator reaches only these outcomes: %v", outcomes)
	}
}

// Beyond 8 nodes a search may be cut short, which must not happen on those that a kubelet can still handle.
func TestSearchIsExactOnTenNodes(t *testing.T) {
	for seed := range *cases / 100 {
		g := newGenerator(seed)
		g.all = firstNodes(10)
		for a := range g.all.All() {
			for b := range g.all.All() {
				g.distance[a][b] = pairedDistance(a, b)
			}
		}
		width := 2 + g.IntN(4)
		hints := []nodekit.NUMAHint{g.hint(width), g.hint(width)}
		m := newManager(configOf(topologymanager.BestEffort, true), sysfsOf(g.all, pairedDistance), always(hints...))
		check(t, admit(m, newPod("pod", "app")))
		if want, _ := g.merge(hints, topologymanager.BestEffort, true); m.Affinity("pod", "app") != want {
			t.Fatalf("seed %d: got %+v, want %+v\nhints: %+v", seed, m.Affinity("pod", "app"), want, hints)
		}
	}
}

// Brute force can't check 64 nodes. So one preferred set is planted among busy nodes, and some such set must be found.
func TestSearchFindsAPlantedSetOn64Nodes(t *testing.T) {
	sysfs := sysfsOf(firstNodes(64), pairedDistance)
	for seed := range *cases / 100 {
		random := rand.New(rand.NewPCG(uint64(seed), 0))
		width := 1 + random.IntN(16)
		hints := fourResources(random, 64, width, true)
		for _, id := range random.Perm(64)[:width] {
			for _, hint := range hints {
				hint.Needs[0].Supply[id].Free = hint.Needs[0].Supply[id].Total
			}
		}
		m := newManager(configOf(topologymanager.Restricted, seed%2 == 0), sysfs, always(hints...))
		if err := admit(m, newPod("pod", "app")); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
		got := m.Affinity("pod", "app").Nodes
		if got.Count() != width || slices.ContainsFunc(hints, func(h nodekit.NUMAHint) bool { return !serves(h, got) }) {
			t.Fatalf("seed %d: got nodes %s, want %d that serve %+v", seed, got, width, hints)
		}
	}
}
