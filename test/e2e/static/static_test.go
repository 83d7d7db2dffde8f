//go:build e2e

package static

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"
	"sigs.k8s.io/yaml"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// The kubelet leaves much to its next reading of the directory.
var eagerNode = testbed.NodeOptions{Config: func(c *kubeletconfig.KubeletConfiguration) { c.FileCheckFrequency.Duration = time.Second }}

// instances lists the running containers of the named static pod.
func instances(t *testing.T, node *testbed.Node, name string) []*runtimeapi.Container {
	return slices.DeleteFunc(node.Runtime.Containers(t, ""), func(c *runtimeapi.Container) bool {
		return c.State != runtimeapi.ContainerState_CONTAINER_RUNNING || c.Labels["io.kubernetes.pod.name"] != name+"-"+node.Name
	})
}

// waitRunning returns the pod's container once it runs and is not old, which may be nil.
func waitRunning(t *testing.T, node *testbed.Node, name string, old *runtimeapi.Container) (found *runtimeapi.Container) {
	t.Helper()
	testbed.Eventually(t, "a new container of "+name, func(context.Context) error {
		running := instances(t, node, name)
		if len(running) > 1 {
			t.Fatalf("two lives at once: %v", running)
		}
		if len(running) == 0 || running[0].Id == old.GetId() {
			return fmt.Errorf("running: %v", running)
		}
		found = running[0]
		return nil
	})
	return found
}

func stillRuns(t *testing.T, node *testbed.Node, name string, want *runtimeapi.Container) {
	t.Helper()
	// A pod that starts later shows that the agent has read the directory and acted.
	marker := fmt.Sprint("marker-", time.Now().UnixNano())
	node.WriteManifest(t, testbed.NewPod(marker, testbed.Idle("main")))
	waitRunning(t, node, marker, nil)
	if got := instances(t, node, name); len(got) != 1 || got[0].Id != want.Id {
		t.Fatalf("%s runs %v, want %s", name, got, want.Id)
	}
}

func podUID(c *runtimeapi.Container) types.UID { return types.UID(c.Labels["io.kubernetes.pod.uid"]) }

func waitMirror(t *testing.T, mirror *testbed.Pod, c *runtimeapi.Container) *v1.Pod {
	t.Helper()
	return mirror.Wait(t, "the ready mirror of "+c.Id, func(p *v1.Pod) bool {
		return testbed.IsReady(p) && p.Annotations[v1.MirrorPodAnnotationKey] == string(podUID(c)) &&
			strings.HasSuffix(testbed.ContainerStatus(p, "main").ContainerID, c.Id)
	})
}

func TestMirror(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, eagerNode)
	web := testbed.NewPod("web", testbed.Shell("main", "echo hello; "+testbed.IdleScript))
	web.Labels = map[string]string{"app": "web"}
	mirror := node.MirrorPod(t, web)
	node.WriteManifest(t, web)
	container := waitRunning(t, node, "web", nil)
	first := waitMirror(t, mirror, container)
	if owners := first.OwnerReferences; len(owners) != 1 || owners[0].UID != node.Object(t).UID {
		t.Errorf("the owners are %v", owners)
	}
	if first.UID == podUID(container) || first.Labels["app"] != "web" ||
		first.Annotations[nodekit.SourceAnnotation] != "file" || first.Annotations[nodekit.HashAnnotation] != string(podUID(container)) {
		t.Errorf("the mirror of %s has %+v", podUID(container), first.ObjectMeta)
	}
	if logs := mirror.Logs(t, "main"); logs != "hello\n" {
		t.Errorf("the log is %q", logs)
	}

	mirror.Delete(t)
	mirror.Wait(t, "made again", func(p *v1.Pod) bool { return p.UID != first.UID })
	second := waitMirror(t, mirror, container)

	node.KillAgent(t)
	node.StartAgent(t)
	stillRuns(t, node, "web", container)
	if got := waitMirror(t, mirror, container); got.UID != second.UID {
		t.Error("a restart of the agent replaced the mirror")
	}

	web.Spec.Containers[0].Image = testbed.OtherBusyboxImage
	node.WriteManifest(t, web)
	changed := waitRunning(t, node, "web", container)
	if got := waitMirror(t, mirror, changed); podUID(changed) == podUID(container) || got.Spec.Containers[0].Image != testbed.OtherBusyboxImage {
		t.Errorf("after a change the pod is %s, and its mirror has %s", podUID(changed), got.Spec.Containers[0].Image)
	}

	node.StopAgent(t)
	node.RemoveManifest(t, "web")
	node.StartAgent(t)
	mirror.WaitGone(t)
	testbed.Eventually(t, "the pod to stop", func(context.Context) error {
		if running := instances(t, node, "web"); len(running) > 0 {
			return fmt.Errorf("running: %v", running)
		}
		return nil
	})
}

