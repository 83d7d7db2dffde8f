package agent

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"time"

	"k8s.io/client-go/rest"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/agent/core"
	"github.com/nodekit/nodekit/cpumanager"
	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/node/config"
	"github.com/nodekit/nodekit/node/server"
	"github.com/nodekit/nodekit/pod/offline"
)

// Options configure an [Agent]. The zero value is the reference agent.
type Options struct {
	// Hooks take part in each pod's life, in this order, after the built-in ones.
	Hooks []nodekit.Hook
	// Setup is called when the built-in parts and the Hooks are in place, and nothing runs yet.
	Setup func(ctx context.Context, b *Builder) error
	// CPUPolicy is given the policy that the configuration names, and returns the one to use.
	CPUPolicy func(configured cpumanager.Policy) cpumanager.Policy
	// Observer sees every step of a pod's life, every call of a hook, and every CRI call.
	Observer nodekit.Observer
	// Log is the log behind the context's logger, for PUT /debug/flags/v and the health
	// check "log". Package node/logging has one, and [Main] sets it.
	Log server.Log

	// Contention measures with eBPF which containers are starved, and by whom.
	Contention bool
	// OfflineRecovery keeps pods and what they use on disk, Secrets too, and runs them after a
	// reboot without the API server. OfflineCipher, if set, encrypts that. See package pod/offline.
	OfflineRecovery bool
	OfflineCipher   offline.Cipher
	// Unprivileged leaves the host alone: the agent makes no cgroups for pods, mounts
	// nothing, and changes no kernel setting or firewall. It is for tests without root.
	Unprivileged bool
	// NoLocalSockets leaves out the Pods API, the pod resources API, the explain command's
	// socket and the registration of plugins. With Dial, it lets an agent run under testing/synctest.
	NoLocalSockets bool
	// DevicePluginDir is where device plugins register. The default is the kubelet's
	// /var/lib/kubelet/device-plugins or, if Unprivileged, device-plugins in the root directory.
	DevicePluginDir string
	// Dial connects to the container runtime, CSI drivers and device plugins, in place of [net.Dialer].
	Dial func(ctx context.Context, network, address string) (net.Conn, error)

	// Vendor has a distribution's own feature gates and node labels, and gives its own flags
	// their effect. It is for [Main]. With [New], the configuration has had it: see [config.Node].
	Vendor config.Vendor

	// Name and Version are the program's, for --version and the user agent. The defaults
	// are "nodeagent" and the main module's version.
	Name, Version string
	// KubeletVersion is what the Node claims to be. kubeadm refuses a minor version newer
	// than its own. The default is [core.DefaultKubeletVersion]. --version=vX.Y.Z overrides it.
	KubeletVersion string
}

// An Agent is a node on a CRI runtime. It is safe for concurrent use.
type Agent struct {
	node  *core.Agent
	parts *Builder
	ran   atomic.Bool
}

// New waits for the container runtime, which says how cgroups are made, and returns a
// node. It starts nothing and writes nothing.
//
// If api is nil, the configuration's kubeconfig is used. With neither, the node runs only
// static pods and those of added sources.
func New(ctx context.Context, cfg *config.Config, api *rest.Config, opts Options) (*Agent, error) {
	if cfg == nil || cfg.RootDir == "" {
		return nil, errors.New("a configuration from package config is required")
	}
	b := &Builder{opts: opts}
	b.criObservers.Add(opts.Observer)
	cri, err := criclient.New(cfg.ContainerRuntimeEndpoint, criclient.Options{
		ImageEndpoint:  cfg.ImageServiceEndpoint,
		RequestTimeout: cfg.RuntimeRequestTimeout.Duration,
		Observer:       &b.criObservers,
		// Metrics is made later, but before anything follows events.
		OnEvent: func(delay time.Duration) { b.Metrics.EventArrived(delay) },
		Dial:    opts.Dial,
	})
	if err != nil {
		return nil, err
	}
	b.CRI = cri
	node, err := b.assemble(ctx, cfg, api)
	if err != nil {
		return nil, errors.Join(err, cri.Close())
	}
	return &Agent{node: node, parts: b}, nil
}

// Run runs the node until ctx ends. It then returns nil, and leaves the pods running for
// the next agent. It can be called once. See [core.Agent.Run] for the order of stopping.
func (a *Agent) Run(ctx context.Context) error {
	if a.ran.Swap(true) {
		return errors.New("an agent can run only once")
	}
	return errors.Join(a.node.Run(ctx), a.Close())
}

// WaitUntilReady returns once the ports are open and the Node is Ready, on the API server
// if there is one. If Run ends first, so does the wait, with Run's error if it had one.
func (a *Agent) WaitUntilReady(ctx context.Context) error { return a.node.WaitUntilReady(ctx) }

// Healthy returns why the agent should be restarted, or nil. See [core.Agent.Healthy].
func (a *Agent) Healthy() error { return a.node.Healthy() }

// ShutDown stops the pods of a running agent, and returns when the machine may go down. It
// is for a host without systemd. See [core.Agent.ShutDown].
func (a *Agent) ShutDown(ctx context.Context) error { return a.node.ShutDown(ctx) }

// Resume cancels a shutdown, and opens the node to pods again.
func (a *Agent) Resume() { a.node.Resume() }

// Close releases an agent that will not be run.
func (a *Agent) Close() error { return a.parts.CRI.Close() }
