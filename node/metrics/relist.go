package metrics

import (
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/nodekit/nodekit"
)

// relistMetrics are the series of the kubelet's PLEG. Relists come one after the other.
type relistMetrics struct {
	duration, interval *prometheus.HistogramVec

	mu sync.Mutex
	// lastSeen is when the last relist that succeeded began, and lastEnded when the last of any kind ended.
	lastSeen, lastEnded time.Time
	// covered is for how long since lastSeen events have stood in for relists.
	covered time.Duration
}

func newRelistMetrics(c *collectors) *relistMetrics {
	m := &relistMetrics{
		duration: c.histogram("kubelet_pleg_relist_duration_seconds", "How long listing all the runtime's pods took, or took to fail.", prometheus.DefBuckets),
		interval: c.histogram("kubelet_pleg_relist_interval_seconds",
			"The time to each relist from the last that succeeded, less the pause in which the runtime's events told of changes.", prometheus.DefBuckets),
	}
	lastSeen := gaugeFamily("kubelet_pleg_last_seen_seconds", "When the last relist that succeeded began, in Unix time.")
	*c = append(*c, newReader(func(s *scrape) {
		m.mu.Lock()
		at := m.lastSeen
		m.mu.Unlock()
		if !at.IsZero() {
			s.add(lastSeen, float64(at.Unix()))
		}
	}, lastSeen))
	return m
}

func (m *relistMetrics) begin(op nodekit.Operation) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.lastSeen.IsZero() {
		return
	}
	now := time.Now()
	if op.Name == "Verify" {
		m.covered += now.Sub(m.lastEnded)
	}
	m.interval.WithLabelValues().Observe((now.Sub(m.lastSeen) - m.covered).Seconds())
}

func (m *relistMetrics) end(e ended) {
	m.duration.WithLabelValues().Observe(e.seconds())
	m.mu.Lock()
	defer m.mu.Unlock()
	m.lastEnded = time.Now()
	if e.Err == nil {
		m.lastSeen, m.covered = m.lastEnded.Add(-e.Duration), 0
	}
}
