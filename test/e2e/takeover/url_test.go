//go:build e2e

package takeover

import (
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestPodsFromAURLThatIsDownAtTheSwitch(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the test runs both agents itself")
	unsupported, plain := testbed.NewPod("unsupported", testbed.Idle("main")), testbed.NewPod("plain", testbed.Idle("main"))
	edited := testbed.NewPod("edited", testbed.Idle("main"))
	useFlexVolume(unsupported)
	server := testbed.NewManifestServer(t)
	server.Serve(t, unsupported, plain, edited)
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true, Config: server.Configure})
	mirror, plainMirror, editedMirror := node.MirrorPod(t, unsupported), node.MirrorPod(t, plain), node.MirrorPod(t, edited)
	installFlexDriver(t, node)
	node.StartKubelet(t)
	before, plainBefore, editedBefore := mirror.WaitReady(t), plainMirror.WaitReady(t), editedMirror.WaitReady(t)
	node.StopAgent(t)

	check.Contains(t, "--check", runAgent(t, node, "--check"), "/unsupported-"+node.Name+": spec.volumes[0].flexVolume")
	server.Fail()
	check.Contains(t, "--check", runAgent(t, node, "--check"), "/pods: can't fetch it: 503")

	node.StartAgent(t)
	node.CreatePod(t, testbed.NewPod("later", testbed.Idle("main"))).WaitReady(t)
	check.Equal(t, "the mirror while the URL is down", plainMirror.Get(t).UID, plainBefore.UID)

	server.Serve(t, unsupported, plain, withQuietEdit(edited))
	editedMirror.Wait(t, "replaced", func(pod *v1.Pod) bool { return pod.UID != editedBefore.UID && testbed.IsReady(pod) })
	waitManaged(t, node, staticUID(plainBefore))
	check.Equal(t, "the pod that is as it was", identity(plainMirror.WaitReady(t)), identity(plainBefore))
	node.Cluster.Kubectl(t, "exec", "-n", before.Namespace, before.Name, "-c", "main", "--", "sh", "-c", "test -e /flex/mounted")
	after := mirror.WaitReady(t)
	check.Equal(t, "the mirror's UID", after.UID, before.UID)
	check.Equal(t, "the pod", identity(after), identity(before))
}
