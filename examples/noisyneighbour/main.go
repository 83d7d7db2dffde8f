// Command noisyneighbour shows a live table of the containers that wait for a CPU, and
// of the pods that make them. It asks only the container runtime and the kernel, so it
// works beside any kubelet. Run it as root.
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/node/contention"
)

const clearScreen = "\x1b[H\x1b[2J"

func main() {
	endpoint := flag.String("container-runtime-endpoint", "unix:///run/containerd/containerd.sock", "address of the container runtime")
	interval := flag.Duration("interval", 2*time.Second, "time that each table covers")
	once := flag.Bool("once", false, "print one table and exit")
	flag.Parse()
	if flag.NArg() > 0 || *interval <= 0 {
		fmt.Fprintln(os.Stderr, "noisyneighbour: it takes no arguments, and -interval must be positive")
		os.Exit(2)
	}

	separator := "\n"
	if info, err := os.Stdout.Stat(); *once {
		separator = ""
	} else if err == nil && info.Mode()&fs.ModeCharDevice != 0 {
		separator = clearScreen
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := run(ctx, *endpoint, *interval, os.Stdout, separator, *once); err != nil && ctx.Err() == nil {
		fmt.Fprintln(os.Stderr, "noisyneighbour:", err)
		os.Exit(1)
	}
}

// run writes the separator and a table after each interval.
func run(ctx context.Context, endpoint string, interval time.Duration, out io.Writer, separator string, once bool) error {
	cri, err := criclient.New(endpoint, criclient.Options{})
	if err != nil {
		return err
	}
	defer cri.Close()
	monitor, err := contention.New(contention.Options{})
	if err != nil {
		return err
	}

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return monitor.Run(ctx) })
	group.Go(func() (err error) {
		defer cancel()
		var pods map[types.UID]*v1.Pod
		var earlier []contention.Stats
		for {
			if pods, err = refresh(ctx, cri, monitor, pods); err != nil {
				return err
			}
			select {
			case <-ctx.Done():
				return nil
			case <-time.After(interval):
			}
			stats, err := monitor.Stats()
			if err != nil {
				return err
			}
			if _, err := io.WriteString(out, separator+table(earlier, stats)); err != nil || once {
				return err
			}
			earlier = stats
		}
	})
	return group.Wait()
}

// refresh tells the monitor of the pods that have a running container, and returns them.
func refresh(ctx context.Context, cri *criclient.Client, monitor *contention.Monitor, known map[types.UID]*v1.Pod) (map[types.UID]*v1.Pod, error) {
	pods := map[types.UID]*v1.Pod{}
	running := &runtimeapi.ContainerFilter{State: &runtimeapi.ContainerStateValue{State: runtimeapi.ContainerState_CONTAINER_RUNNING}}
	for c, err := range cri.Containers(ctx, running) {
		if err != nil {
			return nil, fmt.Errorf("listing containers: %w", err)
		}
		uid := types.UID(c.Labels[kubelettypes.KubernetesPodUIDLabel])
		if uid == "" {
			continue // It is in no pod, and counts as the system.
		}
		if pods[uid] == nil {
			pods[uid] = &v1.Pod{ObjectMeta: metav1.ObjectMeta{
				UID: uid, Namespace: c.Labels[kubelettypes.KubernetesPodNamespaceLabel], Name: c.Labels[kubelettypes.KubernetesPodNameLabel],
			}}
		}
		pods[uid].Status.ContainerStatuses = append(pods[uid].Status.ContainerStatuses, v1.ContainerStatus{
			Name: c.GetMetadata().GetName(), ContainerID: "cri://" + c.Id, State: v1.ContainerState{Running: &v1.ContainerStateRunning{}},
		})
	}
	for _, pod := range pods {
		monitor.SetPod(pod, nil)
	}
	for uid := range known {
		if pods[uid] == nil {
			monitor.RemovePod(uid)
		}
	}
	return pods, nil
}
