package lifecycle

import (
	"context"
	"sync"
	"time"
)

// How long a call to the runtime may go on after the manager was told to stop.
const (
	// createShutdownTimeout is for calls that make a sandbox or a container. The next
	// agent removes what they leave, and tries again.
	createShutdownTimeout = 3 * time.Second
	// startShutdownTimeout is for the call that starts a container. If that is cut
	// short, the container fails, because it may have run.
	startShutdownTimeout = time.Minute
)

// shutdown lets the calls that are under way finish when the manager stops.
type shutdown struct {
	// running is Run's context.
	running context.Context

	mu       sync.Mutex
	draining bool
	starts   sync.WaitGroup
}

// Drain keeps further containers from starting, and waits until the runtime has
// answered for those that it is starting, or until ctx ends. A process that can't
// wait for all of [Manager.Run] must at least wait for this, or it may fail a job.
func (m *Manager) Drain(ctx context.Context) {
	s := &m.shutdown
	s.mu.Lock()
	s.draining = true
	s.mu.Unlock()

	drained := make(chan struct{})
	go func() {
		s.starts.Wait()
		close(drained)
	}()
	select {
	case <-drained:
	case <-ctx.Done():
	}
}

// start makes the call that starts a container, unless the manager is stopping.
func (s *shutdown) start(ctx context.Context, call func(context.Context) error) error {
	s.mu.Lock()
	if s.draining {
		s.mu.Unlock()
		return ErrStopped
	}
	s.starts.Add(1)
	s.mu.Unlock()
	defer s.starts.Done()
	return s.uninterrupted(ctx, startShutdownTimeout, call)
}

// uninterrupted makes a call that must not be cancelled half-way, unless ctx has
// already ended. A runtime may still complete a cancelled call, after the worker
// has seen nothing come of it. The call is cancelled only when the manager has been
// stopping for longer than the timeout.
func (s *shutdown) uninterrupted(ctx context.Context, timeout time.Duration, call func(context.Context) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	stopWaiting := context.AfterFunc(s.running, func() {
		select {
		case <-time.After(timeout):
			cancel()
		case <-ctx.Done():
		}
	})
	defer stopWaiting()
	return call(ctx)
}
