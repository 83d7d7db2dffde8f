// Package trouble lets a loop that retries show how it is failing.
package trouble

import (
	"cmp"
	"sync"
	"time"

	"github.com/nodekit/nodekit"
)

// A Latch holds a trouble from the first failure until the next success. The zero value
// holds none. It is safe for concurrent use.
type Latch struct {
	mu      sync.Mutex
	trouble nodekit.Trouble
}

// Fail records a failure. The time of the next try may be zero.
func (l *Latch) Fail(what string, err error, nextTry time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.trouble = nodekit.Trouble{What: what, Since: cmp.Or(l.trouble.Since, time.Now()), Err: err, NextTry: nextTry}
}

// Clear records a success.
func (l *Latch) Clear() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.trouble = nodekit.Trouble{}
}

// Of returns the troubles that the latches hold.
func Of(latches ...*Latch) (troubles []nodekit.Trouble) {
	for _, l := range latches {
		l.mu.Lock()
		if l.trouble.Err != nil {
			troubles = append(troubles, l.trouble)
		}
		l.mu.Unlock()
	}
	return troubles
}
