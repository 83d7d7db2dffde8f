// Vendoragent is a vendor's small kubelet, with its own admission hook and CPU policy.
// It takes the kubelet's flags, and leaves out what the vendor has no use for:
// static pods, devices, eviction and statistics.
package main

import (
	"context"
	"log"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/go-logr/logr"
	"github.com/spf13/pflag"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/cpumanager"
	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/node/apiclient"
	"github.com/nodekit/nodekit/node/cgroup"
	"github.com/nodekit/nodekit/node/config"
	"github.com/nodekit/nodekit/node/daemon"
	"github.com/nodekit/nodekit/node/heartbeat"
	"github.com/nodekit/nodekit/node/heartbeat/cristatus"
	"github.com/nodekit/nodekit/node/server"
	"github.com/nodekit/nodekit/pod/compat"
	"github.com/nodekit/nodekit/pod/criruntime"
	"github.com/nodekit/nodekit/pod/env"
	"github.com/nodekit/nodekit/pod/image"
	"github.com/nodekit/nodekit/pod/lifecycle"
	"github.com/nodekit/nodekit/pod/objects"
	"github.com/nodekit/nodekit/pod/source"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/pod/token"
	"github.com/nodekit/nodekit/pod/volume"
	"github.com/nodekit/nodekit/prober"
	"github.com/nodekit/nodekit/status"
)

func main() {
	flags := config.AddFlags(pflag.CommandLine)
	pflag.Parse()
	cfg, _, err := flags.Load()
	check(err)
	ctx, stop := signal.NotifyContext(logr.NewContextWithSlogLogger(context.Background(), slog.Default()), os.Interrupt, syscall.SIGTERM)
	defer stop()

	cri := must(criclient.New(cfg.ContainerRuntimeEndpoint, criclient.Options{}))
	check(cri.WaitUntilUp(ctx))
	runtime := must(criruntime.New(cri, criruntime.Options{RootDir: cfg.RootDir, PodLogsDir: cfg.PodLogsDir}))
	control := new(lifecycle.Control)

	api := must(apiclient.New(cfg.NodeName, apiclient.Options{Kubeconfig: cfg.Kubeconfig}))
	core := must(corev1.NewForConfig(api.Config()))
	node := must(heartbeat.New(cfg.NodeName, cristatus.Runtime(cri), heartbeat.Options{
		API: api.Config(), NodeIPs: cfg.NodeIPs, Port: cfg.Port, OnChange: control.WakeAll,
	}))
	pods := store.New(nodekit.SourceAPI, nodekit.SourceFile)
	sources := must(source.New(cfg.NodeName, pods, source.Options{Client: core}))
	statuses := must(status.New(core, status.Options{Store: pods}))
	https := must(server.New(cfg.NodeName, pods, server.Options{Config: &cfg.KubeletConfiguration, API: api.Config(), CRI: cri}))

	cache := must(objects.New(core, objects.Options{Wake: control.Wake}))
	tokens := must(token.New(core, token.Options{}))
	images := must(image.New(cfg.NodeName, cri, image.Options{Secrets: cache}))
	variables := must(env.New(env.Options{RootDir: cfg.RootDir, Objects: cache, Node: node.Node}))
	volumes := must(volume.New(volume.Options{RootDir: cfg.RootDir, Objects: cache, Tokens: tokens, Node: node.Node}))
	cgroups := must(cgroup.New(node.Node().Status.Capacity, cgroup.Options{Root: cfg.CgroupRoot}))
	check(cgroups.Setup(ctx))
	guard := must(compat.New(compat.Options{}))
	probes := must(prober.New(prober.Options{Execer: runtime, OnChange: control.Wake}))

	cpus := must(cpumanager.New(byAnnotation{}, runtime, cpumanager.Options{RootDir: cfg.RootDir}))
	manager := must(lifecycle.New(pods, runtime, statuses, lifecycle.Options{
		Hooks:   []nodekit.Hook{ownedOnly{}, runtime, cache, images, variables, volumes, cgroups, cpus, guard},
		Control: control, Prober: probes, HostIPs: node.HostIPs, NetworkReady: node.NetworkReady,
	}))

	check(daemon.Run(ctx, []daemon.Part{
		api, node, sources, statuses, https, cache, tokens, images, volumes, cgroups, probes, cpus, manager,
	}, daemon.RunOptions{}))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
