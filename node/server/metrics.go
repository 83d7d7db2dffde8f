package server

import (
	"context"
	"fmt"
	"math"
	"net/http"
	"time"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// Register adds collectors to the metrics served at path, such as /metrics or
// /metrics/probes. Each path has a registry of its own. It panics if two
// collectors of one path clash. Call it before [Server.Run].
//
// A collector that fails is logged, and the scrape has the rest.
func (s *Server) Register(path string, collectors ...prometheus.Collector) {
	registry := s.registries[path]
	if registry == nil {
		registry = prometheus.NewRegistry()
		s.registries[path] = registry
		s.mux.HandleFunc("GET "+path, func(w http.ResponseWriter, r *http.Request) {
			promhttp.HandlerFor(registry, promhttp.HandlerOpts{
				ErrorHandling: promhttp.ContinueOnError,
				ErrorLog:      scrapeLog{logr.FromContextOrDiscard(r.Context())},
			}).ServeHTTP(w, r)
		})
	}
	registry.MustRegister(collectors...)
}

type scrapeLog struct{ logger logr.Logger }

func (l scrapeLog) Println(values ...any) {
	l.logger.Error(nil, "Failed to serve some metrics", "detail", fmt.Sprint(values...))
}

func (s *Server) addOwnMetrics() {
	s.Register("/metrics",
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		collectors.NewGoCollector(),
		newPodCollector(s.pods),
		prometheus.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "kubelet_node_name", Help: "The node's name. The value is always 1.",
			ConstLabels: prometheus.Labels{"node": s.nodeName},
		}, func() float64 { return 1 }),
	)
	if s.opts.Config.ServerTLSBootstrap {
		s.Register("/metrics", prometheus.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "kubelet_certificate_manager_server_ttl_seconds",
			Help: "Seconds until the serving certificate expires, or +Inf if there is none.",
		}, func() float64 {
			if certificate := s.certificate.current(context.Background()); certificate != nil && certificate.Leaf != nil {
				return math.Trunc(time.Until(certificate.Leaf.NotAfter).Seconds())
			}
			return math.Inf(1)
		}))
	}
}
