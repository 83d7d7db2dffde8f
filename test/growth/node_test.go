//go:build e2e

package growth

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/watch"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// node is an agent on the fake runtime, and the client that gives it pods.
type node struct {
	*testbed.Node
	t       testing.TB
	runtime *critest.Runtime
	probe   *v1.Probe
	pods    corev1.PodInterface
	changes <-chan watch.Event

	created   int
	creations sync.WaitGroup
}

func newNode(t testing.TB, cluster *testbed.Cluster, configure func(*kubeletconfig.KubeletConfiguration), flags ...string) *node {
	n := &node{
		t: t, runtime: critest.Start(critest.Options{Images: []string{testbed.BusyboxImage}}),
		probe: serveProbes(t), pods: cluster.Client.CoreV1().Pods(cluster.Namespace(t)),
	}
	t.Cleanup(n.runtime.Close)
	critest.After(n.runtime, createLog)

	n.Node = cluster.AddNode(t, testbed.NodeOptions{Stopped: true, Flags: flags})
	n.Runtime.Stop(t)
	endpoint, err := n.runtime.Listen("unix", filepath.Join(filepath.Dir(n.RootDir), "critest.sock"))
	check.Must(t, err)
	n.Configure(t, func(c *kubeletconfig.KubeletConfiguration) {
		c.ContainerRuntimeEndpoint, c.ClusterDNS = endpoint, []string{"10.96.0.10"}
		configure(c)
	})
	n.StartAgent(t)
	since := n.WaitReady(t).ResourceVersion

	// The API server ends a watch whose reader falls behind.
	watcher, err := watchtools.NewRetryWatcherWithContext(t.Context(), since, &cache.ListWatch{WatchFuncWithContext: n.pods.Watch})
	check.Must(t, err)
	t.Cleanup(watcher.Stop)
	t.Cleanup(n.creations.Wait)
	n.changes = watcher.ResultChan()
	return n
}

// createLog does what a real runtime would. The agent asks again and again for a log that is missing.
func createLog(_ context.Context, r *runtimeapi.CreateContainerRequest) error {
	path := filepath.Join(r.SandboxConfig.LogDirectory, r.Config.LogPath)
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, nil, 0o640)
}

// serveProbes returns a probe that passes. The test answers it, since no pod has a process.
func serveProbes(t testing.TB) *v1.Probe {
	listener := testbed.Listen(t)
	go http.Serve(listener, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})) //nolint:errcheck // It ends with the listener.
	address := listener.Addr().(*net.TCPAddr)
	return &v1.Probe{
		ProbeHandler:   v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Host: address.IP.String(), Port: intstr.FromInt(address.Port)}},
		TimeoutSeconds: int32(testbed.Patience.Seconds()),
	}
}

// newPod returns a Burstable pod with two probes, to which the API server adds a token volume.
func (n *node) newPod() *v1.Pod {
	container := testbed.Sized(testbed.Idle("main"), "cpu=1m,memory=1Mi", "memory=64Mi")
	container.ReadinessProbe, container.LivenessProbe = n.probe, n.probe
	n.created++
	pod := testbed.NewPod(fmt.Sprint("pod-", n.created), container)
	pod.Spec.NodeName = n.Name
	return pod
}

// start creates pods all at once, and returns their names when they are Ready.
func (n *node) start(count int) (names []string) {
	n.t.Helper()
	pods, unready := make(chan *v1.Pod, count), map[string]bool{}
	for range count {
		pod := n.newPod()
		pods <- pod
		names, unready[pod.Name] = append(names, pod.Name), true
	}
	close(pods)
	// The watch must be read meanwhile.
	for range min(count, 4) {
		n.creations.Go(func() {
			for pod := range pods {
				if _, err := n.pods.Create(n.t.Context(), pod, metav1.CreateOptions{}); err != nil {
					n.t.Errorf("creating %s: %v", pod.Name, err)
					return
				}
			}
		})
	}
	for len(unready) > 0 {
		if _, pod := n.nextChange(); testbed.IsReady(pod) {
			delete(unready, pod.Name)
		}
	}
	n.creations.Wait()
	return names
}

// delete returns when the pod has left the API.
func (n *node) delete(name string) {
	n.t.Helper()
	check.Must(n.t, n.pods.Delete(n.t.Context(), name, metav1.DeleteOptions{}))
	for {
		if kind, pod := n.nextChange(); kind == watch.Deleted && pod.Name == name {
			return
		}
	}
}

func (n *node) nextChange() (watch.EventType, *v1.Pod) {
	n.t.Helper()
	select {
	case change := <-n.changes:
		pod, ok := change.Object.(*v1.Pod)
		if !ok {
			n.t.Fatalf("the watch of pods ended: %v", change.Object)
		}
		if pod.Status.Phase == v1.PodFailed {
			n.t.Fatalf("%s has failed: %s", pod.Name, pod.Status.Message)
		}
		return change.Type, pod
	case <-time.After(testbed.Patience):
		n.t.Fatalf("no pod has changed for %v", testbed.Patience)
		return "", nil
	}
}
