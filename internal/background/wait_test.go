package background

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestSignalsMerge(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		signal := make(chan struct{}, 1)
		Notify(signal)
		Notify(signal)
		if len(signal) != 1 {
			t.Errorf("%d signals wait, want 1", len(signal))
		}
	})
}

func TestSleepEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if err := Sleep(ctx, time.Second); err != nil || time.Since(began) != time.Second {
			t.Errorf("a short sleep ended at %s with %v", time.Since(began), err)
		}
		if err := Sleep(ctx, time.Hour); !errors.Is(err, context.DeadlineExceeded) || time.Since(began) != time.Minute {
			t.Errorf("a long sleep ended at %s with %v", time.Since(began), err)
		}
	})
}
