package cpumanager

import (
	"cmp"
	"math/big"
	"slices"
)

// packer takes CPUs in the largest pieces that fit, from the parts of the machine
// that are fullest, and so leaves large pieces for later requests.
type packer struct {
	strategy
	topology *Topology
	free     mask
	need     int
	chosen   []int
	// widths counts the free cores by their threads, if only whole ones may be taken.
	widths []int
}

// pack returns count of the free CPUs, or nil if there is no such choice.
func (s strategy) pack(t *Topology, free mask, count int) []int {
	p := s.newPacker(t, slices.Clone(free), count)
	if p == nil {
		return nil
	}
	p.takeWhole(t.outer)
	p.takeWhole(t.inner, t.outer)
	if s.alignL3 {
		p.takeWhole(t.l3s, t.outer, t.inner)
		if rest := p.restInOneL3(); rest != nil {
			return append(p.chosen, rest...)
		}
	}
	return p.finish()
}

// newPacker returns nil if count can't be had. It takes over free.
func (s strategy) newPacker(t *Topology, free mask, count int) *packer {
	p := &packer{strategy: s, topology: t, free: free, need: count}
	available := 0
	for _, n := range free.counts(t.outer) {
		available += n
	}
	if count <= 0 || count > available {
		return nil
	}
	if s.wholeCores {
		if p.widths = free.coreWidths(t); !addsUp(p.widths, count) {
			return nil
		}
	}
	return p
}

func (p *packer) restInOneL3() []int {
	t := p.topology
	room := p.free.counts(t.l3s)
	for _, l3 := range p.free.fullestFirst(t.l3s, t.outer, t.inner) {
		if room[l3] < p.need {
			continue
		}
		if inside := p.newPacker(t, p.free.within(t.l3s, l3), p.need); inside != nil {
			return inside.finish()
		}
	}
	return nil
}

// finish takes what is still needed as cores, and then as threads.
func (p *packer) finish() []int {
	t := p.topology
	if p.acrossCores || p.byID {
		p.takeFirst(p.spreadThreads())
		return p.chosen
	}
	p.takeWhole(t.cores, t.outer, t.inner)
	if p.need > 0 {
		for _, core := range p.free.fullestFirst(t.cores, t.outer, t.inner) {
			p.takeFirst(t.cores.members[core])
		}
	}
	return p.chosen
}

// spreadThreads orders the free CPUs socket by socket, and within a socket so that
// no core has a further thread taken while another has fewer in use.
func (p *packer) spreadThreads() []int {
	t := p.topology
	turn := make([]int, len(t.cpus))
	for core, free := range p.free.counts(t.cores) {
		inUse := len(t.cores.members[core]) - free
		for _, cpu := range t.cores.members[core] {
			if p.free[cpu] && !p.byID {
				turn[cpu] = inUse
				inUse++
			}
		}
	}
	var order []int
	for _, socket := range p.free.fullestFirst(t.sockets, t.outer) {
		order = append(order, slices.SortedFunc(slices.Values(t.sockets.members[socket]), func(a, b int) int {
			return cmp.Or(turn[a]-turn[b], a-b)
		})...)
	}
	return order
}

// takeWhole takes each wholly free group that the need covers.
func (p *packer) takeWhole(l *level, above ...*level) {
	if p.need == 0 {
		return
	}
	counts := p.free.counts(l)
	for _, group := range p.free.fullestFirst(l, above...) {
		if cpus := l.members[group]; counts[group] == len(cpus) && len(cpus) <= p.need && p.spareCores(cpus) {
			p.takeFirst(cpus)
		}
	}
}

// spareCores takes the cores of cpus out of widths, unless the rest of the need
// could then not be met. With cores of unequal width, a careless choice can do that.
func (p *packer) spareCores(cpus []int) bool {
	if !p.wholeCores {
		return true
	}
	cores, left := p.topology.cores, slices.Clone(p.widths)
	for _, cpu := range cpus {
		if threads := cores.members[cores.groupOf[cpu]]; threads[0] == cpu {
			left[len(threads)]--
		}
	}
	if !addsUp(left, p.need-len(cpus)) {
		return false
	}
	p.widths = left
	return true
}

// takeFirst takes the free ones among cpus, in order, while any are needed.
func (p *packer) takeFirst(cpus []int) {
	for _, cpu := range cpus {
		if p.need > 0 && p.free[cpu] {
			p.free[cpu] = false
			p.chosen = append(p.chosen, cpu)
			p.need--
		}
	}
}

// addsUp reports whether some of the cores, counted by width, have exactly that many threads.
func addsUp(widths []int, threads int) bool {
	widest := len(widths) - 1
	if widest > 0 && slices.Max(widths[:widest]) == 0 {
		return threads%widest == 0 && threads/widest <= widths[widest]
	}
	// Bit n is set if n threads can be had. Batches of 1, 2, 4... cores make up any count.
	sums, shifted := big.NewInt(1), new(big.Int)
	for width, cores := range widths {
		for batch := 1; cores > 0; batch *= 2 {
			sums.Or(sums, shifted.Lsh(sums, uint(width*min(batch, cores))))
			cores -= batch
		}
	}
	return sums.Bit(threads) == 1
}
