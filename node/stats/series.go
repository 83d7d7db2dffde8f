package stats

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// family is a metric's name, type and label names.
type family struct {
	desc *prometheus.Desc
	kind prometheus.ValueType
}

// families gathers those of one collector, and implements its Describe.
type families []*prometheus.Desc

func (f *families) add(kind prometheus.ValueType, name, help string, labels []string) family {
	desc := prometheus.NewDesc(name, help, labels, nil)
	*f = append(*f, desc)
	return family{desc, kind}
}

func (f *families) counter(name, help string, labels ...string) family {
	return f.add(prometheus.CounterValue, name, help, labels)
}

func (f *families) gauge(name, help string, labels ...string) family {
	return f.add(prometheus.GaugeValue, name, help, labels)
}

func (f *families) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range *f {
		descs <- desc
	}
}

// series returns one sample, with no timestamp if at is zero.
func (f family) series(at time.Time, value float64, labels ...string) prometheus.Metric {
	metric, err := prometheus.NewConstMetric(f.desc, f.kind, value, labels...)
	if err != nil { // a label is not UTF-8
		return prometheus.NewInvalidMetric(f.desc, err)
	}
	if at.IsZero() {
		return metric
	}
	return prometheus.NewMetricWithTimestamp(at, metric)
}

// report passes err, if any, to whoever gathers, and ends the scrape's series with
// whether there was one.
func (f family) report(metrics chan<- prometheus.Metric, err error) {
	var failed float64
	if err != nil {
		failed = 1
		metrics <- prometheus.NewInvalidMetric(f.desc, err)
	}
	metrics <- f.series(time.Time{}, failed)
}

func seconds(nanoseconds uint64) float64 { return float64(nanoseconds) / 1e9 }
