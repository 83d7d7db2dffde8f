//go:build e2e

package probes

import (
	"context"
	"errors"
	"testing"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/test/testbed"
)

// unchangedSince requires that the pod has had no other status since the given version.
func unchangedSince(t *testing.T, pod *testbed.Pod, before *v1.Pod) {
	t.Helper()
	since := false
	for _, version := range pod.History(t) {
		since = since || version.ResourceVersion == before.ResourceVersion
		if diff := cmp.Diff(before.Status, version.Status); since && diff != "" {
			t.Fatalf("the status changed (-before +after):\n%s", diff)
		}
	}
	if !since {
		t.Fatalf("the history lacks version %s", before.ResourceVersion)
	}
}

func TestAgentRestart(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
	node.Cluster.Kubectl(t, "label", "node", node.Name, "disk=fast")

	readyBoard, main := newBoard(t, "well"), testbed.Idle("main")
	main.ReadinessProbe = flagProbe("well", 1)
	ready := node.CreatePod(t, readyBoard.mount(testbed.NewPod("ready", main)))

	startingBoard, main := newBoard(t), testbed.Idle("main")
	main.StartupProbe = flagProbe("up", never)
	starting := node.CreatePod(t, startingBoard.mount(testbed.NewPod("starting", main)))

	sidecarBoard, sidecar := newBoard(t, "up"), testbed.Sidecar(testbed.Idle("sidecar"))
	sidecar.StartupProbe = flagProbe("up", never)
	spec := testbed.NewPod("sidecar", testbed.Shell("main", "until rm /board/exit 2>/dev/null; do sleep 0.2; done"))
	spec.Spec.InitContainers = []v1.Container{sidecar}
	withSidecar := node.CreatePod(t, sidecarBoard.mount(spec))

	readyBefore := ready.WaitReady(t)
	starting.WaitContainer(t, "main", "running", running)
	startingBefore := starting.Get(t)
	withSidecar.WaitReady(t)

	// It comes last, so that the agent has seen the label.
	selectingBoard, main := newBoard(t, "alive"), testbed.Idle("main")
	main.LivenessProbe = flagProbe("alive", 1)
	spec = testbed.NewPod("selecting", main)
	spec.Spec.NodeSelector = map[string]string{"disk": "fast"}
	selecting := node.CreatePod(t, selectingBoard.mount(spec))
	selectingBefore := selecting.WaitReady(t)

	node.Cluster.Kubectl(t, "label", "node", node.Name, "disk-")
	node.KillAgent(t)
	sidecarBoard.lower(t, "up") // A startup probe need not pass twice.
	node.StartAgent(t)

	t.Run("a ready pod's status does not change", func(t *testing.T) { // kubernetes#100277
		testbed.DiffersFromKubelet(t, "the kubelet makes it unready until its probe passes again")
		readyBoard.waitAttempts(t, 3)
		unchangedSince(t, ready, readyBefore)
	})
	t.Run("its probe goes on", func(t *testing.T) {
		readyBoard.waitAttempts(t, 2)
		ready.WaitReady(t)
		readyBoard.lower(t, "well")
		ready.Wait(t, "unready", func(p *v1.Pod) bool { return !testbed.IsReady(p) })
	})
	t.Run("a pod that has not started stays unready", func(t *testing.T) { // kubernetes#142305
		testbed.DiffersFromKubelet(t, "the kubelet takes it for started")
		startingBoard.waitAttempts(t, 3)
		unchangedSince(t, starting, startingBefore)
		startingBoard.raise(t, "up")
		starting.WaitReady(t)
	})
	t.Run("a pod outlives the label that it selects", func(t *testing.T) { // kubernetes#99708
		testbed.DiffersFromKubelet(t, "the kubelet admits it again, and fails it")
		selectingBoard.waitAttempts(t, 3)
		unchangedSince(t, selecting, selectingBefore)
	})
	t.Run("a started sidecar lets the main container restart", func(t *testing.T) { // kubernetes#136910
		testbed.DiffersFromKubelet(t, "the kubelet waits for the sidecar's startup probe to pass again")
		sidecarBoard.raise(t, "exit")
		withSidecar.WaitContainer(t, "main", "running again", func(s v1.ContainerStatus) bool { return restarted(s) && running(s) })
		if status := testbed.ContainerStatus(withSidecar.Get(t), "sidecar"); restarted(status) || !started(status) {
			t.Errorf("the sidecar is %+v", status)
		}
	})
}

// kubernetes#141473
func TestContainerReplacedUnseenInheritsNothing(t *testing.T) {
	t.Parallel()
	cluster := testbed.NewCluster(t, testbed.ClusterOptions{})
	node := cluster.AddNode(t, testbed.NodeOptions{})
	b, main := newBoard(t, "alive", "ready"), testbed.Idle("main")
	// Liveness fails just once, so the second container lives.
	main.LivenessProbe = probe(shell("test -e /board/alive || { touch /board/alive; exit 1; }"), 1)
	main.ReadinessProbe = flagProbe("ready", never)
	pod := node.CreatePod(t, b.mount(testbed.NewPod("replaced", main)))
	pod.WaitReady(t)

	cluster.StopAPIServer(t)
	b.lower(t, "ready")
	b.lower(t, "alive")
	testbed.Eventually(t, "the liveness probe to replace the container", func(context.Context) error {
		for _, c := range node.Runtime.Containers(t, pod.UID) {
			if c.GetMetadata().GetAttempt() == 1 && c.GetState() == runtimeapi.ContainerState_CONTAINER_RUNNING {
				return nil
			}
		}
		return errors.New("no second container runs")
	})
	testbed.DiffersFromKubelet(t, "the kubelet shows the second container as ready")
	node.KillAgent(t)
	cluster.StartAPIServer(t)
	if stale := testbed.ContainerStatus(pod.Get(t), "main"); restarted(stale) || !stale.Ready {
		t.Fatalf("the API server should know only the first container, but has %+v", stale)
	}
	node.StartAgent(t)

	pod.WaitContainer(t, "main", "restarted", restarted)
	b.waitAttempts(t, 2)
	for _, version := range pod.History(t) {
		if status := testbed.ContainerStatus(version, "main"); restarted(status) && (status.Ready || testbed.IsReady(version)) {
			t.Fatalf("the second container never passed a probe, but the pod was %s", testbed.Summary(version))
		}
	}
	b.raise(t, "ready")
	pod.WaitReady(t)
}
