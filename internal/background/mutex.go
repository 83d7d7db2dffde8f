package background

import "sync"

// Mutex is for a lock that is held during calls to other processes. Unlike a [sync.Mutex],
// it lets the clock of testing/synctest go on while a goroutine waits for it.
type Mutex struct {
	mu       sync.Mutex
	released sync.Cond
	held     bool
}

// Lock waits for the lock.
func (m *Mutex) Lock() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.released.L == nil {
		m.released.L = &m.mu
	}
	for m.held {
		m.released.Wait()
	}
	m.held = true
}

// Unlock releases it.
func (m *Mutex) Unlock() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.held = false
	m.released.Signal()
}