func TestWithoutTheAPIServer(t *testing.T) {
	t.Parallel()
	cluster := testbed.NewCluster(t, testbed.ClusterOptions{})
	options := eagerNode
	options.Stopped = true
	node := cluster.AddNode(t, options)
	web := testbed.NewPod("web", testbed.Idle("main"))
	mirror := node.MirrorPod(t, web)
	cluster.StopAPIServer(t)

	node.WriteManifest(t, web)
	node.StartAgent(t)
	first := waitRunning(t, node, "web", nil)

	_, err := node.Runtime.CRI.StopContainer(t.Context(), &runtimeapi.StopContainerRequest{ContainerId: first.Id})
	check.Must(t, err)
	restarted := waitRunning(t, node, "web", first)
	if podUID(restarted) != podUID(first) || restarted.Metadata.Attempt != 1 {
		t.Errorf("after its end, %v was followed by %v", first, restarted)
	}

	node.KillAgent(t)
	node.StartAgent(t)
	stillRuns(t, node, "web", restarted)

	testbed.DiffersFromKubelet(t, "the kubelet stops no static pod until it has heard from the API server")
	web.Spec.Containers[0].Image = testbed.OtherBusyboxImage
	node.WriteManifest(t, web)
	replaced := waitRunning(t, node, "web", restarted)

	cluster.StartAPIServer(t)
	waitMirror(t, mirror, replaced)
}

func TestRemovedAndPutStraightBack(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, eagerNode)
	// It ignores SIGTERM, so the old life lasts for its whole grace period.
	web := testbed.NewPod("web", testbed.Shell("main", "exec sleep 3600"))
	mirror := node.MirrorPod(t, web)
	node.WriteManifest(t, web)
	old := waitRunning(t, node, "web", nil)
	waitMirror(t, mirror, old)

	node.RemoveManifest(t, "web")
	node.WriteManifest(t, web)
	current := waitRunning(t, node, "web", old)
	if podUID(current) != podUID(old) {
		t.Errorf("the UID changed from %s to %s", podUID(old), podUID(current))
	}
	waitMirror(t, mirror, current)
}

func TestSlipsLeaveThePodRunning(t *testing.T) {
	t.Parallel()
	node := testbed.NewStandaloneNode(t, eagerNode)
	node.WriteManifest(t, testbed.NewPod("web", testbed.Idle("main")))
	container := waitRunning(t, node, "web", nil)
	path := filepath.Join(node.ManifestDir, "web.yaml")
	content, err := os.ReadFile(path)
	check.Must(t, err)
	good := string(content)
	asJSON, err := yaml.YAMLToJSON(content)
	check.Must(t, err)
	save := func(path, text string) { check.Must(t, os.WriteFile(path, []byte(text), 0o644)) }

	for _, text := range []string{"\ufeff# web\r\n---\r\n" + strings.ReplaceAll(good, "\n", "\r\n"), string(asJSON), good} {
		save(path, text)
		stillRuns(t, node, "web", container)
	}

	testbed.DiffersFromKubelet(t, "the kubelet runs backups, and stops a pod whose file is bad")
	save(path+".bak", strings.Replace(good, "name: web", "name: backup", 1))
	for _, slip := range []struct{ text, message string }{
		{good[:strings.Index(good, "busybox")+4], "the manifest breaks off"},
		{"", "the manifest is empty"},
		{strings.Replace(good, "name: main", "name: Main", 1), "spec.containers[0].name: Invalid"},
	} {
		save(path, slip.text)
		testbed.Eventually(t, "a message", func(context.Context) error {
			if want := path + ": " + slip.message; !strings.Contains(node.AgentLog(t), want) {
				return fmt.Errorf("the log lacks %q", want)
			}
			return nil
		})
	}
	node.KillAgent(t)
	node.StartAgent(t)
	stillRuns(t, node, "web", container)
	if running := instances(t, node, "backup"); len(running) > 0 {
		t.Errorf("a backup runs: %v", running)
	}
}
