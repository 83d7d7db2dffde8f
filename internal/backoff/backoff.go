// Package backoff spaces out attempts that keep failing.
package backoff

import (
	"math/rand/v2"
	"time"
)

// Policy doubles a delay from Initial up to Max.
type Policy struct {
	Initial, Max time.Duration
}

// Next returns the delay that follows last. After a success, last is zero.
func (p Policy) Next(last time.Duration) time.Duration {
	if last > p.Max/2 {
		return p.Max
	}
	return min(max(2*last, p.Initial), p.Max)
}

// Jitter shortens a delay by up to a quarter, so that those who failed together
// don't try again together.
func Jitter(delay time.Duration) time.Duration {
	return delay - time.Duration(rand.Float64()*float64(delay)/4)
}
