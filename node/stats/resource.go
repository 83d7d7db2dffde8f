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
	c := &collector[*resourceScrape]{measure: p.measureResources}
	for level := range resourceLevels {
		name := resourceLevels[level].name
		add := func(k kind, suffix, help string, value func(*resourceUser) point) {
			c.add(newFamily(k, name+suffix, help, resourceLevels[level].labels...), func(p *page, s *resourceScrape) {
				for _, user := range s.users[level] {
					p.add(user.labels, value(user))
				}
			})
		}
		add(counterKind, "_cpu_usage_seconds_total", "CPU time that the "+name+" has used, in core-seconds.",
			func(u *resourceUser) point { return u.cpu.total.secondsAt(u.cpu.time) })
		add(gaugeKind, "_memory_working_set_bytes", "Memory that the "+name+" uses, less inactive page cache.",
			func(u *resourceUser) point { return u.memory.workingSet.at(u.memory.time) })
		add(gaugeKind, "_swap_usage_bytes", "Swap that the "+name+" uses.",
			func(u *resourceUser) point { return u.memory.swap.at(u.memory.time) })
		if level != containerLevel {
			continue
		}
		add(gaugeKind, "_swap_limit_bytes", "Swap that the container may use, if that is limited.",
			func(u *resourceUser) point { return u.memory.swapLimit.ifLimited().at(u.memory.time) })
		add(gaugeKind, "_start_time_seconds", "When the container started, in seconds since 1970.",
			func(u *resourceUser) point { return unixTime(u.started).untimed() })
	}
	c.addErrorFlag("resource_scrape_error", "1 if some usage could not be read, or else 0.", func(s *resourceScrape) error { return s.err })
	return c
}

const (
	nodeLevel = iota
	podLevel
	containerLevel
)

var resourceLevels = [...]struct {
	name   string
	labels []string
}{
	nodeLevel:      {"node", nil},
	podLevel:       {"pod", []string{"namespace", "pod"}},
	containerLevel: {"container", []string{"container", "namespace", "pod"}},
}

type resourceScrape struct {
	users [len(resourceLevels)][]*resourceUser
	err   error
}

// A resourceUser is the node, a pod or a container.
type resourceUser struct {
	labels labels
	*usage
	started time.Time
}

func (p *Provider) measureResources() (*resourceScrape, error) {
	root, rootErr := p.rootUsage(withSwap)
	pods, podsErr := p.samplePods(context.Background(), withSwap)
	s := &resourceScrape{err: errors.Join(rootErr, podsErr)}
	add := func(level int, u *usage, started time.Time, values ...string) {
		s.users[level] = append(s.users[level], &resourceUser{newLabels(resourceLevels[level].labels, values...), u, started})
	}
	add(nodeLevel, &root, time.Time{})
	for _, sample := range pods {
		namespace, name := sample.pod.Namespace, sample.pod.Name
		add(podLevel, &sample.usage, sample.started, namespace, name)
		for i := range sample.containers {
			// metrics-server drops a pod that has a container with only some series.
			if c := &sample.containers[i]; c.isMeasured() {
				add(containerLevel, &c.usage, c.started, c.name, namespace, name)
			}
		}
	}
	return s, s.err
}
