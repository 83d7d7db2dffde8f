package stats

import (
	"iter"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/nodekit/nodekit/prober"
)

// ProbeMetrics returns the series of /metrics/probes. Each scrape ranges over
// probes, which is usually the result of [prober.Manager.Stats].
func ProbeMetrics(probes iter.Seq[prober.Stats]) prometheus.Collector {
	c := &probeCollector{probes: probes}
	c.attempts = c.counter("prober_probe_total", "Attempts of a probe, by result.", "probe_type", "container", "pod", "namespace", "pod_uid", "result")
	c.duration = prometheus.NewDesc("prober_probe_duration_seconds", "How long a probe's attempts took.", []string{"probe_type", "container", "pod", "namespace"}, nil)
	c.families = append(c.families, c.duration)
	return c
}

type probeCollector struct {
	families
	probes   iter.Seq[prober.Stats]
	attempts family
	duration *prometheus.Desc
}

func (c *probeCollector) Collect(metrics chan<- prometheus.Metric) {
	type histogram struct {
		count   uint64
		sum     time.Duration
		buckets map[float64]uint64
	}
	// Durations have no UID label, so two pods of one name share them.
	durations := map[[4]string]*histogram{}
	for probe := range c.probes {
		labels := [4]string{string(probe.Kind), probe.Container, probe.Pod, probe.Namespace}
		for result, count := range map[string]uint64{"successful": probe.Passed, "failed": probe.Failed, "unknown": probe.Errored} {
			if count > 0 {
				metrics <- c.attempts.series(time.Time{}, float64(count), append(labels[:], string(probe.PodUID), result)...)
			}
		}
		h := durations[labels]
		if h == nil {
			h = &histogram{buckets: map[float64]uint64{}}
			durations[labels] = h
		}
		h.count += probe.Passed + probe.Failed + probe.Errored
		h.sum += probe.Duration
		for bound, count := range probe.Buckets {
			h.buckets[bound] += count
		}
	}
	for labels, h := range durations {
		metric, err := prometheus.NewConstHistogram(c.duration, h.count, h.sum.Seconds(), h.buckets, labels[:]...)
		if err != nil {
			metric = prometheus.NewInvalidMetric(c.duration, err)
		}
		metrics <- metric
	}
}
