package metrics

import (
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/nodekit/nodekit/internal/background"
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
type scrape struct{ series []prometheus.Metric }

func (s *scrape) add(f family, value float64, labels ...string) {
	for i, label := range labels {
		labels[i] = strings.ToValidUTF8(label, "?")
	}
	s.series = append(s.series, prometheus.MustNewConstMetric(f.desc, f.kind, value, labels...))
}

// addEach adds a series for each key, which is the value of the family's first label.
func addEach[N int | uint64](s *scrape, f family, values map[string]N, moreLabels ...string) {
	for key, value := range values {
		s.add(f, float64(value), append([]string{key}, moreLabels...)...)
	}
}

// readTimeout is how long a reader may hold up a scrape. It may read a disk, or need a lock that
// is held while one is written, and the other series matter most when that disk hangs.
const readTimeout = 2 * time.Second

// reader is the collector of some families.
type reader struct {
	families   []family
	read       func(*scrape)
	stragglers background.Stragglers
}

func newReader(read func(*scrape), families ...family) *reader {
	return &reader{families: families, read: read}
}

func (r *reader) Describe(descs chan<- *prometheus.Desc) {
	for _, f := range r.families {
		descs <- f.desc
	}
}

func (r *reader) Collect(metrics chan<- prometheus.Metric) {
	all, err := background.Within(&r.stragglers, "", readTimeout, func() ([]prometheus.Metric, error) {
		var s scrape
		r.read(&s)
		return s.series, nil
	})
	if err != nil {
		metrics <- prometheus.NewInvalidMetric(r.families[0].desc, err)
	}
	for _, series := range all {
		metrics <- series
	}
}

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
