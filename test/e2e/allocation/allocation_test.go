//go:build e2e

// Package allocation tests admission, preemption and in-place resize.
package allocation

import (
	"context"
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func sized(name string, milliCPU, mebibytes int64) *v1.Pod {
	pod := testbed.NewPod(name, testbed.Idle("main"))
	setSize(pod, milliCPU, mebibytes)
	return pod
}

// setSize makes a Burstable pod.
func setSize(pod *v1.Pod, milliCPU, mebibytes int64) {
	cpu, memory := *resource.NewMilliQuantity(milliCPU, resource.DecimalSI), *resource.NewQuantity(mebibytes<<20, resource.BinarySI)
	pod.Spec.Containers[0].Resources = v1.ResourceRequirements{
		Requests: v1.ResourceList{v1.ResourceCPU: cpu},
		Limits:   v1.ResourceList{v1.ResourceCPU: cpu, v1.ResourceMemory: memory},
	}
	pod.Spec.Containers[0].Resources.Requests[v1.ResourceMemory] = resource.MustParse("1Mi")
}

func resize(t *testing.T, pod *testbed.Pod, milliCPU, mebibytes int64) {
	t.Helper()
	pod.Update(t, func(pod *v1.Pod) { setSize(pod, milliCPU, mebibytes) }, "resize")
}

// waitSize waits until the status, and then the container's own cgroup, shows a size.
func waitSize(t *testing.T, pod *testbed.Pod, milliCPU, mebibytes int64, restarts int32) {
	t.Helper()
	generation := pod.Get(t).Generation
	got := pod.Wait(t, "resized", func(pod *v1.Pod) bool {
		s := testbed.ContainerStatus(pod, "main")
		return pod.Status.ObservedGeneration == generation && s.State.Running != nil && s.Resources != nil &&
			s.Resources.Limits.Cpu().MilliValue() == milliCPU && s.Resources.Limits.Memory().Value() == mebibytes<<20 &&
			testbed.Condition(pod, v1.PodResizeInProgress).Type == "" && testbed.Condition(pod, v1.PodResizePending).Type == ""
	})
	if s := testbed.ContainerStatus(got, "main"); s.RestartCount != restarts || s.AllocatedResources.Cpu().MilliValue() != milliCPU {
		t.Errorf("after the resize: %v", s)
	}
	testbed.Eventually(t, "the cgroup to agree", func(context.Context) error {
		files := pod.Exec(t, "main", "cd /sys/fs/cgroup; cat cpu.max memory.max 2>/dev/null || cat cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us memory/memory.limit_in_bytes")
		if got, want := strings.Join(strings.Fields(files), " "), fmt.Sprint(milliCPU*100, 100000, mebibytes<<20); got != want {
			return fmt.Errorf("it has %s, want %s", got, want)
		}
		return nil
	})
}

func waitCondition(t *testing.T, pod *testbed.Pod, kind v1.PodConditionType, reason string) {
	t.Helper()
	pod.Wait(t, string(kind)+" "+reason, func(pod *v1.Pod) bool { return testbed.Condition(pod, kind).Reason == reason })
}

func TestResize(t *testing.T) {
	t.Parallel()
	for _, release := range []testbed.Containerd{testbed.Containerd2, testbed.Containerd16} {
		t.Run("containerd "+string(release), func(t *testing.T) {
			t.Parallel()
			spec := sized("growing", 200, 64)
			spec.Spec.Containers[0].Command = []string{"sh", "-c", "head -c 24m /dev/zero > /dev/shm/ballast; " + testbed.IdleScript}
			spec.Spec.Containers[0].ReadinessProbe = &v1.Probe{PeriodSeconds: 1, TimeoutSeconds: 60, ProbeHandler: v1.ProbeHandler{
				Exec: &v1.ExecAction{Command: []string{"sh", "-c", "[ $(stat -c %s /dev/shm/ballast) = 25165824 ]"}},
			}}
			pod := testbed.SharedNodeOn(t, release).CreatePod(t, spec)
			pod.WaitReady(t)
			resize(t, pod, 400, 128)
			waitSize(t, pod, 400, 128, 0)
			resize(t, pod, 300, 20)
			waitCondition(t, pod, v1.PodResizeInProgress, v1.PodReasonError)
			resize(t, pod, 200, 64)
			resize(t, pod, 300, 96)
			resize(t, pod, 200, 64)
			waitSize(t, pod, 200, 64, 0)
		})
	}
}

func TestResizePolicyRestarts(t *testing.T) {
	t.Parallel()
	spec := sized("restarting", 200, 64)
	spec.Spec.Containers[0].ResizePolicy = []v1.ContainerResizePolicy{{ResourceName: v1.ResourceMemory, RestartPolicy: v1.RestartContainer}}
	pod := testbed.SharedNode(t).CreatePod(t, spec)
	pod.WaitReady(t)
	resize(t, pod, 300, 64)
	waitSize(t, pod, 300, 64, 0)
	resize(t, pod, 300, 48)
	waitSize(t, pod, 300, 48, 1)
}

// kubernetes#138760
func TestLimitRaisedAfterOOMKill(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet may start the container in the old pod cgroup")
	spec := sized("starved", 500, 24)
	spec.Spec.Containers[0].Command = []string{"sh", "-c", "dd if=/dev/zero of=/dev/null bs=48M count=1 && touch /tmp/fed || exit 137; " + testbed.IdleScript}
	spec.Spec.Containers[0].ReadinessProbe = &v1.Probe{PeriodSeconds: 1, ProbeHandler: v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"ls", "/tmp/fed"}}}}
	pod := testbed.SharedNode(t).CreatePod(t, spec)
	pod.WaitContainer(t, "main", "backing off", func(s v1.ContainerStatus) bool {
		return s.State.Waiting != nil && s.State.Waiting.Reason == "CrashLoopBackOff"
	})
	resize(t, pod, 500, 128)
	pod.WaitReady(t)
}

