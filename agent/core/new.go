package core

import (
	"context"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/node/config"
	"github.com/nodekit/nodekit/node/daemon"
	"github.com/nodekit/nodekit/node/metrics"
	"github.com/nodekit/nodekit/node/server"
	"github.com/nodekit/nodekit/pod/allocation"
	"github.com/nodekit/nodekit/pod/compat"
	"github.com/nodekit/nodekit/pod/lifecycle"
	"github.com/nodekit/nodekit/pod/offline"
	"github.com/nodekit/nodekit/pod/volume"
)

// DefaultKubeletVersion is the version that a node claims unless it is told another.
const DefaultKubeletVersion = "v1.34.3+nodekit"

// Options configure an [Agent]. The zero value works.
type Options struct {
	// Hooks are added as by [Builder.AddHook].
	Hooks []nodekit.Hook
	// Setup is called when the built-in parts and the Hooks are in place, and nothing runs yet.
	Setup func(ctx context.Context, b *Builder) error
	// Observer sees every step of a pod's life, and every call of a hook.
	Observer nodekit.Observer
	// Log is the log behind the context's logger, for PUT /debug/flags/v and the health
	// check "log". Package node/logging has one.
	Log server.Log

	// Name is the agent's, in its user agent. The default is "nodeagent".
	Name string
	// KubeletVersion is what the Node claims to be, unless the configuration says.
	KubeletVersion string

	// Capacity is laid over what is measured on this host.
	Capacity v1.ResourceList
	// OfflineRecovery keeps pods and what they use on disk, Secrets too, and runs them after a
	// reboot without the API server. OfflineCipher, if set, encrypts that. See package pod/offline.
	OfflineRecovery bool
	OfflineCipher   offline.Cipher
	// NoLocalSockets leaves out the Pods API, and the socket of package explain.
	NoLocalSockets bool
	// NoLogind leaves systemd-logind alone, whatever shutdown periods are configured.
	NoLogind bool
	// Claim says what else to do to the host when the root directory is taken.
	Claim daemon.ClaimOptions
}

// New returns a node that runs its pods on the runtime. It starts nothing and writes nothing.
//
// If api is nil, the configuration's kubeconfig is used. With neither, the node runs
// only static pods and those of added sources.
func New(ctx context.Context, cfg *config.Config, api *rest.Config, runtime lifecycle.Runtime, opts Options) (*Agent, error) {
	b, err := NewBuilder(cfg, api, runtime, opts)
	if err != nil {
		return nil, err
	}
	updater, _ := runtime.(nodekit.ContainerUpdater)
	admission, err := allocation.New(b.Node.Node, b.Control, allocation.Options{Containers: updater, RootDir: cfg.RootDir, Recorder: b.Recorder})
	if err != nil {
		return nil, err
	}
	volumes, err := volume.New(volume.Options{
		RootDir: cfg.RootDir, Objects: b.Objects, Tokens: b.Tokens, Certificates: b.Certificates,
		Node: b.Node.Node, Recorder: b.Recorder, NoMounts: true,
	})
	if err != nil {
		return nil, err
	}
	guard, err := compat.New(compat.Options{Vetters: b.Vetters(EnvHook, VolumeHook), Recorder: b.Recorder})
	if err != nil {
		return nil, err
	}

	b.Server.Register("/metrics", metrics.Volumes(volumes.CountVolumes))

	b.AddHook(admission)
	if hook, ok := runtime.(nodekit.Hook); ok {
		b.AddHook(hook)
	}
	b.AddHook(b.Objects)
	b.AddHook(b.Env)
	b.AddHook(volumes)
	b.AddHook(b.Shutdown)
	b.AddHook(guard)
	return b.Build(ctx)
}
