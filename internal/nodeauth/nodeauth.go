// Package nodeauth rides out the moment in which a node has seen a new pod but
// the API server's node authorizer has not, and so refuses what the pod needs.
package nodeauth

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/backoff"
)

const (
	// FirstRetry is the first delay after a refusal. Later ones double.
	FirstRetry = 10 * time.Millisecond
	// MaxLag is how long a refusal may be put down to lag.
	MaxLag = 2 * time.Second
)

// TokenMayLag is for a request for a pod's token. The authorizer says Forbidden of a pod
// that it has not yet seen, and admission says NotFound.
func TokenMayLag(err error) bool { return apierrors.IsForbidden(err) || apierrors.IsNotFound(err) }

// Retry repeats a call for as long as lag could explain its error.
func Retry[T any](ctx context.Context, mayBeLag func(error) bool, call func() (T, error)) (T, error) {
	deadline := time.Now().Add(MaxLag)
	retries := backoff.Policy{Initial: FirstRetry, Max: MaxLag}
	for delay := retries.Initial; ; delay = retries.Next(delay) {
		result, err := call()
		if err == nil || !mayBeLag(err) || time.Until(deadline) < delay {
			return result, err
		}
		if background.Sleep(ctx, delay) != nil {
			return result, err
		}
	}
}
