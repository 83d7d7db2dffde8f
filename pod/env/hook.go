package env

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/event"
	"github.com/nodekit/nodekit/internal/poddir"
)

const etcHosts = "/etc/hosts"

// Options configure a [Hook]. The zero value works, without an API server or cluster DNS.
type Options struct {
	// RootDir is the agent's directory. The default is /var/lib/kubelet.
	RootDir string
	// Objects may be nil on a node without an API server.
	Objects Objects
	// Node returns the node as the agent knows it, registered or not. It must not
	// block or return nil. Its allocatable resources stand in for limits that a
	// container lacks. Without it they are zero.
	Node func() *v1.Node

	// ClusterDNS are the IP addresses of the cluster's DNS service.
	ClusterDNS []netip.Addr
	// ClusterDomain is a name such as "cluster.local".
	ClusterDomain string
	// ResolvConf is the path of the node's resolv.conf, which is read for each
	// sandbox. If it is empty, pods inherit nothing from the node.
	ResolvConf string

	// Recorder gets the warnings about pods' DNS settings. It may be nil.
	Recorder nodekit.EventRecorder
}

// Hook gives sandboxes their host name and DNS settings, and containers their
// variables, command line and /etc/hosts.
type Hook struct {
	opts Options
	dns  DNS
	// hostsMu keeps one container from starting while another rewrites its file.
	hostsMu sync.Mutex
}

var (
	_ nodekit.Admitter            = (*Hook)(nil)
	_ nodekit.SandboxConfigurer   = (*Hook)(nil)
	_ nodekit.ContainerConfigurer = (*Hook)(nil)
)

// New returns the hook. It touches nothing until it is given a pod.
func New(opts Options) (*Hook, error) {
	var err error
	if opts.RootDir, err = filepath.Abs(cmp.Or(opts.RootDir, poddir.DefaultRoot)); err != nil {
		return nil, fmt.Errorf("env: Options.RootDir: %w", err)
	}
	if err := checkWords("Options.ClusterDomain", opts.ClusterDomain); err != nil {
		return nil, fmt.Errorf("env: %w", err)
	}
	for i, address := range opts.ClusterDNS {
		if !address.IsValid() {
			return nil, fmt.Errorf("env: Options.ClusterDNS[%d] is not an IP address", i)
		}
	}
	if err := checkWords("Options.ClusterDNS", addressStrings(opts.ClusterDNS)...); err != nil { // A zone can be any text.
		return nil, fmt.Errorf("env: %w", err)
	}
	return &Hook{opts: opts, dns: DNS{ClusterServers: slices.Clone(opts.ClusterDNS), ClusterDomain: opts.ClusterDomain}}, nil
}

// HookName implements [nodekit.Hook].
func (*Hook) HookName() string { return "env" }

// AdmitPod refuses a pod whose fileKeyRef names no emptyDir, or whose names would add
// lines to its hosts file or resolv.conf. It has no other effect.
func (*Hook) AdmitPod(_ context.Context, args nodekit.AdmitArgs) error {
	pod := args.Pod
	if err := cmp.Or(checkFileKeyRefs(pod), checkHostname(pod), checkAliases(pod), checkDNS(pod)); err != nil {
		return &nodekit.RefusalError{Reason: "Unsupported", Message: err.Error()}
	}
	return nil
}

// ConfigureSandbox sets the host name and the DNS settings.
func (h *Hook) ConfigureSandbox(_ context.Context, args nodekit.SandboxArgs) error {
	if err := h.configureSandbox(args.Pod, args.Options); err != nil {
		return &nodekit.WaitError{Reason: "FailedCreatePodSandBox", Err: err}
	}
	return nil
}

func (h *Hook) configureSandbox(pod *v1.Pod, options *nodekit.SandboxOptions) (err error) {
	if !pod.Spec.HostNetwork {
		if options.Hostname, err = Hostname(pod, h.opts.ClusterDomain); err != nil {
			return err
		}
	}
	dns := h.dns
	if pod.Spec.DNSPolicy != v1.DNSNone {
		if dns.Node, err = h.NodeDNS(); err != nil {
			return err
		}
	}
	config, warnings, err := dns.ForPod(pod)
	if err != nil {
		return err
	}
	for _, warning := range warnings {
		event.Pod(h.opts.Recorder, pod).Warningf(warning.Reason, "%s", warning.Message)
	}
	options.DNS = &config
	return nil
}

// NodeDNS reads [Options.ResolvConf], as is done for each sandbox. Without that option it returns nil.
func (h *Hook) NodeDNS() (*nodekit.DNSConfig, error) {
	if h.opts.ResolvConf == "" {
		return nil, nil
	}
	content, err := os.ReadFile(h.opts.ResolvConf)
	if err != nil {
		return nil, fmt.Errorf("resolvConf: %w", err)
	}
	return new(ParseResolvConf(content)), nil
}

// ConfigureContainer adds the container's variables, which win over those of
// earlier hooks, expands its command line and mounts its hosts file.
func (h *Hook) ConfigureContainer(ctx context.Context, args nodekit.ContainerArgs) error {
	err := h.configureProcess(ctx, args)
	if err == nil {
		err = h.mountHosts(args)
	}
	if err != nil {
		return &nodekit.WaitError{Reason: "CreateContainerConfigError", Err: err}
	}
	return nil
}

func (h *Hook) configureProcess(ctx context.Context, args nodekit.ContainerArgs) error {
	inputs := Inputs{Objects: h.opts.Objects, PodIPs: args.PodIPs, HostIPs: args.HostIPs}
	inputs.OpenFile = func(volume, path string) (io.ReadCloser, error) { return h.openInEmptyDir(args.Pod, volume, path) }
	if h.opts.Node != nil {
		inputs.Allocatable = h.opts.Node().Status.Allocatable
	}
	container, options := *args.Container, args.Options
	container.Command, container.Args = options.Command, options.Args
	process, err := Resolve(ctx, args.Pod, &container, inputs)
	if err != nil {
		return err
	}
	if len(process.AwaitingIP) > 0 {
		return fmt.Errorf("env %s: the pod or the node has no IP address yet", strings.Join(process.AwaitingIP, ", "))
	}
	for _, earlier := range options.Env {
		if !slices.ContainsFunc(process.Env, func(own nodekit.EnvVar) bool { return own.Name == earlier.Name }) {
			process.Env = append(process.Env, earlier)
		}
	}
	options.Env, options.Command, options.Args = process.Env, process.Command, process.Args
	return nil
}
