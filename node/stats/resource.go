package stats

import (
	"context"
	"errors"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// ResourceMetrics returns the series of /metrics/resource, which metrics-server
// scrapes. It needs a registry of its own, because its names clash with those of
// [Provider.ContainerMetrics]. A failure costs only the series that it affects,
// and is reported as an error of the gathering.
func (p *Provider) ResourceMetrics() prometheus.Collector {
	c := &resourceCollector{provider: p}
	level := func(name string, labels ...string) resourceLevel {
		return resourceLevel{
			cpu:    c.counter(name+"_cpu_usage_seconds_total", "CPU time that the "+name+" has used, in core-seconds.", labels...),
			memory: c.gauge(name+"_memory_working_set_bytes", "Memory that the "+name+" uses, less inactive page cache.", labels...),
		}
	}
	c.node, c.pod, c.container = level("node"), level("pod", "namespace", "pod"), level("container", "namespace", "pod", "container")
	c.started = c.gauge("container_start_time_seconds", "When the container started, in seconds since 1970.", "namespace", "pod", "container")
	c.failed = c.gauge("resource_scrape_error", "1 if some usage could not be read, or else 0.")
	return c
}

type resourceCollector struct {
	families
	provider             *Provider
	node, pod, container resourceLevel
	started, failed      family
}

type resourceLevel struct{ cpu, memory family }

func (c *resourceCollector) Collect(metrics chan<- prometheus.Metric) {
	root, rootErr := c.provider.cgroups.usage("/")
	c.node.collect(metrics, root)
	pods, podsErr := c.provider.samplePods(context.Background())
	for _, sample := range pods {
		namespace, name := sample.pod.Namespace, sample.pod.Name
		c.pod.collect(metrics, sample.usage, namespace, name)
		for _, container := range sample.containers {
			// metrics-server drops a pod that has a container with only some series.
			if container.cpu != nil && container.memory != nil {
				c.container.collect(metrics, container.usage, namespace, name, container.name)
				metrics <- c.started.series(time.Time{}, float64(container.started.Unix()), namespace, name, container.name)
			}
		}
	}
	c.failed.report(metrics, errors.Join(rootErr, podsErr))
}

func (l resourceLevel) collect(metrics chan<- prometheus.Metric, u usage, labels ...string) {
	if u.cpu != nil {
		metrics <- l.cpu.series(u.cpu.Time.Time, seconds(*u.cpu.UsageCoreNanoSeconds), labels...)
	}
	if u.memory != nil {
		metrics <- l.memory.series(u.memory.Time.Time, float64(*u.memory.WorkingSetBytes), labels...)
	}
}
