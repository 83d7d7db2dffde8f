package metrics

import (
	"strconv"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc/status"
)

// claimsHook is the name of the hook in draplugin/claims.
const claimsHook = "claims"

// claimOperations has the operation_name for its methods.
var claimOperations = map[string]string{"PreparePod": "PrepareResources", "ReleasePod": "UnprepareResources"}

// deviceMetrics are the series on device plugins, DRA and the pod resources API.
type deviceMetrics struct {
	registrations      *prometheus.CounterVec
	allocations        *prometheus.HistogramVec
	claims, draCalls   *prometheus.HistogramVec
	resources, drivers labelValues

	queries *prometheus.CounterVec
	// queriesOf and errorsOf are by the method of the pod resources API.
	queriesOf, errorsOf map[string]*prometheus.CounterVec
}

func newDeviceMetrics(c *collectors) *deviceMetrics {
	draBuckets := prometheus.ExponentialBucketsRange(0.1, 40, 15)
	m := &deviceMetrics{
		registrations: c.counter("kubelet_device_plugin_registration_total", "Attempts of device plugins to register.", "resource_name"),
		allocations: c.histogram("kubelet_device_plugin_alloc_duration_seconds", "How long device plugins took to answer Allocate.",
			prometheus.DefBuckets, "resource_name"),
		claims: c.histogram("dra_operations_duration_seconds", "How long it took to prepare or unprepare all of a pod's claims.",
			draBuckets, "operation_name", "is_error"),
		draCalls: c.histogram("dra_grpc_operations_duration_seconds", "How long calls to DRA drivers took.",
			draBuckets, "driver_name", "method_name", "grpc_status_code"),

		queries:   c.counter("kubelet_pod_resources_endpoint_requests_total", "Calls of the pod resources API.", "server_api_version"),
		queriesOf: map[string]*prometheus.CounterVec{},
		errorsOf:  map[string]*prometheus.CounterVec{},
	}
	for method, name := range map[string]string{"List": "list", "Get": "get", "GetAllocatableResources": "get_allocatable"} {
		m.queriesOf[method] = c.counter("kubelet_pod_resources_endpoint_requests_"+name, "Calls of "+method+".", "server_api_version")
		m.errorsOf[method] = c.counter("kubelet_pod_resources_endpoint_errors_"+name, "Calls of "+method+" that failed.", "server_api_version")
	}
	return m
}

func (m *deviceMetrics) endPluginCall(e ended) {
	switch e.Name {
	case "GetDevicePluginOptions": // Each registration begins with it.
		m.registrations.WithLabelValues(m.resources.admit(e.Provider)).Inc()
	case "Allocate":
		m.allocations.WithLabelValues(m.resources.admit(e.Provider)).Observe(e.seconds())
	}
}

func (m *deviceMetrics) endHook(e ended) {
	if e.Hook != claimsHook || e.withdrawn {
		return
	}
	if operation, ok := claimOperations[e.Name]; ok {
		m.claims.WithLabelValues(operation, strconv.FormatBool(e.failed())).Observe(e.seconds())
	}
}

func (m *deviceMetrics) endDRACall(e ended) {
	method := "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/" + e.Name
	m.draCalls.WithLabelValues(m.drivers.admit(e.Provider), method, status.Code(e.Err).String()).Observe(e.seconds())
}

func (m *deviceMetrics) endPodResourcesCall(e ended) {
	const version = "v1"
	m.queries.WithLabelValues(version).Inc()
	if m.queriesOf[e.Name] == nil {
		return
	}
	m.queriesOf[e.Name].WithLabelValues(version).Inc()
	if e.Err != nil {
		m.errorsOf[e.Name].WithLabelValues(version).Inc()
	}
}

// Claims returns dra_resource_claims_in_use. The CountClaims method in draplugin/claims fits.
func Claims(count func() (all int, byDriver map[string]int)) prometheus.Collector {
	inUse := gaugeFamily("dra_resource_claims_in_use", "ResourceClaims that pods use. One may have several drivers, and counts once for <any>.", "driver_name")
	return newReader(func(s *scrape) {
		all, byDriver := count()
		s.add(inUse, float64(all), "<any>")
		addEach(s, inUse, byDriver)
	}, inUse)
}

// Plugins returns plugin_manager_total_plugins. The CountPlugins method in registration fits.
func Plugins(count func() (found, registered map[string]int)) prometheus.Collector {
	plugins := gaugeFamily("plugin_manager_total_plugins", "Plugins that were found, and those that are registered.", "socket_path", "state")
	return newReader(func(s *scrape) {
		found, registered := count()
		addEach(s, plugins, found, "desired_state_of_world")
		addEach(s, plugins, registered, "actual_state_of_world")
	}, plugins)
}
