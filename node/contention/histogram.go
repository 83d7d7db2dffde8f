package contention

import "time"

// As in bpf/runqueue.c. The last bucket has no bound.
const (
	buckets    = 21
	firstBound = 4 * time.Microsecond
)

// Histogram counts waits in buckets whose bounds double, from 4 µs to about 2 s.
// The zero value is empty.
type Histogram struct {
	counts [buckets]uint64
}

// Count returns the number of waits.
func (h Histogram) Count() (total uint64) {
	for _, count := range h.counts {
		total += count
	}
	return total
}

// Quantile estimates the length that the fraction q of the waits did not exceed, as
// Prometheus's histogram_quantile does: it is right to within a factor of two, and
// never above the last bound. It is 0 for an empty histogram.
func (h Histogram) Quantile(q float64) time.Duration {
	rank := min(max(q, 0), 1) * float64(h.Count())
	var lower time.Duration
	for i, count := range h.counts[:buckets-1] {
		upper := firstBound << i
		if count > 0 && rank <= float64(count) {
			return lower + time.Duration(float64(upper-lower)*rank/float64(count))
		}
		rank, lower = rank-float64(count), upper
	}
	if h.counts[buckets-1] == 0 {
		return 0
	}
	return lower
}

func (h Histogram) plus(other Histogram) Histogram {
	for i, count := range other.counts {
		h.counts[i] += count
	}
	return h
}

// cumulative returns the number of waits up to each bound, in seconds.
func (h Histogram) cumulative() map[float64]uint64 {
	byBound := make(map[float64]uint64, buckets-1)
	var total uint64
	for i, count := range h.counts[:buckets-1] {
		total += count
		byBound[float64(firstBound<<i)/float64(time.Second)] = total
	}
	return byBound
}
