package server

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// authnMetrics are the series on callers' credentials.
type authnMetrics struct {
	certificateLife  prometheus.Histogram
	lookups, reviews *prometheus.CounterVec
	lookupDuration   *prometheus.HistogramVec
	activeReviews    *prometheus.GaugeVec
}

func newAuthnMetrics() *authnMetrics {
	const hour, day = 3600, 24 * 3600
	const prefix = "authentication_token_cache_"
	status := []string{"status"}
	return &authnMetrics{
		certificateLife: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name:    "apiserver_client_certificate_expiration_seconds",
			Help:    "How long the certificate of each request had left.",
			Buckets: []float64{0, hour / 2, hour, 2 * hour, 6 * hour, 12 * hour, day, 2 * day, 4 * day, 7 * day, 30 * day, 90 * day, 180 * day, 360 * day},
		}),
		lookups:        prometheus.NewCounterVec(prometheus.CounterOpts{Name: prefix + "request_total", Help: "Requests with a token."}, status),
		lookupDuration: prometheus.NewHistogramVec(prometheus.HistogramOpts{Name: prefix + "request_duration_seconds", Help: "How long it took to judge each token."}, status),
		reviews:        prometheus.NewCounterVec(prometheus.CounterOpts{Name: prefix + "fetch_total", Help: "Reviews of tokens that were not cached."}, status),
		activeReviews:  prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: prefix + "active_fetch_count", Help: "Reviews in flight, and requests that wait for one."}, status),
	}
}

func (m *authnMetrics) collectors() []prometheus.Collector {
	return []prometheus.Collector{m.certificateLife, m.lookups, m.lookupDuration, m.reviews, m.activeReviews}
}

// countLookup takes the status "hit" or "miss".
func (m *authnMetrics) countLookup(status string, began time.Time) {
	m.lookups.WithLabelValues(status).Inc()
	m.lookupDuration.WithLabelValues(status).Observe(time.Since(began).Seconds())
}

// beginReview counts a review, with its retries, until end is called.
func (m *authnMetrics) beginReview() (end func(error)) {
	// Requests do not share reviews, so one is blocked for each.
	inFlight, blocked := m.activeReviews.WithLabelValues("in_flight"), m.activeReviews.WithLabelValues("blocked")
	inFlight.Inc()
	blocked.Inc()
	return func(err error) {
		inFlight.Dec()
		blocked.Dec()
		status := "ok"
		if err != nil {
			status = "error"
		}
		m.reviews.WithLabelValues(status).Inc()
	}
}
