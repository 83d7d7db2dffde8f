//go:build e2e

package takeover

import (
	"os"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/pod/compat"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// This is not parallel, because the test bed's nodes share the checkpoint's path.
func TestDevicePluginsResourcesAreNoLongerOffered(t *testing.T) {
	const gpu, licence = "example.com/gpu", "example.com/licence"
	testbed.DiffersFromKubelet(t, "the test runs both agents itself")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true})
	node.StartKubelet(t)
	node.WaitReady(t)
	offers := func(gpus, licences int64) func(*v1.Node) bool {
		return func(n *v1.Node) bool {
			return n.Status.Allocatable.Name(gpu, "").Value() == gpus && n.Status.Allocatable.Name(licence, "").Value() == licences
		}
	}
	_, err := testbed.SharedCluster(t).Client.CoreV1().Nodes().Patch(t.Context(), node.Name, types.MergePatchType,
		[]byte(`{"status":{"capacity":{"`+gpu+`":"2","`+licence+`":"3"}}}`), metav1.PatchOptions{}, "status")
	check.Must(t, err)
	node.Wait(t, "both resources to be offered", offers(2, 3))
	pod := node.CreatePod(t, testbed.NewPod("user", testbed.Sized(testbed.Idle("main"), "", gpu+"=1")))
	before := testbed.ContainerStatus(pod.WaitReady(t), "main").ContainerID
	node.StopAgent(t)
	// The test bed has a /var/lib of its own.
	check.Must(t, os.WriteFile(compat.KubeletDeviceCheckpoint, []byte(`{"Data":{"RegisteredDevices":{"`+gpu+`":["0","1"]}}}`), 0o600))
	t.Cleanup(func() { check.Must(t, os.Remove(compat.KubeletDeviceCheckpoint)) })

	node.StartAgent(t)
	node.Wait(t, "only the plugin's resource to be withdrawn", offers(0, 3))
	pod.WaitEvent(t, "Unsupported")
	pod.Exec(t, "main", "true")
	if after := testbed.ContainerStatus(pod.WaitReady(t), "main").ContainerID; after != before {
		t.Errorf("the container %s was replaced by %s", before, after)
	}
}
