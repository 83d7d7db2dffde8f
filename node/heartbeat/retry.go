package heartbeat

import (
	"context"
	"time"

	"github.com/go-logr/logr"

	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/backoff"
	"github.com/nodekit/nodekit/internal/trouble"
)

const requestTimeout = 10 * time.Second

// retries has its longest wait well within the time that the node controller allows.
var retries = backoff.Policy{Initial: 100 * time.Millisecond, Max: 5 * time.Second}

// retrier paces the attempts of one loop, and logs a lasting failure only once.
type retrier struct {
	task    string
	trouble *trouble.Latch
	delay   time.Duration
	lastErr string
}

func (r *retrier) reset() { r.delay, r.lastErr = 0, "" }

// wait logs err, if any, and backs off. It returns false if ctx ends.
func (r *retrier) wait(ctx context.Context, err error) bool {
	if ctx.Err() != nil {
		return false
	}
	if err != nil && err.Error() != r.lastErr {
		logr.FromContextOrDiscard(ctx).Error(err, "Failed, and will keep trying", "task", r.task)
	}
	r.lastErr = message(err)
	r.delay = retries.Next(r.delay)
	wait := backoff.Jitter(r.delay)
	if err != nil {
		r.trouble.Fail("Can't "+r.task, err, time.Now().Add(wait))
	}
	return background.Sleep(ctx, wait) == nil
}
