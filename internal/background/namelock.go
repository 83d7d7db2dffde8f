package background

import (
	"context"
	"sync"
)

// NameLocks has a mutex for every name. The zero value is ready to use.
type NameLocks struct {
	held sync.Map // from a name to a channel that is closed on its release
}

// Lock waits for a name's lock.
func (l *NameLocks) Lock(name string) (unlock func()) {
	unlock, _ = l.LockContext(context.Background(), name) // That context never ends.
	return unlock
}

// LockContext is Lock, but gives up when ctx ends.
func (l *NameLocks) LockContext(ctx context.Context, name string) (unlock func(), err error) {
	released := make(chan struct{})
	for {
		other, taken := l.held.LoadOrStore(name, released)
		if !taken {
			return func() {
				l.held.Delete(name)
				close(released)
			}, nil
		}
		select {
		case <-other.(chan struct{}):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}
