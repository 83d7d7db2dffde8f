package server

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/util/sets"
)

// processStart is within milliseconds of the truth, on every operating system.
var processStart = time.Now()

// checkName is what fits in a path and on a line of /healthz.
var checkName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]*$`)

// health is the checks behind /healthz, and their results for /metrics/slis.
type health struct {
	checks []*healthCheck
	latest *prometheus.GaugeVec
	totals *prometheus.CounterVec
}

type healthCheck struct {
	name  string
	check func() error
	// failing is what the last request found.
	failing atomic.Bool
}

// AddHealthCheck adds a check to /healthz, and serves it alone at /healthz/NAME. It
// panics if the name is taken, or has more than letters, digits, '.', '_' and '-'.
// Call it before [Server.Run].
//
// Supervisors restart an agent that fails a check, so it must fail only for what that
// could cure: never for want of the API server or the network plugin. It is called
// concurrently, for each request, and must not block. Its error must hold no secret.
func (s *Server) AddHealthCheck(name string, check func() error) {
	if !checkName.MatchString(name) || check == nil {
		panic(fmt.Sprintf("server: health check %q needs a plain name and a function", name))
	}
	c := &healthCheck{name: name, check: check}
	s.mux.Handle("GET /healthz/"+name, c)
	s.health.checks = append(s.health.checks, c)
}

// Healthy returns the errors of the checks that fail now, or nil. It does not block.
func (s *Server) Healthy() error {
	var failures []error
	for _, c := range s.health.checks {
		if err := c.check(); err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", c.name, err))
		}
	}
	return errors.Join(failures...)
}

// addOwnHealth adds the kubelet's checks, in its order, and the routes that show them all.
func (s *Server) addOwnHealth() {
	pass := func() error { return nil }
	s.AddHealthCheck("ping", pass)
	if s.opts.Log != nil {
		s.AddHealthCheck("log", s.opts.Log.Healthy)
	}
	if s.opts.Healthy != nil {
		s.AddHealthCheck("syncloop", s.opts.Healthy)
	} else {
		s.AddHealthCheck("syncloop", pass)
	}
	s.mux.Handle("GET /healthz", &s.health)

	s.health.latest = prometheus.NewGaugeVec(prometheus.GaugeOpts{
		Name: "kubernetes_healthcheck", Help: "1 if the check passed at the last request for /healthz, else 0.",
	}, []string{"name", "type"})
	s.health.totals = prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "kubernetes_healthchecks_total", Help: "Results of the check in requests for /healthz.",
	}, []string{"name", "type", "status"})
	s.Register("/metrics/slis", s.health.latest, s.health.totals, prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "process_start_time_seconds", Help: "When the process started, in seconds since the Unix epoch.",
	}, func() float64 { return float64(processStart.UnixMilli()) / 1000 }))
}

// addPublicRoutes is for the ports that ask for no credentials.
func (h *health) addPublicRoutes(mux *http.ServeMux) {
	mux.Handle("GET /healthz", h)
	for _, c := range h.checks {
		mux.HandleFunc("GET /healthz/"+c.name, c.serveWithoutReason)
	}
}

// ServeHTTP runs all checks but those that the query excludes. It gives no reason for a failure.
func (h *health) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	query := r.URL.Query()
	excluded := sets.New(query["exclude"]...)
	var lines strings.Builder
	healthy := true
	for _, c := range h.checks {
		switch {
		case excluded.Has(c.name):
			excluded.Delete(c.name)
			fmt.Fprintf(&lines, "[+]%s excluded: ok\n", c.name)
		case c.run(r) == nil:
			h.record(c.name, 1, "success")
			fmt.Fprintf(&lines, "[+]%s ok\n", c.name)
		default:
			healthy = false
			h.record(c.name, 0, "error")
			fmt.Fprintf(&lines, "[-]%s failed: reason withheld\n", c.name)
		}
	}
	if excluded.Len() > 0 {
		var unknown []string
		for _, name := range sets.List(excluded) {
			unknown = append(unknown, fmt.Sprintf("%q", name))
		}
		fmt.Fprintf(&lines, "warn: some health checks cannot be excluded: no matches for %s\n", strings.Join(unknown, ","))
	}

	switch {
	case !healthy:
		http.Error(w, lines.String()+"healthz check failed", http.StatusInternalServerError)
	case query.Has("verbose"):
		writeText(w, lines.String()+"healthz check passed\n")
	default:
		writeText(w, "ok")
	}
}

func (h *health) record(name string, value float64, status string) {
	h.latest.WithLabelValues(name, "healthz").Set(value)
	h.totals.WithLabelValues(name, "healthz", status).Inc()
}

// ServeHTTP runs the check for a caller who may know why it fails.
func (c *healthCheck) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if err := c.run(r); err != nil {
		http.Error(w, "internal server error: "+err.Error(), http.StatusInternalServerError)
		return
	}
	writeText(w, "ok")
}

func (c *healthCheck) serveWithoutReason(w http.ResponseWriter, r *http.Request) {
	if c.run(r) != nil {
		http.Error(w, "internal server error: reason withheld", http.StatusInternalServerError)
		return
	}
	writeText(w, "ok")
}

// run logs the reason when the check begins to fail.
func (c *healthCheck) run(r *http.Request) error {
	err := c.check()
	wasFailing := c.failing.Swap(err != nil)
	if err != nil && !wasFailing {
		// The log may be what is blocked, and the answer must not wait for it.
		logger := logr.FromContextOrDiscard(r.Context())
		go func() { logger.Error(err, "Health check failed", "check", c.name) }()
	}
	return err
}

func writeText(w http.ResponseWriter, text string) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	_, _ = io.WriteString(w, text)
}
