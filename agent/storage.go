package agent

import (
	"context"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	storagev1 "k8s.io/client-go/kubernetes/typed/storage/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/csi"
	"github.com/nodekit/nodekit/pod/volume"
	"github.com/nodekit/nodekit/pod/volume/scsi"
	"github.com/nodekit/nodekit/registration"
)

// addCSI takes in CSI drivers. They need an API server.
func (b *Builder) addCSI(context.Context) error {
	if b.API == nil {
		return nil
	}
	// With clients of its own, its periodic reads don't use up the rate limit of pods' statuses.
	core, err := corev1.NewForConfig(b.API)
	if err != nil {
		return err
	}
	storage, err := storagev1.NewForConfig(b.API)
	if err != nil {
		return err
	}
	core, storage = corev1.New(b.timed(core.RESTClient())), storagev1.New(b.timed(storage.RESTClient()))
	cfg := b.Config
	b.CSI, err = csi.New(cfg.NodeName, core, storage, b.Node, csi.Options{
		RootDir:         cfg.RootDir,
		RefreshPeriod:   cfg.SyncFrequency.Duration,
		SELinuxMountAll: cfg.Enabled("SELinuxMount"),
		VolumeHealth:    cfg.Enabled("CSIVolumeHealth"),

		Tokens:   b.Tokens,
		Recorder: b.Recorder,
		Observer: b.Observers,
		Wake:     b.Control.Wake,
		EndPod:   b.Control.EndPod,
		Pod:      b.podOf,
		Synced:   b.Pods.AllSynced(),
		Dial:     b.opts.Dial,
	})
	if err != nil {
		return err
	}
	b.PluginHandlers[registration.CSIPlugin] = b.CSI
	b.Node.Amend(b.CSI.AmendNode)
	b.Node.Require(b.CSI.Ready)
	b.Shutdown.WaitFor(b.CSI.AwaitUnstaged)
	b.AddComponent(b.CSI)
	if cfg.Enabled("CSIVolumeHealth") {
		b.AddHook(volumeHealthHook{b.CSI})
	}
	return nil
}

// volumeHealthHook is only that part of the CSI manager, which is run as a component.
type volumeHealthHook struct{ nodekit.StatusAmender }

func (volumeHealthHook) HookName() string { return VolumeHealthHook }

func (b *Builder) podOf(uid types.UID) *v1.Pod {
	if snapshot := b.Pods.Get(uid); snapshot != nil {
		return snapshot.Pod
	}
	return nil
}

// addSCSI returns the plugins for iSCSI and Fibre Channel volumes.
func (b *Builder) addSCSI() (map[string]volume.Plugin, error) {
	if b.opts.Unprivileged {
		return nil, nil
	}
	options := scsi.Options{RootDir: b.Config.RootDir, Recorder: b.Recorder}
	if b.API != nil {
		options.Node, options.Secrets = b.Node, b.Client
	}
	disks, err := scsi.New(options)
	if err != nil {
		return nil, err
	}
	if b.API != nil {
		b.Node.Amend(disks.AmendNode)
	}
	b.Shutdown.WaitFor(disks.AwaitReleased)
	b.AddComponent(disks)
	return disks.Plugins(), nil
}

func (b *Builder) addVolumes(context.Context) error {
	plugins, err := b.addSCSI()
	if err != nil {
		return err
	}
	options := volume.Options{
		RootDir:          b.Config.RootDir,
		Objects:          b.Objects,
		Tokens:           b.Tokens,
		Certificates:     b.Certificates,
		Client:           b.Client,
		Images:           imageHook{b},
		Plugins:          plugins,
		Node:             b.Node.Node,
		NoMounts:         b.opts.Unprivileged,
		NFSMounter:       b.Config.MounterPath,
		BindMountOptions: true,
		ProjectQuotas:    b.Config.Enabled("LocalStorageCapacityIsolationFSQuotaMonitoring"),
		UsagePeriod:      b.Config.VolumeStatsAggPeriod.Duration,
		OnMeasure:        b.Metrics.VolumeMeasured,
		Recorder:         b.Recorder,
	}
	if b.CSI != nil {
		options.CSI = b.CSI
	}
	volumes, err := volume.New(options)
	if err != nil {
		return err
	}
	b.AddHook(volumes)
	if options.NFSMounter != "" && !options.NoMounts {
		b.OnStart(b.giveMounterClusterDNS)
	}
	return nil
}

// volumeUsage asks whichever hook looks after volumes in the end.
func (b *Builder) volumeUsage(ctx context.Context) map[types.UID][]statsapi.VolumeStats {
	type measurer interface {
		Usage(context.Context) map[types.UID][]statsapi.VolumeStats
	}
	if volumes, ok := b.Hook(VolumeHook).(measurer); ok {
		return volumes.Usage(ctx)
	}
	return nil
}
