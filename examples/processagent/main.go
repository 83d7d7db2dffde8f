// Processagent is a Kubernetes node whose containers are processes of the user who
// runs it. It needs neither root nor a container runtime.
//
//	processagent -kubeconfig ~/.kube/config -name laptop
//
// All that it adds to nodekit is a [lifecycle.Runtime]. Restarts, init containers,
// sidecars, probes, variables, statuses, events and the Pods API come with the packages.
//
// A container's command is a program of the host, and its image is ignored. Nothing
// is isolated: whoever may create pods in the cluster can run anything as this user.
// Pods share the node's address, and get no volumes or service account token. Output
// goes to <dir>/pods/<uid>/<container>.log.
//
// Processes end with the agent, and start again by their restart policy. If the agent
// is killed outright, their children stay behind.
package main

import (
	"context"
	"flag"
	"log"
	"log/slog"
	"net/netip"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/node/apiclient"
	"github.com/nodekit/nodekit/node/daemon"
	"github.com/nodekit/nodekit/node/events"
	"github.com/nodekit/nodekit/node/heartbeat"
	"github.com/nodekit/nodekit/pod/env"
	"github.com/nodekit/nodekit/pod/lifecycle"
	"github.com/nodekit/nodekit/pod/objects"
	"github.com/nodekit/nodekit/pod/source"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/podwatch"
	"github.com/nodekit/nodekit/prober"
	"github.com/nodekit/nodekit/status"
)

// taint keeps the scheduler from sending pods that expect a container.
var taint = v1.Taint{Key: "example.com/processes", Effect: v1.TaintEffectNoSchedule}

func main() {
	kubeconfig := flag.String("kubeconfig", "", "the `file` with the cluster's address and the node's credentials")
	name := flag.String("name", "processagent", "the node's `name`")
	dir := flag.String("dir", "processagent.d", "the `directory` for pods' files and logs, and the Pods API's socket")
	var ip netip.Addr
	flag.TextVar(&ip, "ip", netip.MustParseAddr("127.0.0.1"), "the `address` of the node and its pods")
	flag.Parse()
	if *kubeconfig == "" {
		log.Fatal("-kubeconfig is required")
	}
	root := must(filepath.Abs(*dir))
	release := must(daemon.Claim(context.Background(), root, daemon.ClaimOptions{}))
	defer release()
	runtime := must(newRuntime(filepath.Join(root, "pods"), ip))

	// The node joins the cluster,
	api := must(apiclient.New(*name, apiclient.Options{Kubeconfig: *kubeconfig}))
	core := must(corev1.NewForConfig(api.Config()))
	recorder := must(events.New(*name, events.Options{API: api.Config()}))
	node := must(heartbeat.New(*name, runtime, heartbeat.Options{
		API: api.Config(), NodeIPs: []netip.Addr{ip}, Taints: []v1.Taint{taint}, Recorder: recorder,
	}))

	// keeps its pods in a store,
	pods := store.New(nodekit.SourceAPI, nodekit.SourceFile)
	sources := must(source.New(*name, pods, source.Options{Client: core}))
	statuses := must(status.New(core, status.Options{Store: pods}))
	watchers := must(podwatch.New(podwatch.Options{Store: pods, Socket: podwatch.SocketPath(root)}))

	// and runs them.
	control := new(lifecycle.Control)
	cache := must(objects.New(core, objects.Options{Wake: control.Wake}))
	variables := must(env.New(env.Options{RootDir: root, Objects: cache, Node: node.Node}))
	probes := must(prober.New(prober.Options{Execer: runtime, Recorder: recorder, OnChange: control.Wake}))
	manager := must(lifecycle.New(pods, runtime, statuses, lifecycle.Options{
		Hooks:   []nodekit.Hook{processesOnly{}, cache, variables},
		Control: control, Prober: probes, Recorder: recorder, HostIPs: node.HostIPs,
	}))

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	parts := []daemon.Part{api, recorder, node, sources, statuses, watchers, cache, probes, manager}
	err := daemon.Run(logr.NewContextWithSlogLogger(ctx, slog.Default()), parts, daemon.RunOptions{})
	stop()
	runtime.killAll()
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
