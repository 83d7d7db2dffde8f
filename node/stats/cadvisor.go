package stats

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// ContainerMetrics returns the series of /metrics/cadvisor that common dashboards
// and alerts use: CPU, throttling, memory and network, with cAdvisor's names and
// labels. Failures are as for [Provider.ResourceMetrics].
//
// As there, the node, the cgroup of all pods and each pod have series too, with
// empty container and image labels. A pod's network series have an image and no
// container.
func (p *Provider) ContainerMetrics() prometheus.Collector {
	c := &cadvisorCollector{provider: p}
	labels := []string{"id", "namespace", "pod", "container", "name", "image"}
	counter := func(name, help string, more ...string) family {
		return c.counter("container_"+name, help, slices.Concat(labels, more)...)
	}
	gauge := func(name, help string) family { return c.gauge("container_"+name, help, labels...) }

	c.cpu = counter("cpu_usage_seconds_total", "CPU time used, in core-seconds.", "cpu")
	c.periods = counter("cpu_cfs_periods_total", "Periods of the CPU limit in which anything ran.")
	c.throttledPeriods = counter("cpu_cfs_throttled_periods_total", "Periods in which the CPU limit was reached.")
	c.throttled = counter("cpu_cfs_throttled_seconds_total", "Time spent held back by the CPU limit.")
	c.quota = gauge("spec_cpu_quota", "Microseconds of CPU time allowed in each period.")
	c.period = gauge("spec_cpu_period", "Length of a period of the CPU limit, in microseconds.")
	c.used = gauge("memory_usage_bytes", "Memory used, with all page cache.")
	c.workingSet = gauge("memory_working_set_bytes", "Memory used, less inactive page cache.")
	c.rss = gauge("memory_rss", "Bytes of anonymous memory.")
	c.cache = gauge("memory_cache", "Bytes of page cache.")
	c.memoryLimit = gauge("spec_memory_limit_bytes", "The memory limit, or 0 if there is none.")
	c.oomKills = counter("oom_events_total", "Processes killed for want of memory.")
	c.started = gauge("start_time_seconds", "When the container started, in seconds since 1970.")
	c.lastSeen = gauge("last_seen", "When the container was last measured, in seconds since 1970.")
	for _, name := range networkCounters {
		c.network = append(c.network, counter("network_"+name+"_total", "The interface's count of "+name+".", "interface"))
	}
	c.cores = c.gauge("machine_cpu_cores", "Logical CPUs that are online.")
	c.capacity = c.gauge("machine_memory_bytes", "Memory that the machine has.")
	c.failed = c.gauge("container_scrape_error", "1 if some usage could not be read, or else 0.")
	return c
}

var networkCounters = [...]string{
	"receive_bytes", "receive_packets", "receive_packets_dropped", "receive_errors",
	"transmit_bytes", "transmit_packets", "transmit_packets_dropped", "transmit_errors",
}

type cadvisorCollector struct {
	families
	provider *Provider

	cpu, periods, throttledPeriods, throttled, quota, period family
	used, workingSet, rss, cache, memoryLimit, oomKills      family
	started, lastSeen, cores, capacity, failed               family
	network                                                  []family // in the order of networkCounters
}

// subject is what a series is about.
type subject struct{ cgroup, namespace, pod, container, containerID, image string }

func (s subject) labels(more ...string) []string {
	return append([]string{s.cgroup, s.namespace, s.pod, s.container, s.containerID, s.image}, more...)
}

