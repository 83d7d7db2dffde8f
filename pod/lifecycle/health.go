package lifecycle

import (
	"fmt"
	"sync/atomic"
	"time"
)

// maxStall is what the kubelet allows one turn of its sync loop.
const maxStall = 5 * time.Minute

// HealthCheck returns a function that fails once no pod has been able to enter the node
// for five minutes, as when a hook hangs in admission. What holds up only one pod
// does not fail it, and neither does a source or a runtime that is away.
//
// The function does not block. Call it only once [Manager.Run] is due to begin, and
// close stopped when that has returned.
func (m *Manager) HealthCheck(stopped <-chan struct{}) func() error {
	var unanswered atomic.Pointer[time.Time] // when the dispatcher was pinged
	return func() error {
		if held := m.admission.deciding.HeldFor(); held > maxStall {
			return fmt.Errorf("sync Loop took longer than expected: the admission of one pod has taken %s", held.Round(time.Second))
		}
		if unanswered.CompareAndSwap(nil, new(time.Now())) {
			go func() {
				m.dispatcher.ping(stopped)
				unanswered.Store(nil)
			}()
		}
		if pinged := unanswered.Load(); pinged != nil && time.Since(*pinged) > maxStall {
			return fmt.Errorf("sync Loop took longer than expected: the dispatcher has not looked for new pods in %s", time.Since(*pinged).Round(time.Second))
		}
		return nil
	}
}

// ping returns once the dispatcher has come round to look for work, or stopped is closed.
func (d *dispatcher) ping(stopped <-chan struct{}) {
	// The channel holds one signal, so the second goes in only when the first has been taken.
	for range 2 {
		select {
		case d.wake <- struct{}{}:
		case <-stopped:
		}
	}
}
