package server

import (
	"context"
	"time"

	"github.com/nodekit/nodekit/internal/apicall"
	"github.com/nodekit/nodekit/internal/backoff"
)

const reviewAttempts = 5

var reviewBackOff = backoff.Policy{Initial: 100 * time.Millisecond, Max: time.Second}

// retryReview repeats a request for a review until it is answered, a few times at most.
func retryReview[T any](ctx context.Context, request func(context.Context) (T, error)) (answer T, err error) {
	ctx, cancel := context.WithTimeout(ctx, apicall.MaxTimeout)
	defer cancel()
	timeout, retries := apicall.Timeout{Least: reviewTimeout}, reviewBackOff.Retrier()
	for attempt := 1; ; attempt++ {
		err = timeout.Do(ctx, func(ctx context.Context) (err error) {
			answer, err = request(ctx)
			return err
		})
		if err == nil || attempt == reviewAttempts || retries.Wait(ctx) != nil {
			return answer, err
		}
	}
}
