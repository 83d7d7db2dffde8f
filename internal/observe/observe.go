// Package observe shows operations to a [nodekit.Observer].
package observe

import (
	"cmp"
	"context"
	"time"

	"github.com/nodekit/nodekit"
)

// parentKey is the context key of the operation that is under way.
type parentKey struct{}

// parent is an operation that is under way, and who sees it.
type parent struct {
	nodekit.Operation
	observer nodekit.Observer
}

// For returns a context whose operations are on behalf of a pod, and of one of its
// containers unless that name is empty.
func For(ctx context.Context, pod nodekit.PodRef, container string) context.Context {
	return context.WithValue(ctx, parentKey{}, parent{Operation: nodekit.Operation{Pod: pod, Container: container}})
}

// Do runs an operation under the eyes of an observer, which may be nil.
func Do(ctx context.Context, observer nodekit.Observer, op nodekit.Operation, run func(context.Context) error) error {
	ctx, end := Begin(ctx, observer, op)
	err := run(ctx)
	end(err)
	return err
}

// Nested is [Do] for whoever sees the operation that ctx belongs to. It lets a hook
// show its own work without having been given an observer.
func Nested(ctx context.Context, op nodekit.Operation, run func(context.Context) error) error {
	outer, _ := ctx.Value(parentKey{}).(parent)
	return Do(ctx, outer.observer, op, run)
}

// Begin is [Do] for an operation that outlasts a call, such as a stream. The pod,
// container and hook that op lacks are those of the operation that ctx belongs to.
func Begin(ctx context.Context, observer nodekit.Observer, op nodekit.Operation) (_ context.Context, end func(error)) {
	if observer == nil {
		return ctx, func(error) {}
	}
	outer, _ := ctx.Value(parentKey{}).(parent)
	op.Pod = cmp.Or(op.Pod, outer.Pod)
	op.Container = cmp.Or(op.Container, outer.Container)
	op.Hook = cmp.Or(op.Hook, outer.Hook)

	ctx = observer.Begin(context.WithValue(ctx, parentKey{}, parent{op, observer}), op)
	start := time.Now()
	return ctx, func(err error) {
		observer.End(ctx, op, nodekit.OperationResult{Duration: time.Since(start), Err: err})
	}
}
