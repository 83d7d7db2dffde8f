package server_test

import (
	"compress/gzip"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"

	"github.com/nodekit/nodekit/node/server"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func gauge(name string, value float64) prometheus.Collector {
	return prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: name}, func() float64 { return value })
}

// twoFaced has the value 1 in a registry and 2 in its own text, after which it fails.
type twoFaced struct{ prometheus.Collector }

func (twoFaced) CollectText(w io.Writer) error {
	_, _ = io.WriteString(w, "# TYPE own gauge\nown 2\n")
	return errors.New("the rest is missing")
}

func TestScrapesInEachFormat(t *testing.T) {
	r := newRig(t).start(func(s *server.Server) {
		s.Register("/metrics/cadvisor", twoFaced{gauge("own", 1)})
		s.Register("/metrics/cadvisor", gauge("added", 3))
	})
	const (
		prometheusAccepts = "Accept: application/openmetrics-text;version=1.0.0;q=0.5,text/plain;version=0.0.4;q=0.3,*/*;q=0.2"
		protobuf          = "Accept: application/vnd.google.protobuf;proto=io.prometheus.client.MetricFamily;encoding=delimited"
	)
	for _, test := range []struct {
		query, accept, encoding string
		compressed              bool
		want                    map[string]float64
	}{
		{"", prometheusAccepts, "gzip", true, map[string]float64{"own": 2, "added": 3}},
		{"", prometheusAccepts, "br, GZIP; q=0.5", true, map[string]float64{"own": 2, "added": 3}},
		{"", "Accept: */*", "identity", false, map[string]float64{"own": 2, "added": 3}},
		{"", prometheusAccepts, "gzip;q=0", false, map[string]float64{"own": 2, "added": 3}},
		{"", protobuf, "gzip", true, map[string]float64{"own": 1, "added": 3}},
		{"?name[]=own", prometheusAccepts, "identity", false, map[string]float64{"own": 1}},
	} {
		what := strings.Join([]string{test.query, test.accept, test.encoding}, ", ")
		response, err := r.client(nil).Do(r.request(admin, "GET /metrics/cadvisor"+test.query, test.accept, "Accept-Encoding: "+test.encoding))
		check.Must(t, err)
		check.Equal(t, what+": compression", response.Header.Get("Content-Encoding") == "gzip", test.compressed)
		check.Equal(t, what, gaugesOf(t, response), test.want)
		check.Must(t, response.Body.Close())
	}
}

func gaugesOf(t *testing.T, response *http.Response) map[string]float64 {
	t.Helper()
	body := io.Reader(response.Body)
	if response.Header.Get("Content-Encoding") == "gzip" {
		var err error
		body, err = gzip.NewReader(body)
		check.Must(t, err)
	}
	gauges := map[string]float64{}
	for decoder := expfmt.NewDecoder(body, expfmt.ResponseFormat(response.Header)); ; {
		var family dto.MetricFamily
		err := decoder.Decode(&family)
		if errors.Is(err, io.EOF) {
			return gauges
		}
		check.Must(t, err)
		gauges[family.GetName()] = family.Metric[0].GetGauge().GetValue()
	}
}

// unchecked does not say which names it has.
type unchecked struct{ prometheus.Collector }

func (unchecked) Describe(chan<- *prometheus.Desc) {}

// both is two collectors as one.
type both [2]prometheus.Collector

func (b both) Describe(descs chan<- *prometheus.Desc) { prometheus.DescribeByCollect(b, descs) }

func (b both) Collect(metrics chan<- prometheus.Metric) {
	b[0].Collect(metrics)
	b[1].Collect(metrics)
}

func TestAProgramKeepsItsOwnNames(t *testing.T) {
	builtIn := twoFaced{both{gauge("own", 1), gauge("other", 1)}}
	r := newRig(t).start(func(s *server.Server) {
		s.Register("/metrics", gauge("kubelet_http_requests_total", 3))
		s.Register("/metrics/after", builtIn, gauge("own", 3))
		s.Register("/metrics/before", gauge("own", 3), builtIn)
		s.Register("/metrics/unchecked", builtIn, unchecked{gauge("own", 1)})
		s.Handle("GET /metrics/slis", http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "mine") }))
	})
	page := r.expect(admin, "GET /metrics", http.StatusOK, "\nkubelet_http_requests_total 3\n")
	check.Contains(t, "the rest of /metrics", page, "\nkubelet_http_inflight_requests{")
	check.Equal(t, "the server's series of that name", strings.Count(page, "kubelet_http_requests_total{"), 0)
	r.expect(admin, "GET /metrics/slis", http.StatusOK, "mine")

	for path, own := range map[string]float64{"after": 3, "before": 3, "unchecked": 1} {
		response, err := r.client(nil).Do(r.request(admin, "GET /metrics/"+path))
		check.Must(t, err)
		check.Equal(t, path, gaugesOf(t, response), map[string]float64{"own": own, "other": 1})
		check.Must(t, response.Body.Close())
	}
}

func TestAnInvalidMetricIsRefused(t *testing.T) {
	newRig(t).start(func(s *server.Server) {
		defer func() { check.Equal(t, "a panic", recover() != nil, true) }()
		s.Register("/metrics", gauge("", 1))
	})
}
