package background

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestFunctionsRunOnlyDuringRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g Group
		var started, ended atomic.Int32
		work := func(ctx context.Context) {
			started.Add(1)
			<-ctx.Done()
			time.Sleep(time.Second)
			ended.Add(1)
		}
		g.Go(work)
		g.After(time.Minute, work)
		g.After(time.Minute, work).Stop()
		g.After(2*time.Hour, work)
		synctest.Wait()
		if started.Load() != 0 {
			t.Error("a function began before Run")
		}

		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		g.Run(ctx)
		if ended.Load() != 2 {
			t.Errorf("Run returned when %d functions had ended, want 2", ended.Load())
		}
		time.Sleep(2 * time.Hour)
		if started.Load() != 2 {
			t.Error("a function began after Run")
		}
	})
}
