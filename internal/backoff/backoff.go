// Package backoff spaces out attempts that keep failing.
package backoff

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/nodekit/nodekit/internal/background"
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

// Retrier waits between the attempts of one loop.
type Retrier struct {
	Policy
	last time.Duration
}

// Wait sleeps for the next delay, less some jitter. It returns ctx's error if that ends first.
func (r *Retrier) Wait(ctx context.Context) error {
	r.last = r.Next(r.last)
	return background.Sleep(ctx, Jitter(r.last))
}

// Fresh reports whether there has been no wait since the start or the last Reset.
func (r *Retrier) Fresh() bool { return r.last == 0 }

// Reset goes back to the shortest delay.
func (r *Retrier) Reset() { r.last = 0 }

// Retrier returns one that has not waited yet.
func (p Policy) Retrier() *Retrier { return &Retrier{Policy: p} }
