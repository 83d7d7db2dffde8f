package metrics

import (
	"io"
	"net/http"
	"path"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/util/cache"
	utilnet "k8s.io/apimachinery/pkg/util/net"
)

// A request that is to be retried is remembered for so long, among so many.
const (
	retryWindow     = 5 * time.Minute
	maxRetriesAhead = 1024
)

// clientMetrics are the series on requests to the API server.
type clientMetrics struct {
	requests, retries         *prometheus.CounterVec
	duration, limiterWait     *prometheus.HistogramVec
	requestSize, responseSize *prometheus.HistogramVec
	statusDelay               *prometheus.HistogramVec
	hosts                     labelValues
	// reviews are by the last segment of the request's path.
	reviews map[string]reviewMetrics
	// toRetry has the methods and URLs of the requests that client-go will send again.
	toRetry *cache.LRUExpireCache
}

// reviewMetrics are the series on one kind of review, which the node's port asks for.
type reviewMetrics struct {
	requests *prometheus.CounterVec
	duration *prometheus.HistogramVec
}

func newReviewMetrics(c *collectors, name, what string) reviewMetrics {
	return reviewMetrics{
		requests: c.counter("apiserver_delegated_"+name+"_request_total", "Requests for a review of "+what+".", "code"),
		duration: c.histogram("apiserver_delegated_"+name+"_request_duration_seconds", "How long reviews of "+what+" took.",
			[]float64{0.25, 0.5, 0.7, 1, 1.5, 3, 5, 10}, "code"),
	}
}

func newClientMetrics(c *collectors) *clientMetrics {
	sizes := []float64{64, 256, 512, 1 << 10, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20}
	seconds := []float64{0.005, 0.025, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60}
	return &clientMetrics{
		requests: c.counter("rest_client_requests_total", "Requests to the API server.", "code", "method", "host"),
		retries: c.counter("rest_client_request_retries_total", "Those that repeat one which was told to come back later, or was cut off.",
			"code", "verb", "host"),
		duration: c.histogram("rest_client_request_duration_seconds", "How long requests took, other than watches.", seconds, "verb", "host"),
		limiterWait: c.histogram("rest_client_rate_limiter_duration_seconds", "How long requests waited for their client's own rate limit.",
			seconds, "verb", "host"),
		requestSize:  c.histogram("rest_client_request_size_bytes", "The size of those requests.", sizes, "verb", "host"),
		responseSize: c.histogram("rest_client_response_size_bytes", "The size of their responses.", sizes, "verb", "host"),
		statusDelay: c.histogram("kubelet_pod_status_sync_duration_seconds", "How long changes of pods' statuses took to reach the API server.",
			[]float64{0.01, 0.05, 0.1, 0.5, 1, 5, 10, 20, 30, 45, 60}),
		reviews: map[string]reviewMetrics{
			"tokenreviews":         newReviewMetrics(c, "authn", "a token"),
			"subjectaccessreviews": newReviewMetrics(c, "authz", "a user's rights"),
		},
		toRetry: cache.NewLRUExpireCache(maxRetriesAhead),
	}
}

// RateLimitPassed counts a request's wait for its client's rate limit. It fits TimeRateLimit in node/apiclient.
func (m *Metrics) RateLimitPassed(verb, host string, waited time.Duration) {
	m.client.limiterWait.WithLabelValues(verb, m.client.hosts.admit(host)).Observe(waited.Seconds())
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
	if m.noteAttempt(request, willBeRetried(request, response, err)) {
		m.retries.WithLabelValues(code, verb, host).Inc()
	}
	if review, ok := m.reviews[path.Base(request.URL.Path)]; ok && verb == http.MethodPost {
		review.requests.WithLabelValues(code).Inc()
		review.duration.WithLabelValues(code).Observe(time.Since(began).Seconds())
	}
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

// noteAttempt reports whether a request is a retry. Nothing in it says so, but it is like the one that failed.
func (m *clientMetrics) noteAttempt(request *http.Request, anotherFollows bool) (isRetry bool) {
	key := request.Method + " " + request.URL.String()
	_, isRetry = m.toRetry.Get(key)
	if anotherFollows {
		m.toRetry.Add(key, struct{}{}, retryWindow)
	} else {
		m.toRetry.Remove(key)
	}
	return isRetry
}

// willBeRetried has client-go's rules.
func willBeRetried(request *http.Request, response *http.Response, err error) bool {
	if err != nil {
		wasCutOff := utilnet.IsConnectionReset(err) || utilnet.IsProbableEOF(err) || utilnet.IsHTTP2ConnectionLost(err)
		return wasCutOff && request.Method == http.MethodGet
	}
	isRefused := response.StatusCode == http.StatusTooManyRequests || response.StatusCode >= http.StatusInternalServerError
	return isRefused && response.Header.Get("Retry-After") != ""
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
