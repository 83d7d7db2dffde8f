package contention

import (
	"cmp"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
)

func describeMetric(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("nodekit_container_"+name, help, append([]string{"namespace", "pod", "container"}, labels...), nil)
}

// descriptions are made with the monitor, so that a program that has none pays nothing.
type descriptions struct {
	waits, delay, preemptions, offenderDelay, offenderPreemptions, memoryStall, oomKills *prometheus.Desc
}

func newDescriptions() descriptions {
	return descriptions{
		waits:       describeMetric("runqueue_delay_seconds", "Length of each wait for a CPU, less what the container's own quota caused."),
		delay:       describeMetric("cpu_wait_seconds_total", "Time that threads were ready to run and did not, by cause.", "cause"),
		preemptions: describeMetric("preemptions_total", "Times that a thread lost its CPU while it had work, by cause.", "cause"),
		offenderDelay: describeMetric("offender_wait_seconds_total",
			"Time spent waiting for another pod, for the worst of late.", "offender_namespace", "offender_pod"),
		offenderPreemptions: describeMetric("offender_preemptions_total",
			"Preemptions by another pod, for the worst of late.", "offender_namespace", "offender_pod"),
		memoryStall: describeMetric("memory_stall_seconds_total", "Time that some or all threads were stalled on memory.", "kind"),
		oomKills:    describeMetric("oom_kills_total", "Processes killed for lack of memory."),
	}
}

// Describe implements [prometheus.Collector].
func (m *Monitor) Describe(out chan<- *prometheus.Desc) {
	d := m.descriptions
	for _, desc := range []*prometheus.Desc{d.waits, d.delay, d.preemptions, d.offenderDelay, d.offenderPreemptions, d.memoryStall, d.oomKills} {
		out <- desc
	}
}

// Collect implements [prometheus.Collector]. Of two pods with one name it shows the newer.
func (m *Monitor) Collect(out chan<- prometheus.Metric) {
	all, err := m.statsForMetrics()
	if err != nil {
		out <- prometheus.NewInvalidMetric(m.descriptions.waits, err)
	}
	for _, stats := range all {
		m.descriptions.collect(stats, out)
	}
}

// statsForMetrics leaves out whatever would repeat a set of labels, and all but the top offenders.
func (m *Monitor) statsForMetrics() ([]Stats, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	newest := map[string]*pod{}
	for _, p := range m.pods {
		if name := p.ref().String(); newest[name] == nil || newest[name].serial < p.serial {
			newest[name] = p
		}
	}
	superseded := func(ref PodRef) bool { return newest[ref.String()].object.UID != ref.UID }

	readings, _, err := m.read()
	var all []Stats
	for _, r := range readings {
		if superseded(r.Pod) {
			continue
		}
		// By totals alone, a new offender would be hidden behind old ones for long.
		recent := costsByPod(r.Since(r.container.checkedBefore).Offenders)
		r.Offenders = slices.DeleteFunc(r.Offenders, func(o Offender) bool { return superseded(o.Pod) })
		slices.SortStableFunc(r.Offenders, func(a, b Offender) int { return cmp.Compare(recent[b.Pod].Delay, recent[a.Pod].Delay) })
		r.Offenders = r.Offenders[:min(len(r.Offenders), topOffenders)]
		all = append(all, r.Stats)
	}
	return all, err
}

func (d descriptions) collect(s Stats, out chan<- prometheus.Metric) {
	labels := []string{s.Pod.Namespace, s.Pod.Name, s.Container}
	send := func(desc *prometheus.Desc, metric prometheus.Metric, err error) {
		if err != nil {
			metric = prometheus.NewInvalidMetric(desc, err)
		}
		out <- metric
	}
	counter := func(desc *prometheus.Desc, value float64, more ...string) {
		metric, err := prometheus.NewConstMetric(desc, prometheus.CounterValue, value, slices.Concat(labels, more)...)
		send(desc, metric, err)
	}

	sum := s.Self.Delay + s.Neighbours.Delay + s.System.Delay
	histogram, err := prometheus.NewConstHistogram(d.waits, s.Waits.Count(), sum.Seconds(), s.Waits.cumulative(), labels...)
	send(d.waits, histogram, err)
	for cause, cost := range map[string]Cost{"self": s.Self, "neighbour": s.Neighbours, "system": s.System, "quota": s.Quota} {
		counter(d.delay, cost.Delay.Seconds(), cause)
		counter(d.preemptions, float64(cost.Preemptions), cause)
	}
	for _, o := range s.Offenders {
		counter(d.offenderDelay, o.Delay.Seconds(), o.Pod.Namespace, o.Pod.Name)
		counter(d.offenderPreemptions, float64(o.Preemptions), o.Pod.Namespace, o.Pod.Name)
	}
	counter(d.memoryStall, s.MemoryStall.Seconds(), "some")
	counter(d.memoryStall, s.FullMemoryStall.Seconds(), "full")
	counter(d.oomKills, float64(s.OOMKills))
}
