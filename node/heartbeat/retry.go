package heartbeat

import (
	"context"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/nodekit/nodekit/internal/background"
)

const (
	requestTimeout = 10 * time.Second
	// The longest wait is well within the time that the node controller allows.
	firstRetry, lastRetry = 100 * time.Millisecond, 5 * time.Second
)

// retrier paces the attempts of one loop, and logs a lasting failure only once.
type retrier struct {
	task    string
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
	r.delay, r.lastErr = min(max(2*r.delay, firstRetry), lastRetry), message(err)
	return background.Sleep(ctx, wait.Jitter(r.delay, 0.2)) == nil
}
