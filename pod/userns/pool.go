package userns

import (
	"math"
	"slices"
)

// span is the host's IDs from first up to, but without, end.
type span struct{ first, end uint64 }

// usable leaves out the last ID, which system calls take to mean "none".
var usable = span{0, math.MaxUint32}

func (s span) intersect(other span) span {
	return span{max(s.first, other.first), min(s.end, other.end)}
}

func (s span) isEmpty() bool { return s.first >= s.end }

func (s span) overlaps(other span) bool { return !s.intersect(other).isEmpty() }

// pool is the blocks that pods may have. Each of its spans is made of whole ones.
type pool struct {
	blockSize uint64
	spans     []span
}

// newPool returns the blocks that lie within both a span of users and one of groups.
func newPool(users, groups []span, blockSize uint64) pool {
	p := pool{blockSize: blockSize}
	for _, u := range users {
		for _, g := range groups {
			s := u.intersect(g).intersect(span{blockSize, usable.end})
			s.first += (blockSize - s.first%blockSize) % blockSize
			s.end -= s.end % blockSize
			if !s.isEmpty() {
				p.spans = append(p.spans, s)
			}
		}
	}
	return p
}

func (p pool) size() (blocks uint64) {
	for _, s := range p.spans {
		blocks += (s.end - s.first) / p.blockSize
	}
	return blocks
}

// block returns one by its index, which wraps around. The pool must not be empty.
func (p pool) block(index uint64) span {
	offset := index % p.size() * p.blockSize
	for _, s := range p.spans {
		if s.first+offset < s.end {
			return span{s.first + offset, s.first + offset + p.blockSize}
		}
		offset -= s.end - s.first
	}
	panic("userns: the pool is smaller than its size")
}

// findFree returns the first block from an index on that overlaps nothing that is held.
func (p pool) findFree(from uint64, held []span) (span, bool) {
	for i := range p.size() {
		if block := p.block(from + i); !slices.ContainsFunc(held, block.overlaps) {
			return block, true
		}
	}
	return span{}, false
}
