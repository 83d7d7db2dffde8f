package volume

import "sync"

// nameLocks has a mutex for every name. The zero value is ready to use.
type nameLocks struct {
	held sync.Map // from a name to a channel that is closed on its release
}

func (l *nameLocks) lock(name string) (unlock func()) {
	released := make(chan struct{})
	for {
		other, taken := l.held.LoadOrStore(name, released)
		if !taken {
			return func() {
				l.held.Delete(name)
				close(released)
			}
		}
		<-other.(chan struct{})
	}
}
