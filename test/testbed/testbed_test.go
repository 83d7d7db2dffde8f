//go:build e2e

package testbed_test

import (
	"context"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
)

// These tests are of the bed, so they use the agent that is known to work.
func TestMain(m *testing.M) {
	if err := os.Setenv("NODEKIT_AGENT", "kubelet"); err != nil {
		panic(err)
	}
	testbed.Main(m)
}

func get(t *testing.T, client *http.Client, url string) (status int, body string) {
	t.Helper()
	testbed.Eventually(t, url+" to answer", func(context.Context) error {
		response, err := client.Get(url)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		content, err := io.ReadAll(response.Body)
		status, body = response.StatusCode, string(content)
		return err
	})
	return status, body
}

func TestEverythingReachesEverything(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	spec := testbed.NewPod("web", testbed.WebServer("web"))
	spec.Spec.Containers[0].Ports[0].HostPort = 8081
	pod := node.CreatePod(t, spec)
	podIP := pod.WaitReady(t).Status.PodIP

	for _, address := range []string{net.JoinHostPort(podIP, "8080"), net.JoinHostPort(node.IP, "8081")} {
		if _, body := get(t, http.DefaultClient, "http://"+address); body != "web\n" {
			t.Errorf("%s answers %q", address, body)
		}
	}

	listener := testbed.Listen(t)
	go func() {
		_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, r.RemoteAddr) }))
	}()
	if got := pod.Exec(t, "web", "wget -qO- http://"+listener.Addr().String()); !strings.HasPrefix(got, podIP+":") {
		t.Errorf("the test sees the pod %s as %q", podIP, got)
	}
	if got := pod.Exec(t, "web", "wget -qO- http://$KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT 2>&1; true"); !strings.Contains(got, "400 Bad Request") {
		t.Errorf("plain HTTP to the kubernetes Service gives %q, want its refusal", got)
	}
}

func TestAccessIsRestricted(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	for _, tc := range []struct {
		user   string
		groups []string
		want   int
	}{
		{"", nil, http.StatusUnauthorized},
		{"visitor", nil, http.StatusForbidden},
		{"root", []string{"system:masters"}, http.StatusOK},
	} {
		if got, _ := get(t, node.HTTPClient(t, tc.user, tc.groups...), node.URL()+"/pods"); got != tc.want {
			t.Errorf("user %q gets status %d, want %d", tc.user, got, tc.want)
		}
	}
	other := kubernetes.NewForConfigOrDie(node.Cluster.ConfigFor(t, "system:node:other", "system:nodes"))
	if _, err := other.CoreV1().Nodes().Update(t.Context(), node.Object(t), metav1.UpdateOptions{}); !apierrors.IsForbidden(err) {
		t.Errorf("one node's update of another gives %v, want Forbidden", err)
	}
}

func TestImages(t *testing.T) {
	t.Parallel()
	for _, version := range []testbed.Containerd{testbed.Containerd2, testbed.Containerd16} {
		t.Run(string(version), func(t *testing.T) {
			t.Parallel()
			node := testbed.SharedNodeOn(t, version)
			var requests atomic.Int32
			registry := testbed.NewRegistry(t, func(next http.Handler) http.Handler {
				return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					requests.Add(1)
					next.ServeHTTP(w, r)
				})
			})
			marked := func(name, mark string) testbed.Image {
				return testbed.Image{Name: name, Files: map[string]testbed.File{"/etc/image": {Content: mark}}}
			}
			node.Runtime.Import(t, marked("nodekit.test/imported:1", "imported"))
			images := map[string]string{
				"1":        testbed.BusyboxImage,
				"2":        testbed.OtherBusyboxImage,
				"imported": "nodekit.test/imported:1",
				"pulled":   registry.Push(t, marked("pulled:1", "pulled")),
			}
			spec := testbed.NewPod("images")
			spec.Spec.RestartPolicy = v1.RestartPolicyNever
			for mark, image := range images {
				spec.Spec.Containers = append(spec.Spec.Containers, v1.Container{Name: mark, Image: image, Command: []string{"cat", "/etc/image"}})
			}
			pod := node.CreatePod(t, spec)
			pod.WaitPhase(t, v1.PodSucceeded)
			for mark := range images {
				if got := strings.TrimSpace(pod.Logs(t, mark)); got != mark {
					t.Errorf("image %s is marked %q", mark, got)
				}
			}
			if requests.Load() == 0 {
				t.Error("the pull went round the wrapper")
			}

			missing := testbed.NewPod("missing", v1.Container{Name: "main", Image: "nodekit.test/missing:1"})
			node.CreatePod(t, missing).WaitEvent(t, "Failed")
		})
	}
}

