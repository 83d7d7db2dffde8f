package server

import (
	"context"
	"math"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
)

// Register adds collectors to the metrics served at path, such as /metrics or
// /metrics/probes. Each path has a registry of its own. It panics if a collector
// describes an invalid metric. Call it before [Server.Run].
//
// Where two collectors of one path have a metric of the same name, the later one's is
// served, unless that is a [TextCollector]. So a program's own take the place of the
// server's and of node/stats's, whichever names those gain. Scrapes of that path then cost more.
//
// A collector that fails is logged, and the scrape has the rest. A [TextCollector]
// writes its own part of a scrape in the text format.
func (s *Server) Register(path string, collectors ...prometheus.Collector) {
	metrics := s.metrics[path]
	if metrics == nil {
		metrics = newMetricsPath()
		s.metrics[path] = metrics
		s.muxFor(path).Handle("GET "+path, metrics)
	}
	for _, collector := range collectors {
		metrics.register(collector)
	}
}

// muxFor lets a program have a route of its own at /metrics/slis.
func (s *Server) muxFor(metricsPath string) *http.ServeMux {
	if metricsPath == "/metrics/slis" {
		return s.replaceable
	}
	return s.mux
}

func (s *Server) addOwnMetrics() {
	s.Register("/metrics",
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		collectors.NewGoCollector(collectors.WithGoCollectorRuntimeMetrics(collectors.MetricsAll)),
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
