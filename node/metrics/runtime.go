package metrics

import (
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// runtimeOperations has the kubelet's operation_type for each CRI method.
var runtimeOperations = map[string]string{
	"Version":             "version",
	"Status":              "status",
	"RuntimeConfig":       "runtime_config",
	"UpdateRuntimeConfig": "update_runtime_config",

	"RunPodSandbox":             "run_podsandbox",
	"StopPodSandbox":            "stop_podsandbox",
	"RemovePodSandbox":          "remove_podsandbox",
	"PodSandboxStatus":          "podsandbox_status",
	"ListPodSandbox":            "list_podsandbox",
	"StreamPodSandboxes":        "list_podsandbox",
	"UpdatePodSandboxResources": "update_podsandbox_resources",

	"CreateContainer":          "create_container",
	"StartContainer":           "start_container",
	"StopContainer":            "stop_container",
	"RemoveContainer":          "remove_container",
	"ContainerStatus":          "container_status",
	"ListContainers":           "list_containers",
	"StreamContainers":         "list_containers",
	"UpdateContainerResources": "update_container",
	"ReopenContainerLog":       "reopen_container_log",
	"CheckpointContainer":      "checkpoint_container",
	"GetContainerEvents":       "get_container_events",

	"ExecSync":    "exec_sync",
	"Exec":        "exec",
	"Attach":      "attach",
	"PortForward": "port_forward",

	"ContainerStats":          "container_stats",
	"ListContainerStats":      "list_container_stats",
	"StreamContainerStats":    "list_container_stats",
	"PodSandboxStats":         "podsandbox_stats",
	"ListPodSandboxStats":     "list_podsandbox_stats",
	"StreamPodSandboxStats":   "list_podsandbox_stats",
	"ListMetricDescriptors":   "list_metric_descriptors",
	"ListPodSandboxMetrics":   "list_podsandbox_metrics",
	"StreamPodSandboxMetrics": "list_podsandbox_metrics",

	"PullImage":    "pull_image",
	"RemoveImage":  "remove_image",
	"ImageStatus":  "image_status",
	"ListImages":   "list_images",
	"StreamImages": "list_images",
	"ImageFsInfo":  "image_fs_info",
}

// runtimeMetrics are the series on calls to the runtime.
type runtimeMetrics struct {
	calls, errors           *prometheus.CounterVec
	duration                *prometheus.HistogramVec
	sandboxErrors           *prometheus.CounterVec
	sandboxDuration         *prometheus.HistogramVec
	streams, refusedStreams *prometheus.CounterVec
	eventDelay              *prometheus.HistogramVec
	handlers                labelValues
}

func newRuntimeMetrics(c *collectors) *runtimeMetrics {
	return &runtimeMetrics{
		calls:  c.counter("kubelet_runtime_operations_total", "Calls to the runtime.", "operation_type"),
		errors: c.counter("kubelet_runtime_operations_errors_total", "Calls to the runtime that failed.", "operation_type"),
		duration: c.histogram("kubelet_runtime_operations_duration_seconds", "How long calls to the runtime took.",
			prometheus.ExponentialBuckets(0.005, 2.5, 14), "operation_type"),

		sandboxErrors: c.counter("kubelet_run_podsandbox_errors_total", "Calls of RunPodSandbox that failed.", "runtime_handler"),
		sandboxDuration: c.histogram("kubelet_run_podsandbox_duration_seconds", "How long calls of RunPodSandbox took.",
			prometheus.DefBuckets, "runtime_handler"),

		streams:        c.counter("kubelet_evented_pleg_connection_success_count", "Streams of events that the runtime accepted."),
		refusedStreams: c.counter("kubelet_evented_pleg_connection_error_count", "Attempts to open a stream of events that failed."),
		eventDelay: c.histogram("kubelet_evented_pleg_connection_latency_seconds", "How long the runtime's events took to arrive.",
			prometheus.DefBuckets),
	}
}

// EventArrived counts an event of the runtime's. It fits Options.OnEvent in package criclient.
func (m *Metrics) EventArrived(delay time.Duration) {
	m.runtime.eventDelay.WithLabelValues().Observe(delay.Seconds())
}

// isWithdrawnPull reports whether the node has cancelled a pull, as it does for a more urgent one.
func isWithdrawnPull(e ended) bool {
	return e.Name == "PullImage" && status.Code(e.Err) == codes.Canceled
}

func (m *runtimeMetrics) end(e ended) {
	operation, isKnown := runtimeOperations[e.Name]
	if !isKnown || isFeatureCheck(e) {
		return
	}
	m.calls.WithLabelValues(operation).Inc()
	m.duration.WithLabelValues(operation).Observe(e.seconds())
	// A call that ran out of time has a context that has ended, and is an error all the same.
	if e.Err != nil && !isWithdrawnPull(e) {
		m.errors.WithLabelValues(operation).Inc()
	}

	switch {
	case e.Name == "RunPodSandbox":
		handler := m.handlers.admit(e.Provider)
		m.sandboxDuration.WithLabelValues(handler).Observe(e.seconds())
		if e.Err != nil {
			m.sandboxErrors.WithLabelValues(handler).Inc()
		}
	case e.Name == "GetContainerEvents" && e.Err == nil:
		m.streams.WithLabelValues().Inc()
	case e.Name == "GetContainerEvents":
		m.refusedStreams.WithLabelValues().Inc()
	}
}

// isFeatureCheck reports whether a call only found that the runtime is too old for a stream,
// which the node then does without. The kubelet makes no such call.
func isFeatureCheck(e ended) bool {
	isStream := strings.HasPrefix(e.Name, "Stream") || e.Name == "GetContainerEvents"
	return isStream && status.Code(e.Err) == codes.Unimplemented
}
