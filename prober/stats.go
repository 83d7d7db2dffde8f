package prober

import (
	"cmp"
	"iter"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// durationBounds are the kubelet's histogram buckets, in seconds.
var durationBounds = [...]float64{.005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10}

// Stats count the attempts of one probe, across restarts of its container. They
// are what the kubelet serves as prober_probe_total and
// prober_probe_duration_seconds. Extra readiness tries count only if they pass.
type Stats struct {
	Namespace, Pod string
	PodUID         types.UID
	Container      string
	Kind           Kind

	Passed, Failed, Errored uint64
	// Duration is the time that all those attempts took.
	Duration time.Duration
	// Buckets maps a number of seconds to how many attempts took no longer.
	Buckets map[float64]uint64
}

type counters struct {
	passed, failed, errored uint64
	duration                time.Duration
	buckets                 [len(durationBounds) + 1]uint64 // not cumulative
}

func (c *counters) add(result Result, err error, took time.Duration) {
	switch {
	case err != nil:
		c.errored++
	case result.Passed:
		c.passed++
	default:
		c.failed++
	}
	c.duration += took
	bucket, _ := slices.BinarySearch(durationBounds[:], took.Seconds())
	c.buckets[bucket]++
}

// Stats yields a snapshot of every probe that has made an attempt, ordered by pod
// UID, container and kind. A pod's stats end with [Manager.Remove].
func (m *Manager) Stats() iter.Seq[Stats] {
	return func(yield func(Stats) bool) {
		all := m.snapshotStats()
		slices.SortFunc(all, func(a, b Stats) int {
			return cmp.Or(cmp.Compare(a.PodUID, b.PodUID), cmp.Compare(a.Container, b.Container), cmp.Compare(a.Kind, b.Kind))
		})
		slices.Values(all)(yield)
	}
}

func (m *Manager) snapshotStats() []Stats {
	m.mu.Lock()
	defer m.mu.Unlock()
	var all []Stats
	for uid, p := range m.pods {
		for name, c := range p.containers {
			for kind, n := range c.counters {
				stats := Stats{
					Namespace: p.spec.Namespace, Pod: p.spec.Name, PodUID: uid, Container: name, Kind: kind,
					Passed: n.passed, Failed: n.failed, Errored: n.errored,
					Duration: n.duration, Buckets: make(map[float64]uint64, len(durationBounds)),
				}
				var within uint64
				for i, bound := range durationBounds {
					within += n.buckets[i]
					stats.Buckets[bound] = within
				}
				all = append(all, stats)
			}
		}
	}
	return all
}
