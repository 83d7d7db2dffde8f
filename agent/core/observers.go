package core

import (
	"context"
	"slices"

	"github.com/nodekit/nodekit"
)

// Observers is a [nodekit.Observer] that shows each operation to several others.
// The zero value has none.
type Observers struct {
	list []nodekit.Observer
}

// Add appends an observer, unless it is nil. Call it before anything runs.
func (o *Observers) Add(observer nodekit.Observer) {
	if observer != nil {
		o.list = append(o.list, observer)
	}
}

// Begin calls the observers in their order.
func (o *Observers) Begin(ctx context.Context, op nodekit.Operation) context.Context {
	contexts := make([]context.Context, len(o.list))
	for i, observer := range o.list {
		ctx = observer.Begin(ctx, op)
		contexts[i] = ctx
	}
	return context.WithValue(ctx, o, contexts)
}

// End calls the observers in reverse order, each with the context that it returned.
func (o *Observers) End(ctx context.Context, op nodekit.Operation, result nodekit.OperationResult) {
	contexts, _ := ctx.Value(o).([]context.Context)
	for i, ctx := range slices.Backward(contexts) {
		o.list[i].End(ctx, op, result)
	}
}
