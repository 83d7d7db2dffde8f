// Package wallclock notices when the wall clock parts from the clock of timers. That
// happens when it is set, and when the machine is suspended, which stops timers.
package wallclock

import (
	"context"
	"time"

	"github.com/nodekit/nodekit/internal/background"
)

const (
	// poll bounds how long a jump goes unnoticed. Waking up is most of an idle agent's work.
	poll = 20 * time.Second
	// minJump is the least that counts. Smaller ones add up.
	minJump = 2 * time.Second
)

type offsetKey struct{}

// WithOffset returns a context in which the wall clock is ahead by what offset returns.
// It is for tests, which can't set the machine's.
func WithOffset(ctx context.Context, offset func() time.Duration) context.Context {
	return context.WithValue(ctx, offsetKey{}, offset)
}

// now has no monotonic reading, so that differences are the wall clock's.
func now(ctx context.Context) time.Time {
	wall := time.Now().Round(0)
	if offset, ok := ctx.Value(offsetKey{}).(func() time.Duration); ok {
		return wall.Add(offset())
	}
	return wall
}

// Instant is a moment by both clocks.
type Instant struct{ timers, wall time.Time }

// Now returns the present.
func Now(ctx context.Context) Instant { return Instant{time.Now(), now(ctx)} }

// Age is how long ago the instant was, by whichever clock says more. So nothing that
// expires is ever taken to be younger than it is.
func (i Instant) Age(ctx context.Context) time.Duration {
	return max(time.Since(i.timers), now(ctx).Sub(i.wall))
}

// Drift is the sum of the wall clock's jumps since the instant.
func (i Instant) Drift(ctx context.Context) time.Duration {
	return now(ctx).Sub(i.wall) - time.Since(i.timers)
}

// AwaitJump returns nil when the wall clock has jumped since the instant, in either
// direction, or else ctx's error.
func (i Instant) AwaitJump(ctx context.Context) error {
	for {
		// All who wait look at the same moment, so the process wakes once.
		wait := poll - time.Duration(time.Now().UnixNano()%int64(poll))
		if err := background.Sleep(ctx, wait); err != nil {
			return err
		}
		if i.Drift(ctx).Abs() >= minJump {
			return nil
		}
	}
}

// OnJump calls f after each jump, until ctx ends.
func OnJump(ctx context.Context, f func()) {
	for since := Now(ctx); since.AwaitJump(ctx) == nil; f() {
		since = Now(ctx)
	}
}
