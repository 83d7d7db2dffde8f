package core

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	nodev1 "k8s.io/client-go/kubernetes/typed/node/v1"
	"k8s.io/client-go/rest"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/node/apiclient"
	"github.com/nodekit/nodekit/node/config"
	"github.com/nodekit/nodekit/node/daemon"
	"github.com/nodekit/nodekit/node/events"
	"github.com/nodekit/nodekit/node/explain"
	"github.com/nodekit/nodekit/node/heartbeat"
	"github.com/nodekit/nodekit/node/metrics"
	"github.com/nodekit/nodekit/node/server"
	"github.com/nodekit/nodekit/node/shutdown"
	"github.com/nodekit/nodekit/node/tracing"
	"github.com/nodekit/nodekit/pod/certs"
	"github.com/nodekit/nodekit/pod/env"
	"github.com/nodekit/nodekit/pod/lifecycle"
	"github.com/nodekit/nodekit/pod/objects"
	"github.com/nodekit/nodekit/pod/offline"
	"github.com/nodekit/nodekit/pod/source"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/pod/token"
	"github.com/nodekit/nodekit/pod/volume"
	"github.com/nodekit/nodekit/podwatch"
	"github.com/nodekit/nodekit/prober"
	"github.com/nodekit/nodekit/status"
)

// A Builder holds the parts of a node that has not started. Its fields are finished
// parts, which may be kept and used while the node runs, but not replaced.
//
// Its methods are for one goroutine, until Setup returns. They report no error
// themselves: every mistake comes back from the constructor.
type Builder struct {
	Config *config.Config
	// Pods has every pod of the node, and Control acts on them.
	Pods    *store.Store
	Control *lifecycle.Control
	// Sources fills Pods. Its NewFeed adds a source.
	Sources *source.Source
	// Node keeps the Node object. Its Amend adds to that.
	Node *heartbeat.Heartbeat
	// Shutdown stops the pods before the machine goes down. Its WaitFor adds to that.
	Shutdown *shutdown.Manager
	// Server is the HTTPS port. Its Handle adds a route, its Register a collector, and its
	// AddHealthCheck a check.
	Server *server.Server
	// Metrics is one of the Observers, and has the kubelet's series on /metrics.
	Metrics *metrics.Metrics
	// Observers see every operation. Its Add adds to them.
	Observers *Observers
	// Explainer says why pods are stuck. Hooks need not tell it, but its AddTroubles adds the node's own.
	Explainer *explain.Explainer

	// API and Client have the node's credentials. They are nil without an API server.
	API      *rest.Config
	Client   corev1.CoreV1Interface
	Recorder *events.Recorder

	// Objects has the ConfigMaps, Secrets and Services that pods refer to.
	Objects *objects.Cache
	Tokens  *token.Manager
	// Certificates is nil without an API server.
	Certificates volume.Certificates
	Env          *env.Hook
	Prober       *prober.Manager
	// Offline is nil unless [Options.OfflineRecovery] is set and there is an API server.
	Offline *offline.Cache

	opts       Options
	runtime    lifecycle.Runtime
	apiClient  *apiclient.Client
	statuses   *status.Manager
	hooks      hookList
	components []daemon.Part
	checks     []func(context.Context) error
	starters   []func(context.Context) error
	errs       []error
	built      bool

	tracer        *tracing.Tracer // nil without the setting
	runtimeHealth runtimeHealth
	podManager    *lifecycle.Manager // nil until Build
}

// NewBuilder is the first half of [New], for an assembly with built-in hooks of its
// own. It adds no hook, not even Objects, Env and Shutdown. [Builder.Build] is the second half.
func NewBuilder(cfg *config.Config, api *rest.Config, runtime lifecycle.Runtime, opts Options) (*Builder, error) {
	if cfg == nil || cfg.RootDir == "" || runtime == nil {
		return nil, errors.New("a configuration from package config, and a runtime, are required")
	}
	if err := checkRuntime(runtime); err != nil {
		return nil, fmt.Errorf("the runtime: %w", err)
	}
	opts.Name = cmp.Or(opts.Name, "nodeagent")
	opts.KubeletVersion = cmp.Or(cfg.KubeletVersion, opts.KubeletVersion, DefaultKubeletVersion)
	b := &Builder{Config: cfg, Pods: store.New(), Control: new(lifecycle.Control), opts: opts, runtime: runtime}
	b.Observers = new(Observers)
	b.Observers.Add(opts.Observer)
	b.runtimeHealth.healthy = healthOf(runtime)
	b.Metrics = metrics.New(b.Pods)
	b.Observers.Add(b.Metrics)
	b.addCoreRules()
	b.addCoreChecks()

	if err := b.joinCluster(api); err != nil {
		return nil, err
	}
	steps := []func() error{
		b.addSources, b.addWorkloadParts, b.addStatuses, b.addTracing,
		b.addExplainer, b.addServer, b.addHealthChecks, b.addShutdown,
	}
	for _, add := range steps {
		if err := add(); err != nil {
			return nil, err
		}
	}
	b.serveMetrics()
	return b, nil
}

