package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// imageMetrics are the series on pulls.
type imageMetrics struct {
	pulls, providerDuration *prometheus.HistogramVec
	providerErrors          *prometheus.CounterVec
	providers               labelValues
}

func newImageMetrics(c *collectors) *imageMetrics {
	return &imageMetrics{
		pulls: c.histogram("kubelet_image_pull_duration_seconds", "How long pods waited for pulls that succeeded.",
			[]float64{1, 5, 10, 20, 30, 60, 120, 180, 240, 300, 360, 480, 600, 900, 1200, 1800, 2700, 3600}, "image_size_in_bytes"),
		providerDuration: c.histogram("kubelet_credential_provider_plugin_duration", "How many seconds the runs of credential providers took.",
			prometheus.DefBuckets, "plugin_name"),
		providerErrors: c.counter("kubelet_credential_provider_plugin_errors_total", "Runs of credential providers that failed.", "plugin_name"),
	}
}

func (m *imageMetrics) end(e ended) {
	if e.Name != "GetCredentials" {
		return
	}
	provider := m.providers.admit(e.Provider)
	m.providerDuration.WithLabelValues(provider).Observe(e.seconds())
	if e.Err != nil {
		m.providerErrors.WithLabelValues(provider).Inc()
	}
}

// ImagePulled counts a pull. It fits Options.OnPull in pod/image.
func (m *Metrics) ImagePulled(bytes uint64, took time.Duration) {
	m.images.pulls.WithLabelValues(sizeClass(bytes)).Observe(took.Seconds())
}

const mebi, gibi = 1 << 20, 1 << 30

var sizeClasses = []struct {
	upTo uint64
	name string
}{
	{0, "N/A"},
	{10 * mebi, "0-10MB"},
	{100 * mebi, "10MB-100MB"},
	{500 * mebi, "100MB-500MB"},
	{gibi, "500MB-1GB"},
	{5 * gibi, "1GB-5GB"},
	{10 * gibi, "5GB-10GB"},
	{20 * gibi, "10GB-20GB"},
	{30 * gibi, "20GB-30GB"},
	{40 * gibi, "30GB-40GB"},
	{60 * gibi, "40GB-60GB"},
	{100 * gibi, "60GB-100GB"},
}

func sizeClass(bytes uint64) string {
	for _, class := range sizeClasses {
		if bytes <= class.upTo {
			return class.name
		}
	}
	return "GT100GB"
}

// ImageRemovals returns kubelet_image_garbage_collected_total. The function counts by reason,
// as the Removals method in pod/image does.
func ImageRemovals(count func() map[string]uint64) prometheus.Collector {
	removed := counterFamily("kubelet_image_garbage_collected_total", "Unused images that were removed.", "reason")
	return newReader(func(s *scrape) { addEach(s, removed, count()) }, removed)
}
