package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"reflect"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/observe"
)

// chain is the hooks that implement the interface I, in the order of their calls.
type chain[I any] struct {
	hooks []link[I]
}

// link is one hook of a chain.
type link[I any] struct {
	hook     I
	name     string
	observer nodekit.Observer
}

// anyChain is a chain of any interface.
type anyChain interface {
	// add appends the hook if it implements the interface, and reports whether it did.
	add(hook nodekit.Hook, observer nodekit.Observer) bool
}

func (c *chain[I]) add(hook nodekit.Hook, observer nodekit.Observer) bool {
	implementation, ok := hook.(I)
	if ok {
		c.hooks = append(c.hooks, link[I]{implementation, hook.HookName(), observer})
	}
	return ok
}

// checkSingle returns an error if the chain has several hooks.
func (c *chain[I]) checkSingle() error {
	if len(c.hooks) < 2 {
		return nil
	}
	return fmt.Errorf("hooks %q and %q are both a %s, and only one may be", c.hooks[0].name, c.hooks[1].name, reflect.TypeFor[I]())
}

// call calls a method of each hook, up to the first that fails.
func (c *chain[I]) call(ctx context.Context, method string, call func(context.Context, I) error) error {
	for _, link := range c.hooks {
		if err := link.call(ctx, method, call); err != nil {
			return err
		}
	}
	return nil
}

// notify calls a method that can't fail of each hook.
func (c *chain[I]) notify(ctx context.Context, method string, call func(context.Context, I)) {
	_ = c.call(ctx, method, func(ctx context.Context, hook I) error {
		call(ctx, hook)
		return nil
	})
}

func (l link[I]) call(ctx context.Context, method string, call func(context.Context, I) error) error {
	ctx, end := observe.Begin(ctx, l.observer, nodekit.Operation{Kind: nodekit.OperationHook, Name: method, Hook: l.name})
	err := call(ctx, l.hook)
	end(err)
	if err != nil {
		return &hookError{hook: l.name, err: err}
	}
	return nil
}

// hookError remembers for the log which hook failed. Its message is the hook's own,
// because users see that in events and statuses.
type hookError struct {
	hook string
	err  error
}

func (e *hookError) Error() string { return e.err.Error() }
func (e *hookError) Unwrap() error { return e.err }

// failedHook returns the name of the hook that an error came from.
func failedHook(err error) (name string, ok bool) {
	failure, ok := errors.AsType[*hookError](err)
	if !ok {
		return "", false
	}
	return failure.hook, true
}
