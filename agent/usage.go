package agent

import (
	"context"
	"errors"
	"os"
	"time"

	v1 "k8s.io/api/core/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/node/contention"
	"github.com/nodekit/nodekit/node/eviction"
	"github.com/nodekit/nodekit/node/stats"
)

// addStats measures usage, and serves it.
func (b *Builder) addStats(context.Context) (err error) {
	cfg := b.Config
	options := stats.Options{
		RootDir:     cfg.RootDir,
		PodLogsDir:  cfg.PodLogsDir,
		PodsCgroup:  b.Cgroups.NodePath(),
		QOSCgroups:  []string{b.Cgroups.QOSPath(v1.PodQOSBurstable), b.Cgroups.QOSPath(v1.PodQOSBestEffort)},
		CgroupOfPod: b.Cgroups.PodPath,
		Volumes:     b.volumeUsage,
		WalkPeriod:  cfg.VolumeStatsAggPeriod.Duration,
		OnMeasure:   b.Metrics.VolumeMeasured,
		NodeInfo:    func() v1.NodeSystemInfo { return b.Node.Node().Status.NodeInfo },
		SystemCgroups: map[string]string{
			statsapi.SystemContainerKubelet: cfg.KubeletCgroups,
			statsapi.SystemContainerRuntime: cfg.RuntimeCgroups,
			statsapi.SystemContainerMisc:    cfg.SystemCgroups,
		},
	}
	if !b.opts.Unprivileged {
		options.SystemProcesses = func() map[string]int {
			return map[string]int{statsapi.SystemContainerKubelet: os.Getpid(), statsapi.SystemContainerRuntime: b.CRI.RuntimePID()}
		}
	}
	if b.Stats, err = stats.New(cfg.NodeName, b.Pods, b.CRI, options); err != nil {
		return err
	}
	b.Server.Handle("GET /stats/summary", b.Stats)
	b.Server.Handle("POST /stats/summary", b.Stats)
	b.Server.Register("/metrics", b.Stats.VolumeMetrics())
	if b.CSI != nil && b.Config.Enabled("CSIVolumeHealth") {
		b.Server.Register("/metrics", stats.VolumeHealthMetrics(b.CSI.AbnormalClaims))
	}
	b.Server.Register("/metrics/resource", b.Stats.ResourceMetrics())
	b.Server.Register("/metrics/cadvisor", b.Stats.ContainerMetrics())
	b.Server.Register("/metrics/probes", stats.ProbeMetrics(b.Prober.Stats()), b.Stats.StartTimeMetric())
	return nil
}

// addEviction refuses and ends pods when the node runs short.
func (b *Builder) addEviction(context.Context) error {
	cfg := b.Config
	manager, err := eviction.New(cfg.NodeName, b.Pods, b.Stats, b.Control, eviction.Options{
		Thresholds:          cfg.EvictionThresholds,
		MaxPodGracePeriod:   time.Duration(cfg.EvictionMaxPodGracePeriod) * time.Second,
		TransitionPeriod:    cfg.EvictionPressureTransitionPeriod.Duration,
		IgnoreStorageLimits: !*cfg.LocalStorageCapacityIsolation,

		Notifier:     eviction.CgroupNotifier{Cgroup: b.Cgroups.NodePath()},
		Containers:   b.Control,
		RemoveImages: imageHook{b}.ReclaimUnused,
		OnPressure:   b.Node.SetPressure,
		Recorder:     b.Recorder,
	})
	if err != nil {
		return err
	}
	b.AddHook(manager)
	b.Server.Register("/metrics", manager)
	return nil
}

// addContention shows who waits for whom, in metrics and events.
func (b *Builder) addContention(ctx context.Context) error {
	if !b.opts.Contention {
		return nil
	}
	monitor, err := contention.New(contention.Options{PodsCgroup: b.Cgroups.NodePath(), Recorder: b.Recorder, ExclusiveCPUs: b.CPUs.ExclusiveCPUs})
	if errors.Is(err, contention.ErrUnavailable) {
		b.goOnWithout(ctx, "--contention", err)
		return nil
	}
	if err != nil {
		return err
	}
	b.Pods.Subscribe(func(old, current *nodekit.PodSnapshot) {
		if current == nil {
			monitor.RemovePod(old.Pod.UID)
		} else {
			monitor.SetPod(current.Pod, current.Status)
		}
	})
	b.AddComponent(monitor)
	b.Server.Register("/metrics", monitor)
	return nil
}
