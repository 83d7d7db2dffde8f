package stats

import (
	"iter"
	"slices"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/nodekit/nodekit/prober"
)

var probeLabels = []string{"container", "namespace", "pod", "probe_type"}

// ProbeMetrics returns the series of /metrics/probes. Each scrape ranges over
// probes, which is usually the result of [prober.Manager.Stats].
func ProbeMetrics(probes iter.Seq[prober.Stats]) prometheus.Collector {
	c := &collector[[]*namedProbe]{measure: func() ([]*namedProbe, error) { return groupProbes(probes), nil }}
	c.add(newFamily(histogramKind, "prober_probe_duration_seconds", "How long a probe's attempts took.", probeLabels...), addProbeDurations)
	c.add(newFamily(counterKind, "prober_probe_total", "Attempts of a probe, by result.", slices.Concat(probeLabels, []string{"pod_uid", "result"})...), addProbeResults)
	return c
}

// A namedProbe is one probe of all pods that have one name, since durations have no UID label.
type namedProbe struct {
	labels labels
	pods   []prober.Stats
}

func groupProbes(probes iter.Seq[prober.Stats]) (all []*namedProbe) {
	byName := map[[4]string]*namedProbe{}
	for probe := range probes {
		name := [4]string{probe.Container, probe.Namespace, probe.Pod, string(probe.Kind)}
		named := byName[name]
		if named == nil {
			named = &namedProbe{}
			byName[name] = named
			named.labels = newLabels(probeLabels, name[:]...)
			all = append(all, named)
		}
		named.pods = append(named.pods, probe)
	}
	return all
}

func addProbeDurations(p *page, probes []*namedProbe) {
	for _, named := range probes {
		h := histogram{buckets: make(map[float64]uint64, len(named.pods[0].Buckets))}
		for _, probe := range named.pods {
			h.count += probe.Passed + probe.Failed + probe.Errored
			h.sum += probe.Duration
			for bound, count := range probe.Buckets {
				h.buckets[bound] += count
			}
		}
		p.addHistogram(named.labels, &h)
	}
}

func addProbeResults(p *page, probes []*namedProbe) {
	for _, named := range probes {
		for _, probe := range named.pods {
			add := func(result string, count uint64) {
				if count > 0 {
					p.add(named.labels, known(count).untimed(), string(probe.PodUID), result)
				}
			}
			add("successful", probe.Passed)
			add("failed", probe.Failed)
			add("unknown", probe.Errored)
		}
	}
}

// StartTimeMetric returns the series process_start_time_seconds, by which readers of
// /metrics/probes tell when its counters began.
func (p *Provider) StartTimeMetric() prometheus.Collector {
	c := &collector[point]{measure: func() (point, error) {
		self, err := p.proc.Self()
		if err != nil {
			return point{}, err
		}
		stat, err := self.Stat()
		if err != nil {
			return point{}, err
		}
		started, err := stat.StartTime()
		return point{value: started, known: err == nil}, err
	}}
	c.add(newFamily(gaugeKind, "process_start_time_seconds", "When the agent started, in seconds since 1970."),
		func(p *page, started point) { p.add(labels{}, started) })
	return c
}
