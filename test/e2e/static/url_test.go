//go:build e2e

package static

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"sigs.k8s.io/yaml"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func waitStopped(t *testing.T, node *testbed.Node, name string) {
	t.Helper()
	testbed.Eventually(t, name+" to stop", func(context.Context) error {
		if running := instances(t, node, name); len(running) > 0 {
			return fmt.Errorf("running: %v", running)
		}
		return nil
	})
}

func TestURL(t *testing.T) {
	t.Parallel()
	server := testbed.NewManifestServer(t)
	kept, edited := testbed.NewPod("kept", testbed.Idle("main")), testbed.NewPod("edited", testbed.Idle("main"))
	server.Serve(t, kept, edited)
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Config: server.Configure})
	mirror := node.MirrorPod(t, kept)
	first, old := waitRunning(t, node, "kept", nil), waitRunning(t, node, "edited", nil)
	check.Equal(t, "source", waitMirror(t, mirror, first).Annotations[nodekit.SourceAnnotation], "http")

	edited.Spec.Containers[0].Image = testbed.OtherBusyboxImage
	server.Serve(t, edited, kept)
	waitRunning(t, node, "edited", old)
	check.Equal(t, "the other pod's container", waitRunning(t, node, "kept", nil).Id, first.Id)

	server.Serve(t)
	waitStopped(t, node, "kept")
	waitStopped(t, node, "edited")
	mirror.WaitGone(t)
}

func TestURLIsDown(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet forgets the URL's pods when it restarts")
	server := testbed.NewManifestServer(t)
	server.Serve(t, testbed.NewPod("web", testbed.Idle("main")))
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Config: server.Configure})
	first := waitRunning(t, node, "web", nil)

	server.Fail()
	node.KillAgent(t)
	node.StartAgent(t)
	stillRuns(t, node, "web", first)
	_, err := node.Runtime.CRI.StopContainer(t.Context(), &runtimeapi.StopContainerRequest{ContainerId: first.Id})
	check.Must(t, err)
	restarted := waitRunning(t, node, "web", first)

	node.Reboot(t)
	node.StartAgent(t)
	check.Equal(t, "the UID after a reboot", podUID(waitRunning(t, node, "web", restarted)), podUID(first))

	var events string
	testbed.Eventually(t, "an event about the URL", func(context.Context) error {
		events = node.Cluster.Kubectl(t, "get", "events", "--all-namespaces", "--output=json", "--field-selector=involvedObject.name="+node.Name)
		if !strings.Contains(events, "/pods: can't fetch it: 503") {
			return fmt.Errorf("the events are %s", events)
		}
		return nil
	})
	state, err := os.ReadFile(filepath.Join(node.RootDir, "nodekit", "manifests.json"))
	check.Must(t, err)
	if strings.Contains(events+node.AgentLog(t)+string(state), testbed.ManifestServerSecret) {
		t.Error("the secret is in an event, the log or the state")
	}
}

func TestSeveralPodsInAFileBesideADeadURL(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet reads one pod from a file, and cleans up nothing until its URL has answered")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Config: testbed.NewManifestServer(t).Configure})
	write := func(pods ...*v1.Pod) {
		var text string
		for _, pod := range pods {
			document, err := yaml.Marshal(pod)
			check.Must(t, err)
			text += "---\napiVersion: v1\nkind: Pod\n" + string(document)
		}
		testbed.WriteFile(t, filepath.Join(node.ManifestDir, "pods.yaml"), text)
	}
	kept, edited := testbed.NewPod("kept", testbed.Idle("main")), testbed.NewPod("edited", testbed.Idle("main"))
	mirror := node.MirrorPod(t, kept)
	write(kept, edited)
	first, old := waitRunning(t, node, "kept", nil), waitRunning(t, node, "edited", nil)
	waitMirror(t, mirror, first)

	edited.Spec.Containers[0].Image = testbed.OtherBusyboxImage
	write(edited, kept)
	waitRunning(t, node, "edited", old)

	node.StopAgent(t)
	write(edited, testbed.NewPod("kept"))
	node.StartAgent(t)
	stillRuns(t, node, "kept", first)

	// The mirror of no pod is deleted only once every source has synced.
	node.StopAgent(t)
	node.RemoveManifest(t, "pods")
	node.StartAgent(t)
	waitStopped(t, node, "kept")
	mirror.WaitGone(t)
}
