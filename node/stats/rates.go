package stats

import (
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// cpuRates turns counters into rates. It remembers only what the last summary had.
type cpuRates struct {
	mu       sync.Mutex
	counters map[counterKey]counter
}

type counterKey struct {
	pod, container string
	started        int64
}

// counter has the readings at both ends of the last window.
type counter struct{ from, to reading }

type reading struct {
	time        time.Time
	nanoseconds uint64
}

func (r *cpuRates) addTo(summary *statsapi.Summary) {
	r.mu.Lock()
	defer r.mu.Unlock()
	counters := make(map[counterKey]counter, len(r.counters))
	add := func(pod, container string, started metav1.Time, cpu *statsapi.CPUStats) {
		if cpu == nil || started.IsZero() {
			return
		}
		key, now := counterKey{pod, container, started.UnixNano()}, reading{cpu.Time.Time, *cpu.UsageCoreNanoSeconds}
		c, known := r.counters[key]
		// The runtime's times go back when the clock is set back.
		if known && now.time.Before(c.to.time) {
			c = counter{now, now}
		} else if !known {
			c = counter{reading{time: started.Time}, now}
		} else if now.time.Sub(c.to.time) >= time.Second { // over less, a rate is mostly noise
			c = counter{c.to, now}
		}
		counters[key] = c
		if window := now.time.Sub(c.from.time); window > 0 {
			cpu.UsageNanoCores = new(uint64(float64(minus(now.nanoseconds, c.from.nanoseconds)) / window.Seconds()))
		}
	}
	add("", "", summary.Node.StartTime, summary.Node.CPU)
	for _, c := range summary.Node.SystemContainers {
		add("", c.Name, c.StartTime, c.CPU)
	}
	for _, pod := range summary.Pods {
		add(pod.PodRef.UID, "", pod.StartTime, pod.CPU)
		for _, c := range pod.Containers {
			add(pod.PodRef.UID, c.Name, c.StartTime, c.CPU)
		}
	}
	r.counters = counters
}
