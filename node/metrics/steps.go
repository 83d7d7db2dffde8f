package metrics

import (
	"errors"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// workerOperations has the kubelet's operation_type for the steps that follow a pod's "create".
var workerOperations = map[string]string{
	"Prepare":        "sync",
	"RunSandbox":     "sync",
	"StartContainer": "sync",
	"RemoveGarbage":  "sync",
	"Update":         "update",
	"Resize":         "update",
	"PreStop":        "kill",
	"StopContainer":  "kill",
	"StopSandbox":    "kill",
	"Release":        "kill",
	"CleanUp":        "terminated",
}

// stepMetrics are the series on the work for admitted pods.
type stepMetrics struct {
	worker                                  *prometheus.HistogramVec
	sandboxes, sandboxErrors                *prometheus.CounterVec
	userNamespaces, userNamespaceErrors     *prometheus.CounterVec
	containers, containerErrors, shortSleep *prometheus.CounterVec
	reasons                                 labelValues
}

func newStepMetrics(c *collectors) *stepMetrics {
	return &stepMetrics{
		worker: c.histogram("kubelet_pod_worker_duration_seconds", "How long the first start of a pod took, and each later step.",
			prometheus.DefBuckets, "operation_type"),

		sandboxes:           c.counter("kubelet_started_pods_total", "Attempts to run a pod's sandbox."),
		sandboxErrors:       c.counter("kubelet_started_pods_errors_total", "Those that failed."),
		userNamespaces:      c.counter("kubelet_started_user_namespaced_pods_total", "Attempts to run a sandbox with a user namespace."),
		userNamespaceErrors: c.counter("kubelet_started_user_namespaced_pods_errors_total", "Those that failed."),
		containers:          c.counter("kubelet_started_containers_total", "Attempts to start a container.", "container_type"),
		containerErrors:     c.counter("kubelet_started_containers_errors_total", "Those that failed.", "container_type", "code"),
		shortSleep:          c.counter("kubelet_sleep_action_terminated_early_total", "preStop sleeps that were cut short."),
	}
}

func (m *stepMetrics) end(p *pod, e ended) {
	if p.verdict == refused {
		return
	}
	m.timeWorker(p, e)
	switch e.Name {
	case "RunSandbox":
		m.countSandbox(p.Pod, e)
	case "StartContainer":
		m.countContainer(p.Pod, e)
	case "PreStop":
		if c, ok := podspec.Find(p.Pod, e.Container); ok && e.Err != nil && sleepsBeforeStop(c.Container) {
			m.shortSleep.WithLabelValues().Inc()
		}
	}
}

func (m *stepMetrics) timeWorker(p *pod, e ended) {
	operation, isCounted := workerOperations[e.Name]
	switch {
	case !isCounted:
	case p.creatingSince.IsZero():
		m.worker.WithLabelValues(operation).Observe(e.seconds())
	case e.Name == "StartContainer", e.Err != nil, operation == "kill":
		m.worker.WithLabelValues("create").Observe(time.Since(p.creatingSince).Seconds())
		p.creatingSince = time.Time{}
	}
}

func (m *stepMetrics) countSandbox(pod *v1.Pod, e ended) {
	if reasonOf(e.Err) == "NetworkNotReady" {
		return // Nothing was attempted.
	}
	count := func(attempts, failures *prometheus.CounterVec) {
		attempts.WithLabelValues().Inc()
		if e.failed() {
			failures.WithLabelValues().Inc()
		}
	}
	count(m.sandboxes, m.sandboxErrors)
	if !ptr.Deref(pod.Spec.HostUsers, true) {
		count(m.userNamespaces, m.userNamespaceErrors)
	}
}

var containerTypes = map[podspec.Kind]string{
	podspec.Init:      "init_container",
	podspec.Sidecar:   "init_container",
	podspec.App:       "container",
	podspec.Ephemeral: "ephemeral_container",
}

func (m *stepMetrics) countContainer(pod *v1.Pod, e ended) {
	c, ok := podspec.Find(pod, e.Container)
	if !ok {
		return
	}
	m.containers.WithLabelValues(containerTypes[c.Kind]).Inc()
	if e.failed() {
		m.containerErrors.WithLabelValues(containerTypes[c.Kind], m.reasons.admit(reasonOf(e.Err))).Inc()
	}
}

// reasonOf returns what users see of a step's error.
func reasonOf(err error) string {
	if wait, ok := errors.AsType[*nodekit.WaitError](err); ok {
		return wait.Reason
	}
	return ""
}

func sleepsBeforeStop(c *v1.Container) bool {
	return c.Lifecycle != nil && c.Lifecycle.PreStop != nil && c.Lifecycle.PreStop.Sleep != nil
}
