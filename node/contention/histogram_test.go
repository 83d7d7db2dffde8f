package contention

import (
	"testing"
	"time"
)

func TestHistogram(t *testing.T) {
	h := Histogram{[buckets]uint64{1: 90, 10: 8, buckets - 1: 2}}
	for q, want := range map[float64]time.Duration{
		-1: 4 * time.Microsecond, 0.45: 6 * time.Microsecond, 0.94: 3072 * time.Microsecond, 0.99: 2097152 * time.Microsecond, 2: 2097152 * time.Microsecond,
	} {
		if got := h.Quantile(q); (got - want).Abs() > time.Nanosecond {
			t.Errorf("quantile %v is %v, want %v", q, got, want)
		}
	}
	if got := (Histogram{}).Quantile(0.99); got != 0 {
		t.Errorf("the quantile of nothing is %v", got)
	}
	if got := h.cumulative(); got[4e-6] != 0 || got[8e-6] != 90 || got[0.004096] != 98 || got[2.097152] != 98 || h.Count() != 100 {
		t.Errorf("the buckets are %v", got)
	}
}