// AddComponent has something run for as long as the agent does. If its Run returns an
// error, the agent stops with it. A hook that has such a method needs no adding.
func (b *Builder) AddComponent(component daemon.Part) {
	if component == nil {
		b.errs = append(b.errs, errors.New("a component is nil"))
		return
	}
	b.components = append(b.components, component)
}

// OnStart has a function called once the agent has taken its root directory, before
// anything runs. Functions are called in order, and an error keeps the agent from starting.
func (b *Builder) OnStart(start func(ctx context.Context) error) {
	b.starters = append(b.starters, start)
}

// joinCluster keeps the node's credentials, events and Node object. It does not wait
// for the API server, which may be one of this node's pods.
func (b *Builder) joinCluster(api *rest.Config) error {
	cfg := b.Config
	client, err := apiclient.New(cfg.NodeName, apiclient.Options{
		Config:              api,
		Kubeconfig:          cfg.Kubeconfig,
		BootstrapKubeconfig: cfg.BootstrapKubeconfig,
		RotateCertificates:  cfg.RotateCertificates,
		CertDir:             cfg.CertDir,
		QPS:                 float32(*cfg.KubeAPIQPS),
		Burst:               int(cfg.KubeAPIBurst),
		UserAgent:           b.opts.Name + "/" + b.opts.KubeletVersion,
		Meter:               b.Metrics,
	})
	if err != nil {
		return err
	}
	b.apiClient = client
	b.API = client.Config()
	if err := b.addOfflineCache(); err != nil {
		return err
	}
	if b.API != nil {
		core, err := corev1.NewForConfig(b.API)
		if err != nil {
			return err
		}
		b.Client = corev1.New(apiclient.TimeRateLimit(core.RESTClient(), b.Metrics.RateLimitPassed))
	}
	b.Recorder, err = events.New(cfg.NodeName, events.Options{API: b.API, QPS: float32(*cfg.EventRecordQPS), Burst: int(cfg.EventBurst)})
	if err != nil {
		return err
	}
	b.Node, err = heartbeat.New(cfg.NodeName, statusOf(b.runtime), heartbeat.Options{
		API:              b.API,
		SkipRegistration: !*cfg.RegisterNode,

		Labels:                cfg.NodeLabels,
		Taints:                cfg.RegisterWithTaints,
		ProviderID:            cfg.ProviderID,
		ExternalCloudProvider: cfg.ExternalCloudProvider,
		NodeIPs:               cfg.NodeIPs,
		Port:                  cfg.Port,
		PodCIDRs:              cfg.PodCIDRs,
		Version:               b.opts.KubeletVersion,

		MaxPods:     cfg.MaxPods,
		PodsPerCore: cfg.PodsPerCore,
		StorageDir:  cfg.EphemeralStorageDir,
		Capacity:    b.opts.Capacity,
		Reserved:    cfg.Reserved,
		MaxImages:   *cfg.NodeStatusMaxImages,

		UpdateInterval: cfg.NodeStatusUpdateFrequency.Duration,
		ReportInterval: cfg.NodeStatusReportFrequency.Duration,
		LeaseDuration:  time.Duration(cfg.NodeLeaseDurationSeconds) * time.Second,

		Healthy:       b.canServePods,
		OnChange:      b.Control.WakeAll,
		OnUnreachable: client.CloseConnections,
		Recorder:      b.Recorder,
	})
	if err != nil {
		return err
	}
	b.Node.Declare(func(heartbeat.RuntimeStatus) []string { return []string{"RestartAllContainersOnContainerExits"} })
	b.components = append(b.components, client, b.Recorder, b.Node)
	return nil
}

// canServePods returns why the Node must not be Ready, or nil.
func (b *Builder) canServePods() error {
	select {
	case <-b.Server.Listening():
		return b.runtimeHealth.check()
	default:
		return errors.New("the node's port is not open yet")
	}
}

