//go:build e2e

package status

import (
	"context"
	"errors"
	"slices"
	"syscall"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// waitInstance returns the status's form of the ID of a pod's container, once that is in a state.
func waitInstance(t *testing.T, node *testbed.Node, pod types.UID, attempt uint32, state runtimeapi.ContainerState) (id string) {
	t.Helper()
	testbed.Eventually(t, "a container to be "+state.String(), func(context.Context) error {
		for _, c := range node.Runtime.Containers(t, pod) {
			if c.GetMetadata().GetAttempt() == attempt && c.GetState() == state {
				id = "containerd://" + c.GetId()
				return nil
			}
		}
		return errors.New("the runtime has none such")
	})
	return id
}

// kubernetes/kubernetes#82387
func TestRecreatedPodGetsNoStatusOfTheOld(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
	spec := testbed.NewPod("twin", testbed.Shell("main", await("fail")+"exit 3"))
	spec.Spec.RestartPolicy = v1.RestartPolicyNever
	cues := addCues(t, spec)
	old := node.CreatePod(t, spec)
	oldID := testbed.ContainerStatus(old.WaitReady(t), "main").ContainerID

	// The agent learns of the old pod's failure and of its successor in the same instant.
	check.Must(t, syscall.Kill(node.AgentPID(), syscall.SIGSTOP))
	cues.give(t, "fail")
	waitInstance(t, node, old.UID, 0, runtimeapi.ContainerState_CONTAINER_EXITED)
	old.DeleteWithGrace(t, 0)
	successor := node.CreatePod(t, testbed.NewPod("twin", testbed.Idle("main")))
	check.Must(t, syscall.Kill(node.AgentPID(), syscall.SIGCONT))

	successor.WaitReady(t)
	testbed.Eventually(t, "the old sandbox to stop", func(context.Context) error {
		if slices.ContainsFunc(node.Runtime.Sandboxes(t, old.UID), func(s *runtimeapi.PodSandbox) bool {
			return s.GetState() == runtimeapi.PodSandboxState_SANDBOX_READY
		}) {
			return errors.New("it is ready")
		}
		return nil
	})
	for _, p := range successor.History(t) {
		if hasEnded(p) || p.DeletionTimestamp != nil || testbed.ContainerStatus(p, "main").ContainerID == oldID {
			t.Errorf("the successor was shown as %s", testbed.Summary(p))
		}
	}
}

func TestStaticPodsStatusGoesToEachMirror(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true, Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.SyncFrequency.Duration = time.Second // The kubelet replaces a mirror only at a periodic sync.
	}})
	static := testbed.NewPod("static", testbed.Idle("main"))
	static.Namespace, static.Spec.HostNetwork = node.Cluster.Namespace(t), true
	node.WriteManifest(t, static)
	node.StartAgent(t)
	mirror := node.MirrorPod(t, static)
	first := mirror.WaitReady(t)
	check.Equal(t, "observed generation of a mirror", first.Status.ObservedGeneration, 0)
	check.Equal(t, "pod IPs on the host's network", first.Status.PodIPs, []v1.PodIP{{IP: node.IP}})

	mirror.DeleteWithGrace(t, 0)
	second := mirror.Wait(t, "mirrored anew", func(p *v1.Pod) bool { return p.UID != first.UID && testbed.IsReady(p) })
	check.Equal(t, "containers", second.Status.ContainerStatuses, first.Status.ContainerStatuses)
	check.Equal(t, "start time", second.Status.StartTime, first.Status.StartTime)
}

// kubernetes/kubernetes#141473
func TestContainerReplacedInAnOutageInheritsNothing(t *testing.T) {
	t.Parallel()
	cluster := testbed.NewCluster(t, testbed.ClusterOptions{})
	node := cluster.AddNode(t, testbed.NodeOptions{})
	// The first instance passes its probes at once, and the second on cue.
	main := testbed.Shell("main", "if mkdir /cues/ran; then touch /tmp/up; "+await("crash")+"exit 3; fi; "+await("recover")+"touch /tmp/up; "+testbed.IdleScript)
	main.StartupProbe = &v1.Probe{PeriodSeconds: 1, TimeoutSeconds: 60, FailureThreshold: 1000, ProbeHandler: fileExists("/tmp/up")}
	main.ReadinessProbe = main.StartupProbe
	spec := testbed.NewPod("replaced", main)
	cues := addCues(t, spec)
	pod := node.CreatePod(t, spec)
	oldID := testbed.ContainerStatus(pod.WaitReady(t), "main").ContainerID

	cluster.StopAPIServer(t)
	cues.give(t, "crash")
	newID := waitInstance(t, node, pod.UID, 1, runtimeapi.ContainerState_CONTAINER_RUNNING)
	node.KillAgent(t)
	cluster.StartAPIServer(t)
	check.Equal(t, "container that the API server knows", testbed.ContainerStatus(pod.Get(t), "main").ContainerID, oldID)
	node.StartAgent(t)

	got := pod.WaitContainer(t, "main", "replaced", func(s v1.ContainerStatus) bool { return s.ContainerID == newID })
	check.Equal(t, "restart count", got.RestartCount, 1)
	check.Equal(t, "last state", describe(got.LastTerminationState), "exited 3 Error")
	testbed.DiffersFromKubelet(t, "it shows the new container as started and ready, because the old one was")
	for _, p := range pod.History(t) {
		if s := testbed.ContainerStatus(p, "main"); s.ContainerID == newID && (s.Ready || *s.Started || testbed.IsReady(p)) {
			t.Errorf("before any probe passed, the new container had ready=%t and started=%t in %q", s.Ready, *s.Started, testbed.Summary(p))
		}
	}

	cues.give(t, "recover")
	check.Equal(t, "container that turned ready", testbed.ContainerStatus(pod.WaitReady(t), "main").ContainerID, newID)
	checkHistory(t, pod)
}
