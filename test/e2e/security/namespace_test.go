//go:build e2e

package security

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestNamespaces(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	kinds := []string{"net", "uts", "ipc", "pid"}
	for name, c := range map[string]struct {
		edit func(*v1.PodSpec)
		want []string // who shares each kind
	}{
		"default":               {func(*v1.PodSpec) {}, []string{"pod", "pod", "pod", "container"}},
		"hostNetwork":           {func(s *v1.PodSpec) { s.HostNetwork = true }, []string{"node", "node", "pod", "container"}},
		"hostIPC":               {func(s *v1.PodSpec) { s.HostIPC = true }, []string{"pod", "pod", "node", "container"}},
		"hostPID":               {func(s *v1.PodSpec) { s.HostPID = true }, []string{"pod", "pod", "pod", "node"}},
		"shareProcessNamespace": {func(s *v1.PodSpec) { s.ShareProcessNamespace = new(true) }, []string{"pod", "pod", "pod", "pod"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			spec := testbed.NewPod("namespaces", testbed.Idle("a"), testbed.Idle("b"))
			c.edit(&spec.Spec)
			pod := node.CreatePod(t, spec)
			pod.WaitReady(t)
			script := "for kind in " + strings.Join(kinds, " ") + "; do readlink /proc/self/ns/$kind; done"
			a, b := strings.Fields(pod.Exec(t, "a", script)), strings.Fields(pod.Exec(t, "b", script))

			var got []string
			for i, kind := range kinds {
				ofNode, err := os.Readlink(fmt.Sprintf("/proc/%d/ns/%s", node.Runtime.PID(), kind))
				check.Must(t, err)
				switch {
				case a[i] != b[i]:
					got = append(got, "container")
				case a[i] != ofNode:
					got = append(got, "pod")
				default:
					got = append(got, "node")
				}
			}
			if diff := cmp.Diff(c.want, got); diff != "" {
				t.Errorf("who shares the namespaces %v (-want +got):\n%s", kinds, diff)
			}
		})
	}
}

func TestHostPort(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	server := func(name string) *v1.Pod {
		c := testbed.WebServer("web")
		c.Ports[0].HostPort = 18080
		return testbed.NewPod(name, c)
	}
	client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	waitForAnswer := func(pod *testbed.Pod) {
		t.Helper()
		pod.WaitReady(t)
		testbed.Eventually(t, pod.Name+" to answer on the node's port", func(ctx context.Context) error {
			request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+net.JoinHostPort(node.IP, "18080"), nil)
			check.Must(t, err)
			response, err := client.Do(request)
			if err != nil {
				return err
			}
			defer response.Body.Close()
			if body, _ := io.ReadAll(response.Body); string(body) != pod.Name+"\n" {
				return fmt.Errorf("the answer is %q", body)
			}
			return nil
		})
	}
	first := node.CreatePod(t, server("first"))
	waitForAnswer(first)
	check.Contains(t, "the reason for refusing a second pod", node.CreatePod(t, server("second")).WaitPhase(t, v1.PodFailed).Status.Reason, "NodePorts")

	first.Delete(t)
	first.WaitGone(t)
	waitForAnswer(node.CreatePod(t, server("third")))
}

func TestRuntimeClass(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	withHandler := func(handler string) *testbed.Pod {
		class := testbed.Create(t, node.Cluster.Client.NodeV1().RuntimeClasses(), &nodev1.RuntimeClass{ObjectMeta: metav1.ObjectMeta{GenerateName: "class-"}, Handler: handler})
		spec := testbed.NewPod(handler, testbed.Idle("main"))
		spec.Spec.RuntimeClassName = &class.Name
		return node.CreatePod(t, spec)
	}
	known, unknown := withHandler(testbed.RuntimeHandler), withHandler("absent")

	known.WaitReady(t)
	if got := node.Runtime.Sandboxes(t, known.UID)[0].RuntimeHandler; got != testbed.RuntimeHandler {
		t.Errorf("the sandbox has the handler %q, want %q", got, testbed.RuntimeHandler)
	}
	// The kubelet may first report that it has yet to see the class.
	testbed.Eventually(t, "the runtime's refusal of an unknown handler", func(context.Context) error {
		events := unknown.Events(t)
		for _, event := range events {
			if event.Reason == "FailedCreatePodSandBox" && strings.Contains(event.Message, `"absent"`) {
				return nil
			}
		}
		return fmt.Errorf("the pod has %d other events", len(events))
	})
	if sandboxes := node.Runtime.Sandboxes(t, unknown.UID); len(sandboxes) > 0 {
		t.Errorf("a pod with an unknown handler has a sandbox: %v", sandboxes)
	}
}
