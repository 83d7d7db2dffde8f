package main

import (
	nodev1 "k8s.io/client-go/kubernetes/typed/node/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/compat"
	"github.com/nodekit/nodekit/pod/env"
	"github.com/nodekit/nodekit/pod/lifecycle"
	"github.com/nodekit/nodekit/pod/objects"
	"github.com/nodekit/nodekit/pod/source"
	"github.com/nodekit/nodekit/pod/token"
	"github.com/nodekit/nodekit/pod/volume"
	"github.com/nodekit/nodekit/podwatch"
	"github.com/nodekit/nodekit/status"
)

// addSources fills the store from the API server and the manifests.
func (a *agent) addSources() {
	a.sources = must(source.New(a.cfg.NodeName, a.pods, source.Options{
		Client: a.core, ManifestPath: a.cfg.StaticPodPath, RescanInterval: a.cfg.FileCheckFrequency.Duration,
		RootDir: a.cfg.RootDir, Recorder: a.recorder,
		Takeover: &source.Takeover{RunningUID: a.runtime.RunningStaticUID, Supported: a.guard.Check},
	}))
	a.parts = append(a.parts, a.sources)
}

// addWorkloadHooks gives pods their images, environment and volumes.
func (a *agent) addWorkloadHooks() {
	cfg := a.cfg
	var classes nodev1.RuntimeClassesGetter
	if a.api != nil {
		classes = must(nodev1.NewForConfig(a.api))
	}
	cache := must(objects.New(a.core, objects.Options{RuntimeClasses: classes, Wake: a.control.Wake}))
	tokens := must(token.New(a.core, token.Options{}))
	a.addImages(cache)
	environment := must(env.New(env.Options{
		RootDir: cfg.RootDir, Objects: cache, Node: a.node.Node, Recorder: a.recorder,
		ClusterDNS: cfg.ClusterDNSAddrs, ClusterDomain: cfg.ClusterDomain, ResolvConf: *cfg.ResolverConfig,
	}))
	volumes := must(volume.New(volume.Options{
		RootDir: cfg.RootDir, Objects: cache, Tokens: tokens, Client: a.core, Images: a.images,
		Node: a.node.Node, Recorder: a.recorder,
	}))
	a.guard = must(compat.New(compat.Options{
		Vetters: []nodekit.Admitter{a.runtime, environment, volumes}, DeviceCheckpoint: compat.KubeletDeviceCheckpoint,
		ResourceClaims: true, Recorder: a.recorder,
	}))
	a.hooks = append(a.hooks, a.runtime, cache, a.images, environment, volumes)
	a.parts = append(a.parts, cache, tokens, a.images, volumes)
}

// addLifecycle runs the store's pods with all the hooks, and publishes their statuses.
func (a *agent) addLifecycle() {
	a.addProber()
	watchers := must(podwatch.New(podwatch.Options{Store: a.pods, Socket: podwatch.SocketPath(a.cfg.RootDir)}))
	statuses := must(status.New(a.core, status.Options{Store: a.pods}))
	manager := must(lifecycle.New(a.pods, a.runtime, statuses, lifecycle.Options{
		Hooks: append(a.hooks, a.guard), Control: a.control, Prober: a.probes, Recorder: a.recorder,
		HostIPs: a.node.HostIPs, NetworkReady: a.node.NetworkReady, RootDir: a.cfg.RootDir,
		CrashBackOff: lifecycle.CrashBackOff{Initial: a.cfg.InitialRestartBackOff, Max: a.cfg.MaxRestartBackOff},
	}))
	a.parts = append(a.parts, a.probes, watchers, statuses, manager)
}