func TestFullNode(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
	all := node.Object(t).Status.Allocatable.Cpu().MilliValue()
	large := sized("large", all-300, 64)
	large.Spec.Containers[0].Ports = []v1.ContainerPort{{ContainerPort: 80, HostPort: 8080}}
	filler, small := node.CreatePod(t, large), node.CreatePod(t, sized("small", 200, 64))
	filler.WaitReady(t)
	small.WaitReady(t)

	choosy, clashing := testbed.NewPod("choosy", testbed.Idle("main")), testbed.NewPod("clashing", testbed.Idle("main"))
	choosy.Spec.NodeSelector = map[string]string{"disk": "ssd"}
	clashing.Spec.Containers[0].Ports = large.Spec.Containers[0].Ports
	for reason, pod := range map[string]*testbed.Pod{
		"OutOfcpu": node.CreatePod(t, sized("greedy", 101, 64)), "NodeAffinity": node.CreatePod(t, choosy), "NodePorts": node.CreatePod(t, clashing),
	} {
		if got := pod.WaitPhase(t, v1.PodFailed).Status; got.Reason != reason {
			t.Errorf("%s: %s, %s", pod.Name, got.Reason, got.Message)
		}
	}

	resize(t, small, all+1, 64)
	waitCondition(t, small, v1.PodResizePending, v1.PodReasonInfeasible)
	resize(t, small, 400, 64)
	waitCondition(t, small, v1.PodResizePending, v1.PodReasonDeferred)
	if !testbed.IsKubelet() {
		answer := node.Cluster.Kubectl(t, "get", "--raw", "/api/v1/nodes/"+node.Name+"/proxy/explain/"+small.Namespace+"/"+small.Name)
		check.Contains(t, "the explanation", answer, "- room on the node for its resize")
	}
	node.KillAgent(t)
	node.StartAgent(t)

	critical := sized("critical", 500, 64)
	critical.Spec.PriorityClassName = "system-node-critical"
	node.CreatePod(t, critical).WaitReady(t)
	filler.Wait(t, "disrupted", func(pod *v1.Pod) bool {
		return testbed.Condition(pod, v1.DisruptionTarget).Reason == v1.PodReasonTerminationByKubelet
	})
	waitSize(t, small, 400, 64, 0)

	testbed.DiffersFromKubelet(t, "under the kubelet a victim that exits with 0 has Succeeded")
	if got := filler.WaitPhase(t, v1.PodFailed).Status; got.Reason != "Preempting" {
		t.Errorf("the victim: %v", got)
	}
}

func TestKubeletTakesBackAPodWhoseResizeIsPending(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
	spec := sized("pod", 200, 64)
	spec.Spec.Containers[0].ResizePolicy = []v1.ContainerResizePolicy{{ResourceName: v1.ResourceMemory, RestartPolicy: v1.RestartContainer}}
	pod := node.CreatePod(t, spec)
	pod.WaitReady(t)
	resize(t, pod, 300, 64)
	waitSize(t, pod, 300, 64, 0)
	resize(t, pod, node.Object(t).Status.Allocatable.Cpu().MilliValue()+1, 64)
	waitCondition(t, pod, v1.PodResizePending, v1.PodReasonInfeasible)

	node.StopAgent(t)
	node.StartKubelet(t)
	node.CreatePod(t, testbed.NewPod("later", testbed.Idle("main"))).WaitReady(t) // By now it has judged the first.
	resize(t, pod, 400, 64)
	waitSize(t, pod, 400, 64, 0)

	// The agent's own record is now out of date, and says just what is asked for next.
	node.StopAgent(t)
	resize(t, pod, 300, 64)
	node.StartAgent(t)
	waitSize(t, pod, 300, 64, 0)
}
