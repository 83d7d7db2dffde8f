package metrics

import (
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
)

// start is what has been seen of a pod's way to running.
type start struct {
	// ran means that its phase has been Running.
	ran bool
	// awaitsWatch means that it is new, and the API server has yet to show all its containers running.
	awaitsWatch bool
	// pulls lasts from the beginning of its first pull to the end of its last.
	pulls period
}

type period struct{ from, to time.Time }

func (p period) length() time.Duration { return max(p.to.Sub(p.from), 0) }

func (p period) overlap(other period) time.Duration {
	if other.from.After(p.from) {
		p.from = other.from
	}
	if other.to.Before(p.to) {
		p.to = other.to
	}
	return p.length()
}

func newStart(first *nodekit.PodSnapshot) start {
	return start{awaitsWatch: first.Source == nodekit.SourceAPI && first.Pod.Status.StartTime == nil}
}

func (s *start) notePull(took time.Duration) {
	s.pulls.to = time.Now()
	if began := s.pulls.to.Add(-took); s.pulls.from.IsZero() || began.Before(s.pulls.from) {
		s.pulls.from = began
	}
}

// startMetrics are the series on how long pods take to start.
type startMetrics struct {
	onNode, total, sli *prometheus.HistogramVec
	// firstNetworkPod is nil until one has started. podMetrics.mu guards it.
	firstNetworkPod *time.Duration
}

var firstNetworkPod = gaugeFamily("kubelet_first_network_pod_start_sli_duration_seconds",
	"kubelet_pod_start_sli_duration_seconds of the first pod that has a network of its own.")

func newStartMetrics(c *collectors) *startMetrics {
	buckets := []float64{0.5, 1, 2, 3, 4, 5, 6, 8, 10, 20, 30, 45, 60, 120, 180, 240, 300, 360, 480, 600, 900, 1200, 1800, 2700, 3600}
	return &startMetrics{
		onNode: c.histogram("kubelet_pod_start_duration_seconds", "From first seeing a pod to its phase Running.", buckets),
		total: c.histogram("kubelet_pod_start_total_duration_seconds",
			"From a pod's creation until the API server's watch shows all its containers running.", buckets),
		sli: c.histogram("kubelet_pod_start_sli_duration_seconds", "The same, less the time for pulls and init containers.", buckets),
	}
}

// follow counts the starts of the pods that this agent has admitted.
func (m *startMetrics) follow(p *pod) {
	if p.verdict != admitted {
		return
	}
	if !p.ran && p.Status != nil && p.Status.Phase == v1.PodRunning {
		p.ran = true
		m.onNode.WithLabelValues().Observe(time.Since(p.seen).Seconds())
	}
	if !p.awaitsWatch || p.APICopy == nil || !allRunning(p.APICopy.Status.ContainerStatuses) {
		return
	}
	p.awaitsWatch = false
	// The API server's clock may be ahead of the node's.
	total := max(time.Since(p.APICopy.CreationTimestamp.Time), 0)
	sli := max(total-p.excused(), 0)
	m.total.WithLabelValues().Observe(total.Seconds())
	m.sli.WithLabelValues().Observe(sli.Seconds())
	if m.firstNetworkPod == nil && !p.Pod.Spec.HostNetwork {
		m.firstNetworkPod = &sli
	}
}

func allRunning(containers []v1.ContainerStatus) bool {
	return len(containers) > 0 && !slices.ContainsFunc(containers, func(c v1.ContainerStatus) bool { return c.State.Running == nil })
}

// excused is the time that the pod spent on pulls and in init containers. One of those may run between two pulls.
func (p *pod) excused() time.Duration {
	sum := p.pulls.length()
	for _, c := range p.APICopy.Status.InitContainerStatuses {
		if done := c.State.Terminated; done != nil && !done.StartedAt.IsZero() {
			run := period{done.StartedAt.Time, done.FinishedAt.Time}
			sum += run.length() - run.overlap(p.pulls)
		}
	}
	return sum
}
