// Package exectimeout lets an Execer count a command's time itself.
//
// A plain deadline can't tell a slow command from a slow runtime. A context from
// [With] has one all the same, for the Execers that know nothing else.
package exectimeout

import (
	"context"
	"time"
)

type key struct{}

type limit struct {
	untimed context.Context
	timeout time.Duration
}

// With returns the context for a command that may run for the timeout.
func With(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithValue(ctx, key{}, limit{ctx, timeout}), timeout)
}

// Split undoes [With]. It returns false if ctx did not come from there.
func Split(ctx context.Context) (untimed context.Context, timeout time.Duration, ok bool) {
	l, ok := ctx.Value(key{}).(limit)
	return l.untimed, l.timeout, ok
}
