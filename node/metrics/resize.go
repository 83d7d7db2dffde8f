package metrics

import (
	"strconv"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/internal/podspec"
)

// resizeMetrics are the series on resizes in place.
type resizeMetrics struct {
	requests *prometheus.CounterVec
	duration *prometheus.HistogramVec
}

func newResizeMetrics(c *collectors) *resizeMetrics {
	return &resizeMetrics{
		requests: c.counter("kubelet_container_requested_resizes_total", "Changes that were asked for of a container's request or limit.",
			"resource", "requirement", "operation"),
		duration: c.histogram("kubelet_pod_resize_duration_milliseconds", "How long each attempt to apply a pod's resize took.",
			[]float64{10, 50, 100, 500, 1000, 2000, 5000, 10000, 20000, 30000, 60000, 120000, 300000, 600000}, "success"),
	}
}

func (m *resizeMetrics) endStep(e ended) {
	if !e.withdrawn {
		m.duration.WithLabelValues(strconv.FormatBool(e.Err == nil)).Observe(milliseconds(e.Duration))
	}
}

// countRequests compares two versions of a pod.
func (m *resizeMetrics) countRequests(old, current *v1.Pod) {
	if old.Generation == current.Generation {
		return
	}
	for c := range podspec.All(current) {
		if before, ok := podspec.Find(old, c.Name); ok {
			m.countChanges("requests", before.Resources.Requests, c.Resources.Requests)
			m.countChanges("limits", before.Resources.Limits, c.Resources.Limits)
		}
	}
}

func (m *resizeMetrics) countChanges(requirement string, old, current v1.ResourceList) {
	for _, resource := range []v1.ResourceName{v1.ResourceCPU, v1.ResourceMemory} {
		before, after := old[resource], current[resource]
		var operation string
		switch order := after.Cmp(before); {
		case order == 0:
			continue
		case before.IsZero():
			operation = "add"
		case after.IsZero():
			operation = "remove"
		case order > 0:
			operation = "increase"
		default:
			operation = "decrease"
		}
		m.requests.WithLabelValues(string(resource), requirement, operation).Inc()
	}
}

var (
	pendingResizes    = gaugeFamily("kubelet_pod_pending_resizes", "Pods whose resize has not been granted.", "reason")
	resizesInProgress = gaugeFamily("kubelet_pod_in_progress_resizes", "Pods whose resize has been granted, and not yet applied.")
)

// resizeCensus counts pods by their conditions.
type resizeCensus struct{ deferred, infeasible, inProgress int }

// add takes a status, which may be nil.
func (c *resizeCensus) add(status *v1.PodStatus) {
	if status == nil {
		return
	}
	for _, condition := range status.Conditions {
		switch {
		case condition.Type == v1.PodResizeInProgress:
			c.inProgress++
		case condition.Type == v1.PodResizePending && condition.Reason == v1.PodReasonInfeasible:
			c.infeasible++
		case condition.Type == v1.PodResizePending:
			c.deferred++
		}
	}
}

func (c resizeCensus) report(s *scrape) {
	s.add(pendingResizes, float64(c.deferred), "deferred")
	s.add(pendingResizes, float64(c.infeasible), "infeasible")
	s.add(resizesInProgress, float64(c.inProgress))
}
