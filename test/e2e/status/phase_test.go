//go:build e2e

package status

import (
	"fmt"
	"net/netip"
	"testing"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestLifeOfAJob(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	spec := testbed.NewPod("job", testbed.Shell("work", await("finish")+"printf 42 >/dev/termination-log"), testbed.Shell("assist", await("finish")))
	spec.Spec.InitContainers = []v1.Container{testbed.Shell("setup", await("begin")), testbed.Sidecar(testbed.Shell("proxy", "trap 'exit 9' TERM; sleep 3600 & wait"))}
	spec.Spec.RestartPolicy = v1.RestartPolicyNever
	cues := addCues(t, spec)
	pod := node.CreatePod(t, spec)

	pod.WaitContainer(t, "setup", "running", isRunning)
	got := pod.Get(t)
	check.Equal(t, "phase while initializing", got.Status.Phase, v1.PodPending)
	check.Equal(t, "conditions while initializing", conditions(got), map[v1.PodConditionType]string{
		v1.PodScheduled: "True", v1.PodReadyToStartContainers: "True", v1.PodInitialized: "False ContainersNotInitialized",
		v1.ContainersReady: "False ContainersNotReady", v1.PodReady: "False ContainersNotReady",
	})
	check.Equal(t, "message of Initialized", testbed.Condition(got, v1.PodInitialized).Message, "containers with incomplete status: [setup proxy]")
	check.Equal(t, "message of Ready", testbed.Condition(got, v1.PodReady).Message, "containers with unready status: [proxy work assist]")
	check.Equal(t, "state of work", testbed.ContainerStatus(got, "work").State.Waiting, &v1.ContainerStateWaiting{Reason: "PodInitializing"})

	cues.give(t, "begin")
	running := pod.WaitReady(t)
	check.Equal(t, "phase while ready", running.Status.Phase, v1.PodRunning)
	check.Equal(t, "conditions while ready", conditions(running), map[v1.PodConditionType]string{
		v1.PodScheduled: "True", v1.PodReadyToStartContainers: "True", v1.PodInitialized: "True", v1.ContainersReady: "True", v1.PodReady: "True",
	})
	check.Equal(t, "host IPs", running.Status.HostIPs, []v1.HostIP{{IP: node.IP}})
	if ip, err := netip.ParseAddr(running.Status.PodIP); err != nil || !netip.MustParsePrefix(node.PodCIDR).Contains(ip) {
		t.Errorf("the pod's IP is %q, want one in %s", running.Status.PodIP, node.PodCIDR)
	}
	check.Equal(t, "first of the app containers", running.Status.ContainerStatuses[0].Name, "assist")
	check.Equal(t, "first of the init containers", running.Status.InitContainerStatuses[0].Name, "setup")
	for _, c := range node.Runtime.Containers(t, pod.UID) {
		s := testbed.ContainerStatus(running, c.GetMetadata().GetName())
		check.Equal(t, "ID of "+s.Name, s.ContainerID, "containerd://"+c.GetId())
		check.Equal(t, "image of "+s.Name, s.Image, testbed.BusyboxImage)
		check.Equal(t, "whether "+s.Name+" is ready", s.Ready, true)
		check.Equal(t, "whether "+s.Name+" is started", s.Started, new(s.Name != "setup"))
	}

	cues.give(t, "finish")
	got = pod.Wait(t, "ended, without a sandbox", func(p *v1.Pod) bool {
		return hasEnded(p) && conditions(p)[v1.PodReadyToStartContainers] == "False"
	})
	check.Equal(t, "phase, which the sidecar's exit code has no part in", got.Status.Phase, v1.PodSucceeded)
	check.Equal(t, "conditions at the end", conditions(got), map[v1.PodConditionType]string{
		v1.PodScheduled: "True", v1.PodReadyToStartContainers: "False", v1.PodInitialized: "True PodCompleted",
		v1.ContainersReady: "False PodCompleted", v1.PodReady: "False PodCompleted",
	})
	end := testbed.ContainerStatus(got, "work").State.Terminated
	if end == nil || end.Reason != "Completed" || end.Message != "42" || end.FinishedAt.Before(&end.StartedAt) {
		t.Errorf("work ended as %v", end)
	}
	check.Equal(t, "pod IPs at the end", got.Status.PodIPs, running.Status.PodIPs)
	checkHistory(t, pod)
}

func TestFailedPods(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		edit    func(*v1.PodSpec)
		summary string
	}{
		"container": {
			edit:    func(s *v1.PodSpec) { s.Containers[0] = testbed.Shell("main", "exit 3") },
			summary: "exited 3 Error",
		},
		"init container": {
			edit:    func(s *v1.PodSpec) { s.InitContainers = []v1.Container{testbed.Shell("setup", "exit 3")} },
			summary: "waiting PodInitializing",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			spec := testbed.NewPod("failing", testbed.Idle("main"))
			spec.Spec.RestartPolicy = v1.RestartPolicyNever
			test.edit(&spec.Spec)
			pod := testbed.SharedNode(t).CreatePod(t, spec)
			got := pod.Wait(t, "ended", hasEnded)
			check.Equal(t, "phase", got.Status.Phase, v1.PodFailed)
			check.Equal(t, "Ready", conditions(got)[v1.PodReady], "False PodFailed")
			check.Equal(t, "state of main", describe(testbed.ContainerStatus(got, "main").State), test.summary)
			checkHistory(t, pod)
		})
	}
}

