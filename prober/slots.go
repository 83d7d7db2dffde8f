package prober

import (
	"math/bits"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
)

// slotCapacity is the weight of the probes that share a wake-up: enough to make
// its cost negligible, and few enough that all are done in some milliseconds.
const slotCapacity = 64

// weight is a probe's rough cost, in plain HTTP requests.
func weight(p *v1.Probe) int {
	switch {
	case p.Exec != nil:
		// Starting a process dwarfs a wake-up, and many at once would time out.
		return slotCapacity
	case p.GRPC != nil, p.HTTPGet != nil && p.HTTPGet.Scheme == v1.URISchemeHTTPS:
		return 8
	default:
		return 1
	}
}

// slots hold, for each period, the weight in each of its slots.
type slots map[time.Duration][]int

// seat is a probe's place in a slot.
type seat struct {
	period        time.Duration
	index, weight int
}

// take seats a probe in the first slot with room.
func (s slots) take(p *v1.Probe) seat {
	taken := seat{period: period(p), weight: weight(p)}
	loads := s[taken.period]
	taken.index = slices.IndexFunc(loads, func(load int) bool { return load+taken.weight <= slotCapacity })
	if taken.index < 0 {
		taken.index, loads = len(loads), append(loads, 0)
	}
	loads[taken.index] += taken.weight
	s[taken.period] = loads
	return taken
}

func (s slots) leave(taken seat) {
	loads := s[taken.period]
	loads[taken.index] -= taken.weight
	if !slices.ContainsFunc(loads, func(load int) bool { return load > 0 }) {
		delete(s, taken.period)
	}
}

// next is the slot's first instant after now. Slots lie at 0, 1/2, 1/4, 3/4, 1/8…
// of the period from epoch, so any number of them are spread and none ever moves.
func (s seat) next(epoch, now time.Time) time.Time {
	offset, _ := bits.Mul64(uint64(s.period), bits.Reverse64(uint64(s.index)))
	since := (now.Sub(epoch) + s.period - time.Duration(offset)) % s.period
	return now.Add(s.period - since)
}
