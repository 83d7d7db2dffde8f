package main

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/cpumanager"
	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/draplugin/claims"
	"github.com/nodekit/nodekit/node/apiclient"
	"github.com/nodekit/nodekit/node/cgroup"
	"github.com/nodekit/nodekit/node/config"
	"github.com/nodekit/nodekit/node/daemon"
	"github.com/nodekit/nodekit/node/events"
	"github.com/nodekit/nodekit/node/heartbeat"
	"github.com/nodekit/nodekit/node/heartbeat/cristatus"
	"github.com/nodekit/nodekit/node/stats"
	"github.com/nodekit/nodekit/pod/compat"
	"github.com/nodekit/nodekit/pod/criruntime"
	"github.com/nodekit/nodekit/pod/image"
	"github.com/nodekit/nodekit/pod/lifecycle"
	"github.com/nodekit/nodekit/pod/source"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/prober"
)

// agent holds what one step of the assembly makes for later ones.
type agent struct {
	cfg *config.Config

	// api and core are nil on a node without a control plane.
	api      *rest.Config
	core     corev1.CoreV1Interface
	recorder *events.Recorder

	cri          *criclient.Client
	cgroupDriver criclient.CgroupDriver
	runtime      *criruntime.Runtime

	pods    *store.Store
	sources *source.Source
	control *lifecycle.Control
	node    *heartbeat.Heartbeat
	probes  *prober.Manager
	stats   *stats.Provider
	images  *image.Manager
	claims  *claims.Manager
	guard   *compat.Guard
	cpus    *cpumanager.Manager
	cgroups *cgroup.Manager

	// hooks take part in each pod's life, in this order. parts run until the agent stops.
	hooks []nodekit.Hook
	parts []daemon.Part
	// metrics are served at /metrics.
	metrics []prometheus.Collector
}

// assemble makes every part. It starts none, and writes nothing.
func (a *agent) assemble(ctx context.Context) {
	a.pods = store.New(nodekit.SourceAPI, nodekit.SourceFile)
	a.control = new(lifecycle.Control)

	// What the node talks to.
	a.connectRuntime(ctx)
	a.connectCluster()

	// What each pod needs, and where pods come from.
	a.addWorkloadHooks()
	a.addSources()

	// The node's resources.
	a.addCgroups()
	a.addDevices()
	a.addCPUManager()
	a.addMemoryQoS(ctx)
	a.addAllocation()
	a.addStats()
	a.addEviction()

	// What runs the pods, and shows them.
	a.addLifecycle()
	a.addContention(ctx)
	a.addServers()
}

// connectRuntime waits for the container runtime.
func (a *agent) connectRuntime(ctx context.Context) {
	cfg := a.cfg
	a.cri = must(criclient.New(cfg.ContainerRuntimeEndpoint, criclient.Options{
		ImageEndpoint: cfg.ImageServiceEndpoint, RequestTimeout: cfg.RuntimeRequestTimeout.Duration,
	}))
	exitOn(a.cri.WaitUntilUp(ctx))
	a.cgroupDriver = must(a.cri.CgroupDriver(ctx, criclient.CgroupDriver(cfg.CgroupDriver)))
	a.runtime = must(criruntime.New(a.cri, criruntime.Options{
		RootDir: cfg.RootDir, PodLogsDir: cfg.PodLogsDir,
		SeccompDefault: *cfg.SeccompDefault, AllowedUnsafeSysctls: cfg.AllowedUnsafeSysctls,
	}))
}

// connectCluster keeps the node's credentials, events and Node object. It does not
// wait for the API server, which may be one of this node's pods.
func (a *agent) connectCluster() {
	cfg := a.cfg
	client := must(apiclient.New(cfg.NodeName, apiclient.Options{
		Kubeconfig: cfg.Kubeconfig, BootstrapKubeconfig: cfg.BootstrapKubeconfig,
		RotateCertificates: cfg.RotateCertificates, CertDir: cfg.CertDir,
		QPS: float32(*cfg.KubeAPIQPS), Burst: int(cfg.KubeAPIBurst), UserAgent: "nodeagent/" + kubeletVersion,
	}))
	if a.api = client.Config(); a.api != nil {
		a.core = must(corev1.NewForConfig(a.api))
	}
	a.recorder = must(events.New(cfg.NodeName, events.Options{
		API: a.api, QPS: float32(*cfg.EventRecordQPS), Burst: int(cfg.EventBurst),
	}))
	a.node = must(heartbeat.New(cfg.NodeName, cristatus.Runtime(a.cri), heartbeat.Options{
		API: a.api, OnUnreachable: client.CloseConnections, SkipRegistration: !*cfg.RegisterNode,
		Labels: cfg.NodeLabels, Taints: cfg.RegisterWithTaints,
		ProviderID: cfg.ProviderID, ExternalCloudProvider: cfg.ExternalCloudProvider,
		NodeIPs: cfg.NodeIPs, Port: cfg.Port, PodCIDRs: cfg.PodCIDRs, Version: kubeletVersion,
		MaxPods: cfg.MaxPods, PodsPerCore: cfg.PodsPerCore, MaxImages: *cfg.NodeStatusMaxImages,
		StorageDir: cfg.EphemeralStorageDir, Reserved: cfg.Reserved, Unavailable: compat.DevicePluginResources(compat.KubeletDeviceCheckpoint),
		UpdateInterval: cfg.NodeStatusUpdateFrequency.Duration, ReportInterval: cfg.NodeStatusReportFrequency.Duration,
		LeaseDuration: time.Duration(cfg.NodeLeaseDurationSeconds) * time.Second,
		Healthy:       a.runtime.Healthy, OnChange: a.control.WakeAll, Recorder: a.recorder,
	}))
	a.parts = append(a.parts, client, a.recorder, a.node)
}
