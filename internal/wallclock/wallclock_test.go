package wallclock

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestJumpsInEitherDirection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var offset, jumps atomic.Int64
		ctx := WithOffset(t.Context(), func() time.Duration { return time.Duration(offset.Load()) })
		began := Now(ctx)
		go OnJump(ctx, func() { jumps.Add(1) })
		for _, step := range []struct {
			offset, age time.Duration
			jumps       int64
		}{
			{time.Second, time.Minute + time.Second, 0},
			{2 * time.Second, 2*time.Minute + 2*time.Second, 1},
			{-time.Hour, 3 * time.Minute, 2},
			{time.Hour, time.Hour + 4*time.Minute, 3},
		} {
			synctest.Wait()
			offset.Store(int64(step.offset))
			time.Sleep(time.Minute)
			if jumps.Load() != step.jumps || began.Age(ctx) != step.age {
				t.Errorf("at %v there were %d jumps, and the age is %v", step.offset, jumps.Load(), began.Age(ctx))
			}
		}
	})
}
