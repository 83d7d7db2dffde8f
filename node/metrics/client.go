package metrics

import (
	"io"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// clientMetrics are the series on requests to the API server.
type clientMetrics struct {
	requests                            *prometheus.CounterVec
	duration, requestSize, responseSize *prometheus.HistogramVec
	statusDelay                         *prometheus.HistogramVec
	hosts                               labelValues
}

func newClientMetrics(c *collectors) *clientMetrics {
	sizes := []float64{64, 256, 512, 1 << 10, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20}
	return &clientMetrics{
		requests: c.counter("rest_client_requests_total", "Requests to the API server.", "code", "method", "host"),
		duration: c.histogram("rest_client_request_duration_seconds", "How long requests took, other than watches.",
			[]float64{0.005, 0.025, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60}, "verb", "host"),
		requestSize:  c.histogram("rest_client_request_size_bytes", "The size of those requests.", sizes, "verb", "host"),
		responseSize: c.histogram("rest_client_response_size_bytes", "The size of their responses.", sizes, "verb", "host"),
		statusDelay: c.histogram("kubelet_pod_status_sync_duration_seconds", "How long changes of pods' statuses took to reach the API server.",
			[]float64{0.01, 0.05, 0.1, 0.5, 1, 5, 10, 20, 30, 45, 60}),
	}
}

// StatusWritten counts the write of a pod's status. It fits Options.OnWrite in package status.
func (m *Metrics) StatusWritten(delay time.Duration) {
	m.client.statusDelay.WithLabelValues().Observe(delay.Seconds())
}

// Transport returns a transport whose requests count towards rest_client_*. It fits the
// WrapTransport of a REST config.
func (m *Metrics) Transport(next http.RoundTripper) http.RoundTripper {
	return countingTransport{m.client, next}
}

type countingTransport struct {
	metrics *clientMetrics
	next    http.RoundTripper
}

// WrappedRoundTripper lets client-go find the connections.
func (t countingTransport) WrappedRoundTripper() http.RoundTripper { return t.next }

func (t countingTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	m, began := t.metrics, time.Now()
	verb, host := request.Method, m.hosts.admit(request.URL.Host)
	response, err := t.next.RoundTrip(request)

	code := "<error>"
	if err == nil {
		code = strconv.Itoa(response.StatusCode)
	}
	m.requests.WithLabelValues(code, verb, host).Inc()
	if request.URL.Query().Has("watch") {
		return response, err
	}
	if request.ContentLength >= 0 {
		m.requestSize.WithLabelValues(verb, host).Observe(float64(request.ContentLength))
	}
	duration := m.duration.WithLabelValues(verb, host)
	if err != nil {
		duration.Observe(time.Since(began).Seconds())
		return nil, err
	}
	body := &countingBody{ReadCloser: response.Body}
	body.closed = sync.OnceFunc(func() {
		duration.Observe(time.Since(began).Seconds())
		m.responseSize.WithLabelValues(verb, host).Observe(float64(body.bytes.Load()))
	})
	response.Body = body
	return response, nil
}

// countingBody may be closed while it is being read.
type countingBody struct {
	io.ReadCloser
	bytes  atomic.Int64
	closed func()
}

func (b *countingBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	b.bytes.Add(int64(n))
	return n, err
}

func (b *countingBody) Close() error {
	b.closed()
	return b.ReadCloser.Close()
}
