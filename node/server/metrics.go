package server

import (
	"context"
	"math"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
)

// Register adds collectors to the metrics served at path, such as /metrics or
// /metrics/probes. Each path has a registry of its own. It panics if two
// collectors of one path clash. Call it before [Server.Run].
//
// A collector that fails is logged, and the scrape has the rest. A [TextCollector]
// writes its own part of a scrape in the text format.
func (s *Server) Register(path string, collectors ...prometheus.Collector) {
	metrics := s.metrics[path]
	if metrics == nil {
		metrics = newMetricsPath()
		s.metrics[path] = metrics
		s.mux.Handle("GET "+path, metrics)
	}
	for _, collector := range collectors {
		metrics.register(collector)
	}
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
