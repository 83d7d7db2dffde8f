package prober

import (
	"errors"
	"sync"
	"syscall"
	"time"
)

// errStalled voids a failure. While the agent is frozen or starved, a probe's
// timeout passes although the container has had no chance to answer.
var errStalled = errors.New("the node agent was not running for part of the attempt")

// stallDetector notices when the process has not been running. It costs one timer,
// which never fires during an attempt that is quick.
type stallDetector struct {
	interval time.Duration

	mu       sync.Mutex
	timer    *time.Timer
	lastTick time.Time
	stalled  bool
	stopped  bool
}

// watchForStalls begins to look for a stall that would cost a probe a fifth of its timeout.
func watchForStalls(timeout time.Duration) *stallDetector {
	d := &stallDetector{interval: timeout / 5, lastTick: time.Now()}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.timer = time.AfterFunc(d.interval, d.tick)
	return d
}

func (d *stallDetector) tick() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.stopped {
		d.note(time.Now())
		d.timer.Reset(d.interval)
	}
}

func (d *stallDetector) note(now time.Time) {
	if now.Sub(d.lastTick) > 2*d.interval {
		d.stalled = true
	}
	d.lastTick = now
}

// stop reports whether there was a stall.
func (d *stallDetector) stop() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.stopped = true
	d.timer.Stop()
	d.note(time.Now())
	return d.stalled
}

// isLocalShortage reports whether a connection failed because the node has run out of
// file descriptors, memory or ports.
func isLocalShortage(err error) bool {
	errno, _ := errors.AsType[syscall.Errno](err)
	switch errno {
	case syscall.EMFILE, syscall.ENFILE, syscall.ENOBUFS, syscall.ENOMEM, syscall.EADDRNOTAVAIL:
		return true
	default:
		return false
	}
}
