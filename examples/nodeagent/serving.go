package main

import (
	"context"
	"errors"

	"github.com/go-logr/logr"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/node/contention"
	"github.com/nodekit/nodekit/node/podresources"
	"github.com/nodekit/nodekit/node/server"
	"github.com/nodekit/nodekit/node/stats"
	"github.com/nodekit/nodekit/pod/logs"
)

// addContention shows who waits for whom, in metrics and events.
func (a *agent) addContention(ctx context.Context) {
	if !*measureContention {
		return
	}
	monitor, err := contention.New(contention.Options{PodsCgroup: a.cgroups.NodePath(), Recorder: a.recorder, ExclusiveCPUs: a.cpus.ExclusiveCPUs})
	if errors.Is(err, contention.ErrUnavailable) {
		logr.FromContextOrDiscard(ctx).Error(err, "Going on without --contention")
		return
	}
	exitOn(err)
	a.pods.Subscribe(func(old, current *nodekit.PodSnapshot) {
		if current == nil {
			monitor.RemovePod(old.Pod.UID)
		} else {
			monitor.SetPod(current.Pod, current.Status)
		}
	})
	a.parts, a.metrics = append(a.parts, monitor), append(a.metrics, monitor)
}

// addServers serves kubectl, monitoring and local agents, and rotates containers' logs.
func (a *agent) addServers() {
	cfg := a.cfg
	rotator := must(logs.NewRotator(a.cri, a.pods, logs.RotatorOptions{
		MaxSize: cfg.ContainerLogMaxBytes, MaxFiles: int(*cfg.ContainerLogMaxFiles),
		Interval: cfg.ContainerLogMonitorInterval.Duration, Workers: int(*cfg.ContainerLogMaxWorkers),
	}))
	reader := must(logs.NewReader(a.cri, logs.ReaderOptions{}))
	https := must(server.New(cfg.NodeName, a.pods, server.Options{
		Config: &cfg.KubeletConfiguration, API: a.api, Node: a.node.Node, CertDir: cfg.CertDir, Logs: reader, CRI: a.cri,
	}))
	https.Handle("GET /stats/summary", a.stats)
	https.Register("/metrics", a.metrics...)
	https.Register("/metrics/resource", a.stats.ResourceMetrics())
	https.Register("/metrics/cadvisor", a.stats.ContainerMetrics())
	https.Register("/metrics/probes", stats.ProbeMetrics(a.probes.Stats()))
	local := must(podresources.New(podresources.SocketPath(cfg.RootDir), a.pods, podresources.Options{CPUs: a.cpus, Claims: a.claims}))
	a.parts = append(a.parts, rotator, https, local)
}