// addSources fills the store from the API server and the manifests.
func (b *Builder) addSources() (err error) {
	cfg := b.Config
	options := source.Options{
		Client:         b.Client,
		ManifestPath:   cfg.StaticPodPath,
		RescanInterval: cfg.FileCheckFrequency.Duration,
		RootDir:        cfg.RootDir,
		Recorder:       b.Recorder,

		ManifestURL:       cfg.StaticPodURL,
		ManifestURLHeader: cfg.StaticPodURLHeader,
		PollInterval:      cfg.HTTPCheckFrequency.Duration,
	}
	if lister, ok := b.runtime.(SourceLister); ok {
		options.RunningUIDs = lister.RunningUIDs
	}
	if finder, ok := b.runtime.(StaticPodFinder); ok {
		options.Takeover = &source.Takeover{RunningUID: finder.RunningStaticUID, Supported: b.hooks.check}
		if inspector, ok := b.runtime.(PodInspector); ok {
			options.Takeover.Inspect = inspector.InspectPod
		}
	}
	b.Sources, err = source.New(cfg.NodeName, b.Pods, options)
	b.components = append(b.components, b.Sources)
	return err
}

// addWorkloadParts makes what gives pods their objects, tokens, certificates, variables and probes.
func (b *Builder) addWorkloadParts() (err error) {
	cfg := b.Config
	var classes nodev1.RuntimeClassesGetter
	if b.API != nil {
		if classes, err = nodev1.NewForConfig(b.API); err != nil {
			return err
		}
		if b.Certificates, err = certs.New(b.API, b.Node.Node, certs.Options{Wake: b.Control.Wake, Recorder: b.Recorder}); err != nil {
			return err
		}
	}
	if b.Offline != nil {
		b.Certificates = b.Offline.Certificates(b.Certificates)
	}
	if b.Objects, err = objects.New(b.Client, objects.Options{RuntimeClasses: classes, Wake: b.Control.Wake}); err != nil {
		return err
	}
	if b.Tokens, err = token.New(b.Client, token.Options{}); err != nil {
		return err
	}
	b.Env, err = env.New(env.Options{
		RootDir:       cfg.RootDir,
		Objects:       b.Objects,
		Node:          b.Node.Node,
		ClusterDNS:    cfg.ClusterDNSAddrs,
		ClusterDomain: cfg.ClusterDomain,
		ResolvConf:    *cfg.ResolverConfig,
		Recorder:      b.Recorder,
	})
	if err != nil {
		return err
	}
	execer, _ := b.runtime.(nodekit.Execer)
	b.Prober, err = prober.New(prober.Options{
		Execer:             execer,
		IgnoreExecTimeouts: !cfg.Enabled("ExecProbeTimeout"),
		Recorder:           b.Recorder,
		OnChange:           b.Control.Sync,
	})
	b.components = append(b.components, b.Tokens, b.Prober)
	return err
}

// addStatuses publishes pods' statuses, to the API server and on the Pods API.
func (b *Builder) addStatuses() (err error) {
	if b.statuses, err = status.New(b.Client, status.Options{Store: b.Pods, OnWrite: b.Metrics.StatusWritten}); err != nil {
		return err
	}
	b.components = append(b.components, b.statuses)
	if b.opts.NoLocalSockets {
		return nil
	}
	watchers, err := podwatch.New(podwatch.Options{Store: b.knownPods(), Socket: podwatch.SocketPath(b.Config.RootDir)})
	b.components = append(b.components, watchers)
	return err
}

// addServer serves kubectl and monitoring.
func (b *Builder) addServer() (err error) {
	cfg := b.Config
	options := server.Options{Config: &cfg.KubeletConfiguration, API: b.API, Node: b.Node.Node, CertDir: cfg.CertDir, Exec: execOf(b.runtime)}
	options.Logs, _ = b.runtime.(server.LogReader)
	options.CRI, _ = b.runtime.(server.StreamingRuntime)
	options.RunningPods, _ = b.runtime.(server.RunningPodLister)
	if cfg.Enabled("ContainerCheckpoint") {
		options.Checkpointer, _ = b.runtime.(server.Checkpointer)
	}
	options.Explain = b.Explainer
	options.NodeLogDir = "/var/log"
	options.NoLogQuery = !cfg.Enabled("NodeLogQuery")
	options.Healthy = b.checkSyncLoop
	options.Log = b.opts.Log
	if cfg.Enabled("ComponentStatusz") {
		options.Version = b.opts.KubeletVersion
	}
	options.Flags = cfg.Flags
	if b.tracer != nil {
		options.Middleware = b.tracer.Handler
	}
	b.Server, err = server.New(cfg.NodeName, b.Pods, options)
	b.components = append(b.components, b.Server)
	return err
}
