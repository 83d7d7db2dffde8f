package eviction

import (
	"context"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/event"
)

// monitor is the state of a goroutine that watches some of the thresholds.
type monitor struct {
	alarms alarms
	woken  chan struct{}
	// readAt is when the alarms got their last readings.
	readAt time.Time
	// failures has the last error of each kind of attempt, so that it is logged once.
	failures map[string]string
	// published has the conditions of which OnPressure has heard.
	published map[v1.NodeConditionType]bool
	// postponed means that an eviction has been put off; see postpone.
	postponed bool
}

func newMonitor() *monitor {
	return &monitor{woken: make(chan struct{}, 1), failures: map[string]string{}, published: map[v1.NodeConditionType]bool{}}
}

// postpone reports whether to put off an eviction, given whether the pod to blame may
// be one that can't be dealt with yet. A doubt that lasts costs one round at most.
func (mon *monitor) postpone(doubt bool) bool {
	first := doubt && !mon.postponed
	mon.postponed = doubt
	return first
}

func (mon *monitor) wake() {
	background.Notify(mon.woken)
}

func (mon *monitor) sleep(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-mon.woken:
	case <-time.After(d):
	}
}

// report logs an error unless the last attempt had the same.
func (mon *monitor) report(ctx context.Context, err error, message string) {
	if err == nil {
		delete(mon.failures, message)
	} else if ctx.Err() == nil && mon.failures[message] != err.Error() {
		mon.failures[message] = err.Error()
		logr.FromContextOrDiscard(ctx).Error(err, message)
	}
}

// judge publishes the conditions that follow from new readings, and returns the
// threshold that calls for action, or nil.
func (m *Manager) judge(ctx context.Context, mon *monitor, values readings) *Threshold {
	now := time.Now()
	mon.readAt = now
	due := mon.alarms.update(values, now)
	for condition, under := range mon.alarms.pressure(now, m.opts.TransitionPeriod) {
		m.mu.Lock()
		changed := m.pressure[condition] != under
		if m.pressure[condition] = under; !under {
			delete(m.pressure, condition)
		}
		m.mu.Unlock()
		if changed {
			logr.FromContextOrDiscard(ctx).Info("The node's pressure has changed", "condition", condition, "status", under)
		}
		firstMeasured := !mon.published[condition] && mon.alarms.measured(condition, values)
		if changed || firstMeasured {
			mon.published[condition] = true
			if m.opts.OnPressure != nil {
				m.opts.OnPressure(condition, under)
			}
		}
	}
	return due
}

func (m *Manager) announce(t *Threshold) {
	event.Node(m.opts.Recorder, m.nodeName).Warningf("EvictionThresholdMet", "Attempting to reclaim %s", t.Signal.resource())
}
