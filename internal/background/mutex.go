package background

import (
	"sync"
	"time"
)

// Mutex is for a lock that is held during calls to other processes, or to other people's
// code. Unlike a [sync.Mutex], it lets the clock of testing/synctest go on while a
// goroutine waits for it, and it shows a holder that hangs.
type Mutex struct {
	mu       sync.Mutex
	released sync.Cond
	taken    time.Time // zero while the lock is free
}

// Lock waits for the lock.
func (m *Mutex) Lock() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.released.L == nil {
		m.released.L = &m.mu
	}
	for !m.taken.IsZero() {
		m.released.Wait()
	}
	m.taken = time.Now()
}

// Unlock releases it.
func (m *Mutex) Unlock() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.taken = time.Time{}
	m.released.Signal()
}

// HeldFor returns how long the present holder has had the lock, or zero. It does not wait.
func (m *Mutex) HeldFor() time.Duration {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.taken.IsZero() {
		return 0
	}
	return time.Since(m.taken)
}
