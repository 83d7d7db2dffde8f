// Package retry spaces out attempts.
package retry

import (
	"context"
	"math/rand/v2"
	"time"
)

const firstDelay = 50 * time.Millisecond

// Backoff is a delay that doubles from 50 ms up to Max, less some jitter.
type Backoff struct {
	Max  time.Duration
	last time.Duration
}

// Wait sleeps for the next delay, and reports whether ctx is still live.
func (b *Backoff) Wait(ctx context.Context) bool {
	b.last = min(max(2*b.last, firstDelay), b.Max)
	select {
	case <-time.After(b.last - rand.N(b.last/5)):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// Fresh reports whether there has been no wait since the start or the last Reset.
func (b *Backoff) Fresh() bool { return b.last == 0 }

// Reset goes back to the shortest delay.
func (b *Backoff) Reset() { b.last = 0 }
