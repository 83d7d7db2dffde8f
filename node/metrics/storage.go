package metrics

import (
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc/status"
)

var storageBuckets = []float64{0.1, 0.25, 0.5, 1, 2.5, 5, 10, 15, 25, 50, 120, 300, 600}

// storageOperations has the operation_name for those of [nodekit.OperationVolume]. The
// kubelet counts staging as a part of volume_mount, where here it is a job of its own.
var storageOperations = map[string]string{
	"AwaitAttachment": "verify_controller_attached_volume",
	"Stage":           "mount_device",
	"SetUp":           "volume_mount",
	"TearDown":        "volume_unmount",
	"Unstage":         "unmount_device",
}

// storageMetrics are the series on volumes and CSI drivers.
type storageMetrics struct {
	operations, endToEnd, calls, measurements  *prometheus.HistogramVec
	imagesRequested, imagesFound, imagesFailed *prometheus.CounterVec
	plugins, drivers                           labelValues
}

func newStorageMetrics(c *collectors) *storageMetrics {
	return &storageMetrics{
		operations: c.histogram("storage_operation_duration_seconds", "How long each attempt at an operation on a volume took.",
			storageBuckets, "volume_plugin", "operation_name", "status", "migrated"),
		endToEnd: c.histogram("volume_operation_total_seconds", "How long pods waited for each volume, with all retries.",
			storageBuckets, "plugin_name", "operation_name"),
		calls: c.histogram("csi_operations_seconds", "How long calls to CSI drivers took.",
			storageBuckets, "driver_name", "method_name", "grpc_status_code", "migrated"),
		measurements: c.histogram("kubelet_volume_metric_collection_duration_seconds", "How long it took to measure a volume's usage.",
			prometheus.DefBuckets, "metric_source"),

		imagesRequested: c.counter("kubelet_image_volume_requested_total", "Attempts to give a container an image volume."),
		imagesFound:     c.counter("kubelet_image_volume_mounted_succeed_total", "Those that succeeded."),
		imagesFailed:    c.counter("kubelet_image_volume_mounted_errors_total", "Those that failed."),
	}
}

// VolumeMeasured counts a measurement of usage. It fits Options.OnMeasure in pod/volume and node/stats.
func (m *Metrics) VolumeMeasured(source string, took time.Duration) {
	m.storage.measurements.WithLabelValues(source).Observe(took.Seconds())
}

// endVolumeOperation is given when the pod began to wait for its volumes, or zero if it no longer does.
func (m *storageMetrics) endVolumeOperation(e ended, wantedSince time.Time) {
	if e.withdrawn {
		return
	}
	if e.Name == "EnsureImage" {
		m.countImageVolume(e)
		return
	}
	operation, isCounted := storageOperations[e.Name]
	if !isCounted {
		return
	}
	plugin, outcome := m.plugins.admit(e.Provider), "success"
	if e.failed() {
		outcome = "fail-unknown"
	}
	m.operations.WithLabelValues(plugin, operation, outcome, strconv.FormatBool(e.Migrated)).Observe(e.seconds())
	if e.Name == "SetUp" && !e.failed() && !wantedSince.IsZero() {
		m.endToEnd.WithLabelValues(plugin, "overall_volume_mount").Observe(time.Since(wantedSince).Seconds())
	}
}

func (m *storageMetrics) countImageVolume(e ended) {
	m.imagesRequested.WithLabelValues().Inc()
	if e.failed() {
		m.imagesFailed.WithLabelValues().Inc()
	} else {
		m.imagesFound.WithLabelValues().Inc()
	}
}

func (m *storageMetrics) endCall(e ended) {
	method, code := "/csi.v1.Node/"+e.Name, status.Code(e.Err).String()
	driver := m.drivers.admit(e.Provider)
	m.calls.WithLabelValues(driver, method, code, strconv.FormatBool(e.Migrated)).Observe(e.seconds())
	if e.Name == "NodeGetVolumeStats" {
		m.measurements.WithLabelValues(driver).Observe(e.seconds())
	}
}

// Volumes returns volume_manager_total_volumes. Each function counts by plugin, as the
// CountVolumes methods in pod/volume and csi do. No two may name the same plugin.
func Volumes(counts ...func() (wanted, setUp map[string]int)) prometheus.Collector {
	volumes := gaugeFamily("volume_manager_total_volumes", "Volumes that pods want, and those that are set up.", "plugin_name", "state")
	return newReader(func(s *scrape) {
		for _, count := range counts {
			wanted, setUp := count()
			addEach(s, volumes, wanted, "desired_state_of_world")
			addEach(s, volumes, setUp, "actual_state_of_world")
		}
	}, volumes)
}