func (c *cadvisorCollector) Collect(metrics chan<- prometheus.Metric) {
	pods, err := c.provider.samplePods(context.Background())
	errs := []error{err, c.collectNode(metrics)}
	for _, sample := range pods {
		pod := subject{cgroup: sample.cgroup, namespace: sample.pod.Namespace, pod: sample.pod.Name}
		errs = append(errs, c.collectUsage(metrics, pod, sample.usage))
		for _, container := range sample.containers {
			who := subject{container.cgroup, pod.namespace, pod.pod, container.name, container.id, container.image}
			errs = append(errs, c.collectUsage(metrics, who, container.usage))
			if container.cpu != nil {
				metrics <- c.started.series(time.Time{}, float64(container.started.Unix()), who.labels()...)
			}
		}
		// Dashboards tell a pod's traffic from the node's by its having an image.
		pod.image = sample.containers[0].image
		network, err := c.provider.podTraffic(sample)
		c.collectTraffic(metrics, pod, network)
		errs = append(errs, err)
	}
	c.failed.report(metrics, errors.Join(errs...))
}

func (c *cadvisorCollector) collectNode(metrics chan<- prometheus.Metric) error {
	p, node := c.provider, subject{cgroup: "/"}
	root, err := p.cgroups.usage(node.cgroup)
	errs := []error{err, c.collectUsage(metrics, node, root)}
	if cgroup := p.opts.PodsCgroup; cgroup != "" && cgroup != node.cgroup {
		pods, err := p.cgroups.usage(cgroup)
		errs = append(errs, unlessGone(err), c.collectUsage(metrics, subject{cgroup: cgroup}, pods))
	}
	network, networkErr := newTraffic(p.proc.NetDev())
	c.collectTraffic(metrics, node, network)
	kernel, coresErr := p.proc.Stat()
	if coresErr == nil {
		metrics <- c.cores.series(time.Time{}, float64(len(kernel.CPU)))
	}
	capacity, capacityErr := p.memoryCapacity()
	if capacityErr == nil {
		metrics <- c.capacity.series(time.Time{}, float64(capacity))
	}
	return errors.Join(append(errs, networkErr, coresErr, capacityErr)...)
}

func (c *cadvisorCollector) collectUsage(metrics chan<- prometheus.Metric, who subject, u usage) error {
	labels := who.labels()
	if u.cpu != nil {
		at := u.cpu.Time.Time
		metrics <- c.cpu.series(at, seconds(*u.cpu.UsageCoreNanoSeconds), who.labels("total")...)
		metrics <- c.lastSeen.series(at, float64(at.Unix()), labels...)
	}
	if u.memory == nil {
		return nil
	}
	for family, bytes := range map[family]*uint64{
		c.used: u.memory.UsageBytes, c.workingSet: u.memory.WorkingSetBytes, c.rss: u.memory.RSSBytes, c.cache: u.cache,
	} {
		if bytes != nil {
			metrics <- family.series(u.memory.Time.Time, float64(*bytes), labels...)
		}
	}
	if who.cgroup == "" || who.cgroup == "/" {
		return nil
	}
	l, err := c.provider.cgroups.limits(who.cgroup)
	if err != nil {
		return unlessGone(err)
	}
	metrics <- c.memoryLimit.series(time.Time{}, float64(l.memory), labels...)
	metrics <- c.oomKills.series(l.time, float64(l.oomKills), labels...)
	metrics <- c.period.series(time.Time{}, float64(l.period.Microseconds()), labels...)
	if l.quota > 0 {
		metrics <- c.quota.series(time.Time{}, float64(l.quota.Microseconds()), labels...)
		metrics <- c.periods.series(l.time, float64(l.periods), labels...)
		metrics <- c.throttledPeriods.series(l.time, float64(l.throttledPeriods), labels...)
		metrics <- c.throttled.series(l.time, l.throttled.Seconds(), labels...)
	}
	return nil
}

func (c *cadvisorCollector) collectTraffic(metrics chan<- prometheus.Metric, who subject, t traffic) {
	for _, n := range t.interfaces {
		for i, count := range [len(networkCounters)]uint64{n.RxBytes, n.RxPackets, n.RxDropped, n.RxErrors, n.TxBytes, n.TxPackets, n.TxDropped, n.TxErrors} {
			metrics <- c.network[i].series(t.time, float64(count), who.labels(n.Name)...)
		}
	}
}