func describe(state v1.ContainerState) string {
	switch {
	case state.Terminated != nil:
		return fmt.Sprintf("exited %d %s", state.Terminated.ExitCode, state.Terminated.Reason)
	case state.Waiting != nil:
		return "waiting " + state.Waiting.Reason
	case state.Running != nil:
		return "running"
	default:
		return "none"
	}
}

func TestDeadlineFailsAPodThatExitsWell(t *testing.T) {
	t.Parallel()
	pod := testbed.SharedNode(t).CreatePod(t, testbed.NewPod("late", testbed.Idle("main")))
	pod.WaitReady(t)
	pod.Update(t, func(p *v1.Pod) { p.Spec.ActiveDeadlineSeconds = new(int64(1)) })
	got := pod.Wait(t, "ended", hasEnded)
	check.Equal(t, "phase", got.Status.Phase, v1.PodFailed)
	check.Equal(t, "reason", got.Status.Reason, "DeadlineExceeded")
	checkHistory(t, pod)
}

func TestCrashLoopIsRunning(t *testing.T) {
	t.Parallel()
	pod := testbed.SharedNode(t).CreatePod(t, testbed.NewPod("crashing", testbed.Shell("main", "exit 3")))
	got := pod.WaitSeen(t, "backing off", func(p *v1.Pod) bool {
		return describe(testbed.ContainerStatus(p, "main").State) == "waiting CrashLoopBackOff"
	})
	check.Equal(t, "phase", got.Status.Phase, v1.PodRunning)
	check.Equal(t, "Ready", conditions(got)[v1.PodReady], "False ContainersNotReady")
	check.Equal(t, "last state", describe(testbed.ContainerStatus(got, "main").LastTerminationState), "exited 3 Error")
	checkHistory(t, pod)
}

// kubernetes/kubernetes#106896
func TestEachExitOfADeletedPodIsPublished(t *testing.T) {
	t.Parallel()
	spec := testbed.NewPod("leaving", testbed.Shell("quick", "trap 'exit 0' TERM; touch /cues/armed; sleep 3600 & wait"), testbed.Shell("slow", await("leave")))
	spec.Spec.Containers[1].ReadinessProbe = &v1.Probe{PeriodSeconds: 1, TimeoutSeconds: 60, ProbeHandler: fileExists("/cues/armed")}
	spec.Spec.TerminationGracePeriodSeconds = new(int64(3600))
	cues := addCues(t, spec)
	pod := testbed.SharedNode(t).CreatePod(t, spec)
	pod.WaitReady(t)
	pod.Delete(t)

	t.Run("while one lingers", func(t *testing.T) {
		testbed.DiffersFromKubelet(t, "it publishes no exit until the last container has gone")
		got := pod.Wait(t, "without quick", func(p *v1.Pod) bool { return !isRunning(testbed.ContainerStatus(p, "quick")) })
		check.Equal(t, "state of quick", describe(testbed.ContainerStatus(got, "quick").State), "exited 0 Completed")
		check.Equal(t, "state of slow", describe(testbed.ContainerStatus(got, "slow").State), "running")
		check.Equal(t, "phase", got.Status.Phase, v1.PodRunning)
		check.Equal(t, "Ready", conditions(got)[v1.PodReady], "False ContainersNotReady")
	})

	cues.give(t, "leave")
	check.Equal(t, "last phase, despite the policy Always", pod.WaitGone(t).Status.Phase, v1.PodSucceeded)
	checkHistory(t, pod)
}

func fileExists(path string) v1.ProbeHandler {
	return v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"test", "-e", path}}}
}

// kubernetes/kubernetes#106884. No other test of the shared node may request CPU.
func TestFinishedPodHoldsNoResources(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	all := v1.ResourceList{v1.ResourceCPU: node.Object(t).Status.Allocatable[v1.ResourceCPU]}
	greedy := func(name, script string) *v1.Pod {
		spec := testbed.NewPod(name, testbed.Shell("main", script))
		spec.Spec.RestartPolicy, spec.Spec.Containers[0].Resources.Requests = v1.RestartPolicyNever, all
		return spec
	}
	// Its sidecar ignores SIGTERM, so the pod outlasts its work by the grace period.
	spec := greedy("first", await("finish"))
	spec.Spec.InitContainers = []v1.Container{testbed.Sidecar(testbed.Shell("stubborn", "sleep 3600"))}
	cues := addCues(t, spec)
	pod := node.CreatePod(t, spec)
	pod.WaitReady(t)

	t.Run("the node is full", func(t *testing.T) {
		refused := node.CreatePod(t, greedy("surplus", "true")).Wait(t, "ended", hasEnded)
		check.Equal(t, "reason", refused.Status.Reason, "OutOfcpu")
		check.Equal(t, "observed generation", refused.Status.ObservedGeneration, 1)
		check.Equal(t, "number of container statuses", len(refused.Status.ContainerStatuses), 0)
	})

	cues.give(t, "finish")
	pod.WaitPhase(t, v1.PodSucceeded)
	for _, c := range node.Runtime.Containers(t, pod.UID) {
		check.Equal(t, "state of "+c.GetMetadata().GetName(), c.GetState(), runtimeapi.ContainerState_CONTAINER_EXITED)
	}
	for i := range 3 {
		if got := node.CreatePod(t, greedy(fmt.Sprint("next-", i), "true")).Wait(t, "ended", hasEnded); got.Status.Phase != v1.PodSucceeded {
			t.Fatalf("%s is %s: %s", got.Name, got.Status.Phase, got.Status.Message)
		}
	}
}
