package metrics

import (
	"context"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/nodekit/nodekit"
)

// Pods is the part of pod/store that a [Metrics] follows.
type Pods interface {
	Subscribe(notify func(old, current *nodekit.PodSnapshot)) (cancel func())
}

// Metrics is a [nodekit.Observer] and a [prometheus.Collector]. It is safe for concurrent
// use, and has no goroutine.
type Metrics struct {
	all collectors

	pods    *podMetrics
	runtime *runtimeMetrics
	relists *relistMetrics
	storage *storageMetrics
	images  *imageMetrics
	devices *deviceMetrics
	client  *clientMetrics
	cgroups *prometheus.HistogramVec
}

// New returns the metrics of a node. It follows the pods for as long as their store lasts.
// Call it before anything acts on them.
func New(pods Pods) *Metrics {
	m := &Metrics{}
	m.pods = newPodMetrics(&m.all)
	m.runtime = newRuntimeMetrics(&m.all)
	m.relists = newRelistMetrics(&m.all)
	m.storage = newStorageMetrics(&m.all)
	m.images = newImageMetrics(&m.all)
	m.devices = newDeviceMetrics(&m.all)
	m.client = newClientMetrics(&m.all)
	m.cgroups = m.all.histogram("kubelet_cgroup_manager_duration_seconds", "How long changes of pods' cgroups took.", prometheus.DefBuckets, "operation_type")
	pods.Subscribe(m.pods.follow)
	return m
}

// Describe implements [prometheus.Collector].
func (m *Metrics) Describe(descs chan<- *prometheus.Desc) { m.all.Describe(descs) }

// Collect implements [prometheus.Collector].
func (m *Metrics) Collect(metrics chan<- prometheus.Metric) { m.all.Collect(metrics) }

// Begin implements [nodekit.Observer].
func (m *Metrics) Begin(ctx context.Context, op nodekit.Operation) context.Context {
	switch op.Kind {
	case nodekit.OperationStep:
		m.pods.beginStep(op)
	case nodekit.OperationRelist:
		m.relists.begin(op)
	default:
	}
	return ctx
}

// cgroupOperations are the kubelet's names for those of [nodekit.OperationCgroup].
var cgroupOperations = map[string]string{"Create": "create", "Update": "update", "Destroy": "destroy"}

// End implements [nodekit.Observer].
func (m *Metrics) End(ctx context.Context, op nodekit.Operation, result nodekit.OperationResult) {
	e := ended{op, result, result.Err != nil && ctx.Err() != nil}
	switch op.Kind {
	case nodekit.OperationStep:
		m.pods.endStep(e)
	case nodekit.OperationHook:
		m.pods.endHook(e)
		m.devices.endHook(e)
	case nodekit.OperationCRI:
		m.runtime.end(e)
	case nodekit.OperationRelist:
		m.relists.end(e)
	case nodekit.OperationVolume:
		m.storage.endVolumeOperation(e, m.pods.preparingSince(op.Pod.UID))
	case nodekit.OperationCSI:
		m.storage.endCall(e)
	case nodekit.OperationImage:
		m.pods.endImageOperation(e)
		m.images.end(e)
	case nodekit.OperationDRA:
		m.devices.endDRACall(e)
	case nodekit.OperationDevicePlugin:
		m.devices.endPluginCall(e)
	case nodekit.OperationPodResources:
		m.devices.endPodResourcesCall(e)
	case nodekit.OperationCgroup:
		if name, ok := cgroupOperations[op.Name]; ok {
			m.cgroups.WithLabelValues(name).Observe(e.seconds())
		}
	default:
	}
}

// ended is an operation with its result.
type ended struct {
	nodekit.Operation
	nodekit.OperationResult
	// withdrawn means that it ended early because its context did, as when its pod is deleted.
	withdrawn bool
}

func (e ended) seconds() float64 { return e.Duration.Seconds() }

// failed reports whether the operation has an error of its own.
func (e ended) failed() bool { return e.Err != nil && !e.withdrawn }
