package prober

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

// Waits returns the startup and readiness probes of a pod that have yet to pass.
func (m *Manager) Waits(uid types.UID) (waits []nodekit.Wait) {
	m.mu.Lock()
	defer m.mu.Unlock()
	p := m.pods[uid]
	if p == nil || p.terminating {
		return nil
	}
	for name, c := range p.containers {
		for kind, w := range c.workers {
			if _, verdict := c.probe(kind); kind == Liveness || *verdict == nodekit.Passing {
				continue
			}
			wait := nodekit.Wait{
				For:   fmt.Sprintf("the %s probe of container %q to pass", strings.ToLower(string(kind)), name),
				Since: w.passedAt, Err: w.lastFailure, NextTry: w.nextTry,
			}
			if kind == Startup {
				wait.Deadline = w.sparedUntil
			}
			waits = append(waits, wait)
		}
	}
	slices.SortFunc(waits, func(a, b nodekit.Wait) int { return cmp.Compare(a.For, b.For) })
	return waits
}

// progress is what a worker remembers only to explain itself.
type progress struct {
	// passedAt is when the verdict was last seen to be Passing, or else when probing began.
	passedAt    time.Time
	lastFailure error
	// nextTry is zero during an attempt.
	nextTry time.Time
}

// remember keeps the outcome of an attempt, once it has been judged.
func (w *worker) remember(result Result, err error, now time.Time) {
	if _, verdict := w.container.probe(w.kind); *verdict == nodekit.Passing {
		w.passedAt = now
	}
	switch {
	case err != nil:
		w.lastFailure = err
	case result.Passed:
		w.lastFailure = nil
	case w.probe.Exec != nil && !strings.HasPrefix(result.Message, timedOutPrefix):
		w.lastFailure = errCommandFailed
	case w.probe.Exec != nil:
		w.lastFailure = errCommandTimedOut
	default:
		w.lastFailure = errors.New(result.Message)
	}
}

// These stand in for a command's output, which may hold a secret.
var (
	errCommandFailed   = errors.New("the command failed; its output is in the pod's events")
	errCommandTimedOut = errors.New("the command timed out")
)
