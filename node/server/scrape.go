package server

import (
	"bufio"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"k8s.io/apimachinery/pkg/util/sets"
)

// A TextCollector is a collector that can write its series itself. For thousands of
// series, that costs a fraction of what a registry takes to check and sort them.
type TextCollector interface {
	prometheus.Collector
	// CollectText writes what Collect would send, in version 0.0.4 of Prometheus's text
	// format. It writes all that it can, and returns what went wrong with the rest. It
	// is called concurrently.
	CollectText(w io.Writer) error
}

// A metricsPath serves the collectors of one path.
type metricsPath struct {
	// all has every collector that clashes with no earlier one. Each is also in either text or others.
	all    *prometheus.Registry
	text   []TextCollector
	others *prometheus.Registry
	// ranked has all, and a registry for each collector that clashes. The first that has a name keeps it.
	ranked []prometheus.Gatherer
	// hasUnchecked means that a collector does not say which names it has.
	hasUnchecked bool
}

func newMetricsPath() *metricsPath {
	all := prometheus.NewRegistry()
	return &metricsPath{all: all, others: prometheus.NewRegistry(), ranked: []prometheus.Gatherer{all}}
}

func (m *metricsPath) register(collector prometheus.Collector) {
	alone := prometheus.NewRegistry()
	alone.MustRegister(collector)
	text, isText := collector.(TextCollector)
	clashes := m.all.Register(collector) != nil
	switch {
	case clashes && isText:
		m.ranked = append(m.ranked, alone)
	case clashes:
		m.ranked = slices.Insert(m.ranked, 0, prometheus.Gatherer(alone))
	case isText:
		m.text = append(m.text, text)
	default:
		m.others.MustRegister(collector)
	}
	// A registry can't unregister a collector that has described nothing.
	if !clashes && !alone.Unregister(collector) {
		m.hasUnchecked = true
	}
}

// Gather implements [prometheus.Gatherer].
func (m *metricsPath) Gather() (families []*dto.MetricFamily, _ error) {
	var errs []error
	served := sets.New[string]()
	for _, registry := range m.ranked {
		gathered, err := registry.Gather()
		errs = append(errs, err)
		for _, family := range gathered {
			if !served.Has(family.GetName()) {
				served.Insert(family.GetName())
				families = append(families, family)
			}
		}
	}
	return families, errors.Join(errs...)
}

// needsRegistry reports whether only a registry can keep a name from being served twice.
func (m *metricsPath) needsRegistry() bool { return len(m.ranked) > 1 || m.hasUnchecked }

func (m *metricsPath) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	log := scrapeLog{logr.FromContextOrDiscard(r.Context())}
	format := expfmt.Negotiate(r.Header)
	if format.FormatType() != expfmt.TypeTextPlain || r.URL.Query().Has("name[]") || m.needsRegistry() {
		promhttp.HandlerFor(m, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError, ErrorLog: log}).ServeHTTP(w, r)
		return
	}
	if err := m.serveText(w, r, format); err != nil && r.Context().Err() == nil {
		log.Println(err)
	}
}

func (m *metricsPath) serveText(w http.ResponseWriter, r *http.Request, format expfmt.Format) error {
	families, err := m.others.Gather()
	if err != nil && len(families)+len(m.text) == 0 {
		http.Error(w, "An error has occurred while serving metrics:\n\n"+err.Error(), http.StatusInternalServerError)
		return err
	}
	w.Header().Set("Content-Type", string(format))
	body, finish := encodedBody(w, r)
	defer finish()

	errs := []error{err}
	for _, collector := range m.text {
		errs = append(errs, collector.CollectText(body))
	}
	encoder := expfmt.NewEncoder(body, format)
	for _, family := range families {
		errs = append(errs, encoder.Encode(family))
	}
	return errors.Join(errs...)
}

// A compressor takes a megabyte, so it is used again.
type compressor struct {
	gzip *gzip.Writer
	// out gathers gzip's small writes, which would make many TLS records and system calls.
	out *bufio.Writer
}

var compressors = sync.Pool{New: func() any {
	// On metrics, the default level takes several times as long, and saves little.
	writer, _ := gzip.NewWriterLevel(nil, gzip.BestSpeed) // Only a bad level fails.
	return &compressor{writer, bufio.NewWriterSize(nil, 64<<10)}
}}

// encodedBody returns where to write a response, which is compressed if the client accepts that.
func encodedBody(w http.ResponseWriter, r *http.Request) (body io.Writer, finish func()) {
	if !acceptsGzip(r) {
		return w, func() {}
	}
	w.Header().Set("Content-Encoding", "gzip")
	c := compressors.Get().(*compressor)
	c.out.Reset(w)
	c.gzip.Reset(c.out)
	return c.gzip, func() {
		// Only the connection can fail.
		_ = c.gzip.Close()
		_ = c.out.Flush()
		c.out.Reset(nil)
		compressors.Put(c)
	}
}

func acceptsGzip(r *http.Request) bool {
	for offer := range strings.SplitSeq(r.Header.Get("Accept-Encoding"), ",") {
		name, weight, _ := strings.Cut(strings.ReplaceAll(offer, " ", ""), ";q=")
		if strings.EqualFold(name, "gzip") {
			q, err := strconv.ParseFloat(weight, 64)
			return err != nil || q > 0
		}
	}
	return false
}

type scrapeLog struct{ logger logr.Logger }

func (l scrapeLog) Println(values ...any) {
	l.logger.Error(nil, "Failed to serve some metrics", "detail", fmt.Sprint(values...))
}
