// Package apicall has what all requests to the API server must allow for: a proxy that
// answers in its place, and a webhook that makes it slow.
package apicall

import (
	"context"
	"errors"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// MaxTimeout outlasts the 34 seconds that the API server gives a write and its webhooks.
const MaxTimeout = 35 * time.Second

// IsAbsent reports whether the API server says that the object does not exist. A load
// balancer without a route says 404 too, and so does a server that lacks the path.
func IsAbsent(err error) bool {
	answer, ok := errors.AsType[*apierrors.StatusError](err)
	if !ok || !apierrors.IsNotFound(err) || apierrors.IsUnexpectedServerError(err) {
		return false
	}
	return answer.ErrStatus.Details != nil && answer.ErrStatus.Details.Name != ""
}

// shortRun is how many requests get the least time, after the most was not enough.
const shortRun = 3

// Timeout is the time that one loop gives its requests. It starts short, so that a dead
// connection is soon given up, and grows if requests need that.
type Timeout struct {
	// Least is where it starts.
	Least   time.Duration
	current time.Duration
	// short counts down the requests that get only Least.
	short int
}

// Do makes a request under the timeout.
func (t *Timeout) Do(ctx context.Context, request func(context.Context) error) error {
	limit := max(t.current, t.Least)
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	began := time.Now()
	err := request(ctx)
	switch took := time.Since(began); {
	case err == nil:
		t.current, t.short = min(2*took, MaxTimeout), 0
	case t.short > 0:
		t.short--
	case took >= MaxTimeout:
		// The server is not slow but away, and short requests notice its return sooner.
		t.current, t.short = 0, shortRun
	case took >= limit:
		t.current = min(2*limit, MaxTimeout)
	}
	return err
}
