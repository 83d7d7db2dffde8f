package backoff

import (
	"math"
	"testing"
	"time"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestDelayDoublesUpToItsLimit(t *testing.T) {
	policy := Policy{Initial: time.Second, Max: 5 * time.Second}
	var delays []time.Duration
	for delay := policy.Next(0); len(delays) < 5; delay = policy.Next(delay) {
		delays = append(delays, delay/time.Second)
	}
	check.Equal(t, "seconds", delays, []time.Duration{1, 2, 4, 5, 5})
}

func TestLimitWins(t *testing.T) {
	check.Equal(t, "below Initial", Policy{Initial: time.Minute, Max: time.Second}.Next(0), time.Second)
	check.Equal(t, "near overflow", Policy{Initial: time.Second, Max: math.MaxInt64}.Next(math.MaxInt64-1), math.MaxInt64)
}

func TestJitterOnlyShortens(t *testing.T) {
	seen := map[time.Duration]bool{}
	for range 100 {
		delay := Jitter(4 * time.Second)
		if delay < 3*time.Second || delay > 4*time.Second {
			t.Fatalf("4s became %v", delay)
		}
		seen[delay] = true
	}
	if len(seen) == 1 {
		t.Error("every delay was the same")
	}
}
