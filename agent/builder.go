package agent

import (
	"context"

	"github.com/go-logr/logr"
	"k8s.io/client-go/rest"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/agent/core"
	"github.com/nodekit/nodekit/cpumanager"
	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/csi"
	"github.com/nodekit/nodekit/deviceplugin"
	"github.com/nodekit/nodekit/draplugin/claims"
	"github.com/nodekit/nodekit/memorymanager"
	"github.com/nodekit/nodekit/node/cgroup"
	"github.com/nodekit/nodekit/node/config"
	"github.com/nodekit/nodekit/node/daemon"
	"github.com/nodekit/nodekit/node/host"
	"github.com/nodekit/nodekit/node/metrics"
	"github.com/nodekit/nodekit/node/preflight"
	"github.com/nodekit/nodekit/node/stats"
	"github.com/nodekit/nodekit/pod/compat"
	"github.com/nodekit/nodekit/pod/criruntime"
	"github.com/nodekit/nodekit/pod/image"
	"github.com/nodekit/nodekit/registration"
	"github.com/nodekit/nodekit/topologymanager"
)

// The names of the built-in hooks, in their order. The package guide says what each does.
const (
	OfflineHook         = core.OfflineHook
	TopologyManagerHook = "topologymanager"
	DevicePluginHook    = "deviceplugin"
	MemoryManagerHook   = "memorymanager"
	RuntimeHook         = "criruntime"
	UserNamespacesHook  = "userns"
	ObjectsHook         = core.ObjectsHook
	PrefetchHook        = "prefetch"
	ImageHook           = "image"
	EnvHook             = core.EnvHook
	VolumeHealthHook    = "volumehealth"
	VolumeHook          = core.VolumeHook
	CgroupHook          = "cgroup"
	ClaimsHook          = "claims"
	CPUManagerHook      = "cpumanager"
	AllocationHook      = core.AllocationHook
	MemoryQoSHook       = "memoryqos"
	EvictionHook        = "eviction"
	ShutdownHook        = core.ShutdownHook
	PacerHook           = "pacer"
	CompatHook          = core.CompatHook
)

// A Builder holds the parts of a node that has not started: the core's, and those for a
// CRI runtime on Linux. See [core.Builder].
type Builder struct {
	*core.Builder

	CRI      *criclient.Client
	Runtime  *criruntime.Runtime
	Cgroups  *cgroup.Manager
	CPUs     *cpumanager.Manager
	Memory   *memorymanager.Manager
	Devices  *deviceplugin.Manager
	Topology *topologymanager.Manager
	Stats    *stats.Provider
	// CSI is nil without an API server.
	CSI *csi.Manager
	// PluginHandlers take in the plugins that register on the node. Setup may add to the map.
	PluginHandlers map[registration.Type]registration.Handler

	opts   Options
	host   *host.Manager // nil if unprivileged
	claims *claims.Manager
	guard  *compat.Guard
	images *image.Manager
	// criObservers see the calls of CRI and the Runtime's relists. Both are made before the core's Observers.
	criObservers core.Observers
	// pinsCPUs means that the CPU policy may give containers CPUs of their own.
	pinsCPUs bool
	// builtIn are the hooks as they were before the vendor's turn.
	builtIn []nodekit.Hook
	// leftOut has what is configured, and this host can't do.
	leftOut preflight.Report
}

// goOnWithout leaves out a feature that the host can't provide.
func (b *Builder) goOnWithout(ctx context.Context, feature string, why error) {
	logr.FromContextOrDiscard(ctx).Error(why, "Going on without "+feature)
	b.leftOut = append(b.leftOut, differs(why, "The agent goes on without "+feature+"."))
}

// assemble is the one place that knows every part, and their order.
func (b *Builder) assemble(ctx context.Context, cfg *config.Config, api *rest.Config) (*core.Agent, error) {
	runtime, err := b.connectRuntime(ctx, cfg)
	if err != nil {
		return nil, err
	}
	options := core.Options{
		Hooks:          b.opts.Hooks,
		Setup:          b.setUp,
		Observer:       b.opts.Observer,
		Log:            b.opts.Log,
		NoLocalSockets: b.opts.NoLocalSockets,
		NoLogind:       b.opts.Unprivileged,
		Name:           b.opts.Name,
		KubeletVersion: b.opts.KubeletVersion,

		OfflineRecovery: b.opts.OfflineRecovery,
		OfflineCipher:   b.opts.OfflineCipher,
	}
	if !b.opts.Unprivileged {
		options.Claim = daemon.ClaimOptions{FailSwapOn: *cfg.FailSwapOn, ShareMounts: true}
	}
	if b.Builder, err = core.NewBuilder(cfg, api, runtime, options); err != nil {
		return nil, err
	}
	b.criObservers = core.Observers{}
	b.criObservers.Add(b.Observers)

	b.PluginHandlers = map[registration.Type]registration.Handler{}
	for _, add := range []func(context.Context) error{
		b.addHost,
		// Where a pod goes.
		b.addTopologyManager, b.addDevicePlugins, b.addMemoryManager,
		// What each pod needs.
		b.addRuntime, b.addUserNamespaces, b.addObjects, b.addImages, b.addEnv, b.addCSI, b.addVolumes,
		// The node's resources.
		b.addCgroups, b.addClaims, b.addCPUManager, b.addAllocation, b.addMemoryQoS, b.addStats, b.addEviction,
		b.addShutdown, b.addPacer, b.addCompat,
		// What shows the pods.
		b.addLogRotation, b.addOOMEvents, b.addPodResources, b.addContention, b.addMetrics,
	} {
		if err := add(ctx); err != nil {
			return nil, err
		}
	}

	for _, aligned := range []string{DevicePluginHook, MemoryManagerHook, CPUManagerHook} {
		b.RequireOrder(TopologyManagerHook, aligned, "it chooses the NUMA nodes")
	}
	b.RequireOrder(DevicePluginHook, AllocationHook, "a pod waits for its plugin before it is refused for lack of devices")
	b.RequireHook(ObjectsHook, ImageHook, "pull secrets are among the objects that it follows")
	b.RequireHook(CgroupHook, MemoryQoSHook, "it makes the pod's cgroup")
	b.RequireOrder(CgroupHook, CPUManagerHook, "it sets the quota that exclusive CPUs lift")
	b.RequireOrder(CgroupHook, CompatHook, "a pod that is held back still needs its limits")
	b.RequireOrder(ClaimsHook, CompatHook, "a pod that is held back still needs its claims on record")
	b.builtIn = append(b.Hooks(), b.Offline)
	return b.Build(ctx)
}

// setUp gives the vendor a turn, and then makes the parts that depend on what it has done.
func (b *Builder) setUp(ctx context.Context, _ *core.Builder) error {
	if b.opts.Setup != nil {
		if err := b.opts.Setup(ctx, b); err != nil {
			return err
		}
	}
	b.declareFeatures()
	b.restrictPrefetch()
	if err := b.refuseWhatWasDropped(); err != nil || b.opts.NoLocalSockets {
		return err
	}
	if devices, ok := b.Hook(DevicePluginHook).(registration.Handler); ok && b.PluginHandlers[registration.DevicePlugin] == nil {
		b.PluginHandlers[registration.DevicePlugin] = devices
	}
	plugins, err := registration.New(b.Config.RootDir, b.PluginHandlers, registration.Options{})
	if err != nil {
		return err
	}
	b.AddComponent(plugins)
	b.Server.Register("/metrics", metrics.Plugins(plugins.CountPlugins))
	return nil
}
