package stats

import (
	"bufio"
	"errors"
	"io"

	"github.com/prometheus/client_golang/prometheus"
)

// A family is a metric: the series that share a name.
type family struct {
	name, help string
	kind       kind
	labels     []string
	desc       *prometheus.Desc
}

// kind is a metric's type, by its name in the text format.
type kind string

const (
	counterKind   kind = "counter"
	gaugeKind     kind = "gauge"
	histogramKind kind = "histogram"
)

func newFamily(k kind, name, help string, labels ...string) *family {
	return &family{name, help, k, labels, prometheus.NewDesc(name, help, labels, nil)}
}

// A collector measures once for each scrape, and makes its families' series from
// the resulting T. It is a [prometheus.Collector], and node/server's TextCollector.
type collector[T any] struct {
	// measure returns what it could measure, even with an error.
	measure  func() (T, error)
	families []*family
	series   []func(*page, T) // of each family
}

// add adds a family. The function puts its series on a page.
func (c *collector[T]) add(f *family, series func(*page, T)) {
	c.families = append(c.families, f)
	c.series = append(c.series, series)
}

// addErrorFlag adds a gauge that says whether errOf finds an error.
func (c *collector[T]) addErrorFlag(name, help string, errOf func(T) error) {
	c.add(newFamily(gaugeKind, name, help), func(p *page, measured T) { p.add(labels{}, oneIf(errOf(measured) != nil)) })
}

func (c *collector[T]) Describe(descs chan<- *prometheus.Desc) {
	for _, f := range c.families {
		descs <- f.desc
	}
}

func (c *collector[T]) Collect(metrics chan<- prometheus.Metric) {
	if err := c.fill(&page{metrics: metrics}); err != nil {
		metrics <- prometheus.NewInvalidMetric(c.families[len(c.families)-1].desc, err)
	}
}

func (c *collector[T]) CollectText(w io.Writer) error {
	text := bufio.NewWriterSize(w, 32<<10)
	err := c.fill(&page{text: text})
	return errors.Join(err, text.Flush())
}

func (c *collector[T]) fill(p *page) error {
	measured, err := c.measure()
	for i, f := range c.families {
		p.begin(f)
		c.series[i](p, measured)
	}
	return err
}
