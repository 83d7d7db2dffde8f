package server

import (
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// Anyone can send a request, so only these become label values, and the rest is "other".
var (
	countedMethods = []string{
		http.MethodGet, http.MethodHead, http.MethodPost, http.MethodPut, http.MethodPatch,
		http.MethodDelete, http.MethodOptions, http.MethodConnect, http.MethodTrace,
	}
	countedPaths = []string{
		"attach", "checkpoint", "configz", "containerLogs", "debug", "exec", "explain", "flagz", "healthz", "logs",
		"metrics", "metrics/cadvisor", "metrics/probes", "metrics/resource",
		"pods", "portForward", "run", "runningpods", "stats", "statusz",
	}
	longRunningPaths = []string{"attach", "debug", "exec", "portForward"}
)

// requestMetrics are the series kubelet_http_*.
type requestMetrics struct {
	total    *prometheus.CounterVec
	inFlight *prometheus.GaugeVec
	duration *prometheus.HistogramVec
}

// addPortMetrics serves the series on requests, on their credentials, and on the renewal of the serving certificate.
func (s *Server) addPortMetrics() {
	labels := []string{"method", "path", "server_type", "long_running"}
	s.requests = &requestMetrics{
		total:    prometheus.NewCounterVec(prometheus.CounterOpts{Name: "kubelet_http_requests_total", Help: "Requests received."}, labels),
		inFlight: prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: "kubelet_http_inflight_requests", Help: "Requests being served."}, labels),
		duration: prometheus.NewHistogramVec(prometheus.HistogramOpts{Name: "kubelet_http_requests_duration_seconds", Help: "How long requests took."}, labels),
	}
	s.Register("/metrics", s.requests.total, s.requests.inFlight, s.requests.duration)
	s.Register("/metrics", s.authenticator.metrics.collectors()...)
	if issued, ok := s.certificate.(*issuedCertificate); ok {
		s.Register("/metrics", issued.failures, issued.ages)
	}
}

// count measures the requests to one port, those that are refused too.
func (m *requestMetrics) count(serverType string, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		path := orOther(routeName(r.URL.Path), countedPaths)
		isLongRunning := slices.Contains(longRunningPaths, path)
		labels := []string{orOther(r.Method, countedMethods), path, serverType, strconv.FormatBool(isLongRunning)}

		m.total.WithLabelValues(labels...).Inc()
		inFlight, duration := m.inFlight.WithLabelValues(labels...), m.duration.WithLabelValues(labels...)
		inFlight.Inc()
		began := time.Now()
		defer func() {
			inFlight.Dec()
			duration.Observe(time.Since(began).Seconds())
		}()
		next.ServeHTTP(w, r)
	})
}

// routeName is a path's first segment or, below /metrics, its first two.
func routeName(path string) string {
	segments := strings.SplitN(strings.TrimPrefix(path, "/"), "/", 3)
	if segments[0] == "metrics" && len(segments) > 1 {
		return "metrics/" + segments[1]
	}
	return segments[0]
}

// orOther returns the list's own string, which keeps no request's memory alive.
func orOther(value string, known []string) string {
	if i := slices.Index(known, value); i >= 0 {
		return known[i]
	}
	return "other"
}
