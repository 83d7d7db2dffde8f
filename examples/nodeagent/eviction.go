package main

import (
	"time"

	"github.com/nodekit/nodekit/node/eviction"
	"github.com/nodekit/nodekit/node/stats"
)

// addStats measures usage for whoever asks.
func (a *agent) addStats() {
	a.stats = must(stats.New(a.cfg.NodeName, a.pods, a.cri, stats.Options{
		RootDir: a.cfg.RootDir, PodLogsDir: a.cfg.PodLogsDir, PodsCgroup: a.cgroups.NodePath(), CgroupOfPod: a.cgroups.PodPath,
	}))
}

// addEviction refuses and ends pods when the node runs short.
func (a *agent) addEviction() {
	cfg := a.cfg
	options := eviction.Options{
		MaxPodGracePeriod: time.Duration(cfg.EvictionMaxPodGracePeriod) * time.Second,
		TransitionPeriod:  cfg.EvictionPressureTransitionPeriod.Duration, IgnoreStorageLimits: !*cfg.LocalStorageCapacityIsolation,
		Notifier:   eviction.CgroupNotifier{Cgroup: a.cgroups.NodePath()},
		Containers: a.control, RemoveImages: a.images.ReclaimUnused,
		OnPressure: a.node.SetPressure, Recorder: a.recorder,
	}
	for _, t := range cfg.EvictionThresholds {
		options.Thresholds = append(options.Thresholds, eviction.Threshold{
			Signal: eviction.Signal(t.Signal), Level: eviction.Level(t.Level), MinReclaim: eviction.Level(t.MinReclaim), GracePeriod: t.GracePeriod,
		})
	}
	manager := must(eviction.New(cfg.NodeName, a.pods, a.stats, a.control, options))
	a.hooks, a.parts, a.metrics = append(a.hooks, manager), append(a.parts, manager), append(a.metrics, manager)
}
