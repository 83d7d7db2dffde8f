package metrics

import (
	"strings"
	"sync"
	"unicode/utf8"

	"github.com/prometheus/client_golang/prometheus"
)

// collectors is several collectors as one. Its methods that make a metric also add it.
type collectors []prometheus.Collector

func (c collectors) Describe(descs chan<- *prometheus.Desc) {
	for _, collector := range c {
		collector.Describe(descs)
	}
}

func (c collectors) Collect(metrics chan<- prometheus.Metric) {
	for _, collector := range c {
		collector.Collect(metrics)
	}
}

// counter has its series from the start if it has no labels.
func (c *collectors) counter(name, help string, labels ...string) *prometheus.CounterVec {
	counter := prometheus.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	if len(labels) == 0 {
		counter.WithLabelValues()
	}
	*c = append(*c, counter)
	return counter
}

// histogram has its series from the start if it has no labels.
func (c *collectors) histogram(name, help string, buckets []float64, labels ...string) *prometheus.HistogramVec {
	histogram := prometheus.NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets}, labels)
	if len(labels) == 0 {
		histogram.WithLabelValues()
	}
	*c = append(*c, histogram)
	return histogram
}

// A family is a gauge or counter whose values are read at each scrape.
type family struct {
	desc *prometheus.Desc
	kind prometheus.ValueType
}

func gaugeFamily(name, help string, labels ...string) family {
	return family{prometheus.NewDesc(name, help, labels, nil), prometheus.GaugeValue}
}

func counterFamily(name, help string, labels ...string) family {
	return family{prometheus.NewDesc(name, help, labels, nil), prometheus.CounterValue}
}

// A scrape takes the series of families.
type scrape chan<- prometheus.Metric

func (s scrape) add(f family, value float64, labels ...string) {
	for i, label := range labels {
		labels[i] = strings.ToValidUTF8(label, "?")
	}
	s <- prometheus.MustNewConstMetric(f.desc, f.kind, value, labels...)
}

// addEach adds a series for each key, which is the value of the family's first label.
func addEach[N int | uint64](s scrape, f family, values map[string]N, moreLabels ...string) {
	for key, value := range values {
		s.add(f, float64(value), append([]string{key}, moreLabels...)...)
	}
}

// reader is the collector of some families.
type reader struct {
	families []family
	read     func(scrape)
}

func newReader(read func(scrape), families ...family) reader { return reader{families, read} }

func (r reader) Describe(descs chan<- *prometheus.Desc) {
	for _, f := range r.families {
		descs <- f.desc
	}
}

func (r reader) Collect(metrics chan<- prometheus.Metric) { r.read(metrics) }

const (
	maxLabelValues = 100
	// maxLabelLength fits the longest name of an extended resource.
	maxLabelLength = 320
)

// labelValues bounds the values of a label that come from outside. The zero value is ready.
type labelValues struct {
	mu   sync.Mutex
	seen map[string]bool
}

// admit returns the value, or "other" if it is unfit or one too many.
func (l *labelValues) admit(value string) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.seen[value] {
		return value
	}
	if len(l.seen) == maxLabelValues || len(value) > maxLabelLength || !utf8.ValidString(value) {
		return "other"
	}
	if l.seen == nil {
		l.seen = map[string]bool{}
	}
	l.seen[value] = true
	return value
}
