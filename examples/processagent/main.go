// Processagent is a Kubernetes node whose containers are processes of the user who
// runs it. It needs neither root nor a container runtime.
//
//	processagent -kubeconfig ~/.kube/config -name laptop
//
// All that it adds to package core is a [lifecycle.Runtime]. Restarts, init containers,
// sidecars, probes, variables, volumes, statuses, events and the Pods API come with that.
// So do kubectl logs and exec, given -client-ca and an -ip that the API server can reach.
//
// A container's command is a program of the host, and its image is ignored. Nothing
// is isolated: whoever may create pods in the cluster can run anything as this user.
// Pods share the node's address. Nothing can be mounted either, so the variable
// VOLUME_<NAME> has the path of each volume. Output goes to
// <dir>/processes/<uid>/<container>.log.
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
	"syscall"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/agent/core"
	"github.com/nodekit/nodekit/node/config"
)

// taint keeps the scheduler from sending pods that expect a container.
var taint = v1.Taint{Key: "example.com/processes", Effect: v1.TaintEffectNoSchedule}

func main() {
	var node config.Node
	kubelet := &v1beta1.KubeletConfiguration{RegisterWithTaints: []v1.Taint{taint}, HealthzPort: new(int32(0)), ResolverConfig: new("")}
	flag.StringVar(&node.Kubeconfig, "kubeconfig", "", "the `file` with the cluster's address and the node's credentials")
	flag.StringVar(&node.Name, "name", "processagent", "the node's `name`")
	flag.StringVar(&node.RootDir, "dir", "processagent.d", "the `directory` for pods' files and logs, and the Pods API's socket")
	flag.StringVar(&kubelet.Authentication.X509.ClientCAFile, "client-ca", "", "the CA `file` that vouches for the API server; without it, no port is opened")
	flag.StringVar(&kubelet.TLSCertFile, "tls-cert", "", "the `file` with the port's certificate; by default it is self-signed")
	flag.StringVar(&kubelet.TLSPrivateKeyFile, "tls-key", "", "the `file` with its key")
	port := flag.Int("port", 10250, "the `port` for kubectl logs and exec")
	var ip netip.Addr
	flag.TextVar(&ip, "ip", netip.MustParseAddr("127.0.0.1"), "the `address` of the node and its pods")
	flag.Parse()
	if node.Kubeconfig == "" {
		log.Fatal("-kubeconfig is required")
	}
	node.IPs = []netip.Addr{ip}
	kubelet.Address = ip.String()
	kubelet.Port = int32(*port)
	kubelet.EnableServer = new(kubelet.Authentication.X509.ClientCAFile != "")

	if err := run(kubelet, node); err != nil {
		log.Fatal(err)
	}
}

func run(kubelet *v1beta1.KubeletConfiguration, node config.Node) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	ctx = logr.NewContextWithSlogLogger(ctx, slog.Default())

	cfg, _, err := config.New(kubelet, node)
	if err != nil {
		return err
	}
	runtime, err := newRuntime(cfg.RootDir, node.IPs[0])
	if err != nil {
		return err
	}
	defer runtime.killAll()
	agent, err := core.New(ctx, cfg, nil, runtime, core.Options{Name: "processagent", Hooks: []nodekit.Hook{processesOnly{}}})
	if err != nil {
		return err
	}
	return agent.Run(ctx)
}
