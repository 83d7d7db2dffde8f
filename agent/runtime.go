package agent

import (
	"context"
	"path/filepath"

	"github.com/nodekit/nodekit/node/config"
	"github.com/nodekit/nodekit/node/heartbeat"
	"github.com/nodekit/nodekit/node/heartbeat/cristatus"
	"github.com/nodekit/nodekit/node/server"
	"github.com/nodekit/nodekit/pod/criruntime"
	"github.com/nodekit/nodekit/pod/logs"
)

// criRuntime has all that the core can use of a CRI runtime.
type criRuntime struct {
	*criruntime.Runtime
	runtimeStatus
	server.LogReader
	server.StreamingRuntime
}

type runtimeStatus interface {
	heartbeat.Runtime
	heartbeat.ImageLister
	heartbeat.PodCIDRSetter
}

// connectRuntime waits for the container runtime.
func (b *Builder) connectRuntime(ctx context.Context, cfg *config.Config) (*criRuntime, error) {
	if err := b.CRI.WaitUntilUp(ctx); err != nil {
		return nil, err
	}
	options := criruntime.Options{
		RootDir:              cfg.RootDir,
		PodLogsDir:           cfg.PodLogsDir,
		SeccompDefault:       *cfg.SeccompDefault,
		AllowedUnsafeSysctls: cfg.AllowedUnsafeSysctls,
		DefaultSysctls:       cfg.DefaultPodSysctls,
		UserNamespaces:       true,
		ReportStopSignals:    cfg.Enabled("ContainerStopSignals"),
		Observer:             &b.criObservers,
	}
	if b.opts.Unprivileged {
		options.LogLinksDir = filepath.Join(cfg.RootDir, "log-links")
	}
	var err error
	if b.Runtime, err = criruntime.New(b.CRI, options); err != nil {
		return nil, err
	}
	reader, err := logs.NewReader(b.CRI, logs.ReaderOptions{})
	if err != nil {
		return nil, err
	}
	return &criRuntime{b.Runtime, cristatus.Runtime(b.CRI).(runtimeStatus), reader, b.CRI}, nil
}

func (b *Builder) addRuntime(context.Context) error {
	b.AddHook(b.Runtime)
	return nil
}

func (b *Builder) addLogRotation(context.Context) error {
	cfg := b.Config
	rotator, err := logs.NewRotator(b.CRI, b.Pods, logs.RotatorOptions{
		MaxSize:  cfg.ContainerLogMaxBytes,
		MaxFiles: int(*cfg.ContainerLogMaxFiles),
		Interval: cfg.ContainerLogMonitorInterval.Duration,
		Workers:  int(*cfg.ContainerLogMaxWorkers),
	})
	if err != nil {
		return err
	}
	b.AddComponent(rotator)
	return nil
}
