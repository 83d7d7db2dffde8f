// Package background ties goroutines that are started on demand to the Run
// method of the component that owns them, and lets goroutines sleep and be woken.
package background

import (
	"context"
	"sync"
	"time"
)

// Group runs functions for as long as its Run method does. The zero value is
// ready to use.
type Group struct {
	mu      sync.Mutex
	ctx     context.Context // nil until Run
	waiting []func(context.Context)
	running sync.WaitGroup
}

// Go calls f on a new goroutine, with Run's context. Before Run, f waits for
// it. After Run, f is dropped.
func (g *Group) Go(f func(context.Context)) {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch ctx := g.ctx; {
	case ctx == nil:
		g.waiting = append(g.waiting, f)
	case ctx.Err() == nil:
		g.running.Go(func() { f(ctx) })
	}
}

// After is Go after a delay. Stopping the timer in time prevents the call.
func (g *Group) After(delay time.Duration, f func(context.Context)) *time.Timer {
	return time.AfterFunc(delay, func() { g.Go(f) })
}

// Run blocks until ctx is done and every function has returned. It is called once.
func (g *Group) Run(ctx context.Context) {
	g.mu.Lock()
	g.ctx = ctx
	for _, f := range g.waiting {
		g.running.Go(func() { f(ctx) })
	}
	g.waiting = nil
	g.mu.Unlock()

	<-ctx.Done()
	// Once the lock has been held, no call of Go can still add to the group.
	g.mu.Lock()
	g.waiting = nil
	g.mu.Unlock()
	g.running.Wait()
}