func TestWaitsSeeNothingStale(t *testing.T) {
	t.Parallel()
	cluster := testbed.SharedCluster(t)
	byName := cluster.FollowPod(t, cluster.Namespace(t), "unbound")
	for range 2 {
		pod := cluster.CreatePod(t, testbed.NewPod("unbound", testbed.Idle("main")))
		want := []string{""}
		for _, step := range strings.Split("abcdefghij", "") {
			pod.Update(t, func(p *v1.Pod) { p.Status.Reason = step }, "status")
			want = append(want, step)
			for _, handle := range []*testbed.Pod{pod, byName} {
				if got := handle.Wait(t, "anything", func(*v1.Pod) bool { return true }); got.Status.Reason != step {
					t.Fatalf("after step %s, a wait sees step %q", step, got.Status.Reason)
				}
			}
		}
		var got []string
		for _, version := range pod.History(t) {
			got = append(got, version.Status.Reason)
		}
		if !slices.Equal(got, want) {
			t.Errorf("the history is %q, want %q", got, want)
		}
		pod.WaitSeen(t, "at the first step", func(p *v1.Pod) bool { return p.Status.Reason == "a" })
		pod.Delete(t)
		if got := byName.WaitGone(t); got.UID != pod.UID {
			t.Errorf("the pod that went is %s, want %s", got.UID, pod.UID)
		}
	}
}

func TestPartsStopAndStart(t *testing.T) {
	t.Parallel()
	cluster := testbed.NewCluster(t, testbed.ClusterOptions{})
	node := cluster.AddNode(t, testbed.NodeOptions{})
	pod := node.CreatePod(t, testbed.NewPod("steady", testbed.Idle("main")))
	before := testbed.ContainerStatus(pod.WaitReady(t), "main").ContainerID

	node.KillAgent(t)
	node.Runtime.Kill(t)
	cluster.StopAPIServer(t)
	if _, err := cluster.Client.Discovery().ServerVersion(); err == nil {
		t.Error("the stopped API server answers")
	}
	cluster.StartAPIServer(t)
	node.Runtime.Start(t)
	node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) { c.MaxPods = 7 })
	node.StartAgent(t)
	node.Wait(t, "limited to 7 pods", func(n *v1.Node) bool { return n.Status.Capacity.Pods().Value() == 7 })
	if got := node.Runtime.Containers(t, pod.UID); len(got) != 1 || "containerd://"+got[0].Id != before {
		t.Errorf("the containers are %v, want only %s", got, before)
	}
	pod.Delete(t)
	pod.WaitGone(t)

	static := testbed.NewPod("static", testbed.Idle("main"))
	mirror := node.MirrorPod(t, static)
	node.WriteManifest(t, static)
	mirror.WaitReady(t)
	node.RemoveManifest(t, static.Name)
	mirror.WaitGone(t)

	node.StopAgent(t)
	node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) { c.MaxPods = -1 })
	if got := node.FailToStartAgent(t); !strings.Contains(got, "maxPods") {
		t.Errorf("with a bad maxPods the agent prints %q", got)
	}
}

func TestNetworkIsHeldBack(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		network testbed.Network
		release func(*testbed.Node, testbed.TB)
	}{
		"missing":       {testbed.NetworkMissing, func(n *testbed.Node, t testbed.TB) { n.Runtime.InstallNetwork(t) }},
		"from pod CIDR": {testbed.NetworkFromPodCIDR, (*testbed.Node).AssignPodCIDR},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{
				Network: tc.network,
				Config:  func(c *kubeletconfig.KubeletConfiguration) { c.NodeStatusUpdateFrequency.Duration = time.Second },
			})
			pod := node.CreatePod(t, testbed.NewPod("waiting", testbed.Idle("main")))
			pod.WaitEvent(t, "NetworkNotReady")
			tc.release(node, t)
			pod.WaitReady(t)
		})
	}
}
