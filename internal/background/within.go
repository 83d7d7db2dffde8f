package background

import (
	"errors"
	"sync"
	"time"
)

// ErrNoAnswer is the error of a call that [Within] has not waited for.
var ErrNoAnswer = errors.New("there was no answer in time")

// Stragglers are the calls that [Within] has given up on, and that have yet to return.
// The zero value is ready to use.
type Stragglers struct {
	mu     sync.Mutex
	counts map[string]int // by name
}

// Within waits a limited time for a call that can't be interrupted, such as a system call on a
// filesystem that hangs. While an earlier call of that name straggles, it fails at once and
// makes no other, so that threads do not pile up.
func Within[T any](s *Stragglers, name string, limit time.Duration, call func() (T, error)) (T, error) {
	var none T
	if s.has(name) {
		return none, ErrNoAnswer
	}
	var result T
	var err error
	returned := make(chan struct{})
	go func() {
		defer close(returned)
		result, err = call()
	}()
	select {
	case <-returned:
		return result, err
	case <-time.After(limit):
	}
	s.add(name, 1)
	go func() {
		<-returned
		s.add(name, -1)
	}()
	return none, ErrNoAnswer
}

func (s *Stragglers) has(name string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.counts[name] > 0
}

func (s *Stragglers) add(name string, n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.counts == nil {
		s.counts = map[string]int{}
	}
	s.counts[name] += n
	if s.counts[name] == 0 {
		delete(s.counts, name)
	}
}
