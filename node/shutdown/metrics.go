package shutdown

import (
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"time"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/nodekit/nodekit/internal/statefile"
)

// recordTimeout keeps a disk that hangs, which may be why the machine is rebooted, from holding that up.
const recordTimeout = time.Second

var (
	startMetric = prometheus.NewDesc("kubelet_graceful_shutdown_start_time_seconds", "When the last graceful shutdown began, in Unix time.", nil, nil)
	endMetric   = prometheus.NewDesc("kubelet_graceful_shutdown_end_time_seconds", "When it ended, in Unix time.", nil, nil)
)

// lastShutdown is the content of the kubelet's file.
type lastShutdown struct {
	Start time.Time `json:"startTime"`
	End   time.Time `json:"endTime"`
}

func (m *Manager) recordPath() string {
	return filepath.Join(m.opts.RootDir, "graceful_node_shutdown_state")
}

// record saves the times of a shutdown that has just ended. The caller has taken [Manager.idle].
func (m *Manager) record(ctx context.Context, began time.Time) {
	if m.opts.RootDir == "" {
		return
	}
	data, _ := json.Marshal(lastShutdown{began, time.Now()}) // The present always encodes.
	saved := make(chan error, 1)
	go func() { saved <- statefile.Write(m.recordPath(), data) }()
	select {
	case err := <-saved:
		if err != nil {
			logr.FromContextOrDiscard(ctx).Error(err, "Could not record the times of the shutdown")
		}
	case <-time.After(recordTimeout):
	}
}

// Describe implements [prometheus.Collector].
func (*Manager) Describe(descs chan<- *prometheus.Desc) {
	descs <- startMetric
	descs <- endMetric
}

// Collect implements [prometheus.Collector]. A node that has never shut down has no series.
func (m *Manager) Collect(metrics chan<- prometheus.Metric) {
	if m.opts.RootDir == "" {
		return
	}
	var last lastShutdown
	data, err := os.ReadFile(m.recordPath())
	if err != nil || json.Unmarshal(data, &last) != nil {
		return
	}
	for desc, at := range map[*prometheus.Desc]time.Time{startMetric: last.Start, endMetric: last.End} {
		if !at.IsZero() {
			metrics <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(at.Unix()))
		}
	}
}
