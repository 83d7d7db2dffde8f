// Embedded runs a node beside other work in one process, as a distribution such as k3s
// does. The program has its own flags, signals and settings, and the agent has none.
//
//	embedded -kubeconfig node.kubeconfig -name node-1
//
// The other work here is a small web server, which lists the node's pods once it is ready.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/go-logr/logr"
	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/agent"
	"github.com/nodekit/nodekit/node/config"
	"github.com/nodekit/nodekit/pod/store"
)

var (
	kubeconfig = flag.String("kubeconfig", "", "the `file` with the cluster's address and the node's credentials")
	name       = flag.String("name", "", "the node's `name`, if not the host's")
	dir        = flag.String("dir", "/var/lib/embedded", "the `directory` for volumes, logs and state")
	endpoint   = flag.String("runtime", "/run/containerd/containerd.sock", "the container runtime's `socket`")
	cgroupRoot = flag.String("cgroup-root", "/", "the `cgroup` that holds the pods")
	listen     = flag.String("listen", "127.0.0.1:8080", "the `address` of the list of pods")
)

func main() {
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(logr.NewContextWithSlogLogger(ctx, slog.Default()))
	stop()
	if err != nil && !errors.Is(err, context.Canceled) {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	api, err := clientcmd.BuildConfigFromFlags("", *kubeconfig)
	if err != nil {
		return err
	}
	cfg, _, err := config.New(&v1beta1.KubeletConfiguration{
		ContainerRuntimeEndpoint: *endpoint,
		CgroupRoot:               *cgroupRoot,
		PodLogsDir:               *dir + "/logs",
		FailSwapOn:               new(false),
	}, config.Node{Name: *name, RootDir: *dir})
	if err != nil {
		return err
	}

	var pods *store.Store
	node, err := agent.New(ctx, cfg, api, agent.Options{Name: "embedded", Setup: func(_ context.Context, b *agent.Builder) error {
		pods = b.Pods
		b.Node.Amend(func(node *v1.Node) { node.Labels["example.com/distribution"] = "embedded" })
		return nil
	}})
	if err != nil {
		return err
	}

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return node.Run(ctx) })
	group.Go(func() error {
		if err := node.WaitUntilReady(ctx); err != nil {
			return err
		}
		return servePods(ctx, pods)
	})
	return group.Wait()
}

// servePods is the program's other work.
func servePods(ctx context.Context, pods *store.Store) error {
	server := &http.Server{Addr: *listen, ReadHeaderTimeout: time.Minute}
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/plain")
		for snapshot := range pods.All() {
			if snapshot.Status != nil {
				fmt.Fprintf(w, "%s/%s %s\n", snapshot.Pod.Namespace, snapshot.Pod.Name, snapshot.Status.Phase)
			}
		}
	})
	defer context.AfterFunc(ctx, func() { server.Close() })()
	if err := server.ListenAndServe(); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
