package criruntime

import (
	"context"
	"sync"
)

// turns keeps a container's start and its updates apart. containerd reads the
// spec early in a start, and until that has ended an update changes only the spec.
type turns struct {
	mu    sync.Mutex
	taken map[string]chan struct{} // by container ID; closed at the turn's end
}

func (t *turns) take(ctx context.Context, id string) (end func(), err error) {
	for {
		t.mu.Lock()
		other := t.taken[id]
		if other == nil {
			break
		}
		t.mu.Unlock()
		select {
		case <-other:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	defer t.mu.Unlock()
	own := make(chan struct{})
	t.taken[id] = own
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.taken, id)
		close(own)
	}, nil
}
