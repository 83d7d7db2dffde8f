package status_test

import (
	"net/netip"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/status"
)

func addrs(ips ...string) []netip.Addr {
	var parsed []netip.Addr
	for _, ip := range ips {
		parsed = append(parsed, netip.MustParseAddr(ip))
	}
	return parsed
}

func quantities(cpu, memory string) v1.ResourceList {
	return v1.ResourceList{v1.ResourceCPU: resource.MustParse(cpu), v1.ResourceMemory: resource.MustParse(memory)}
}

func TestWholeStatus(t *testing.T) {
	now, scheduled := metav1.NewTime(epoch.Truncate(time.Second)), metav1.NewTime(epoch.Add(-time.Hour).Truncate(time.Second))
	pod := newPod(always, "app")
	pod.Generation = 3
	pod.Spec.Containers[0].Resources = v1.ResourceRequirements{Requests: quantities("1m", "1Mi"), Limits: quantities("500m", "2Mi")}
	pod.Spec.Containers[0].VolumeMounts = []v1.VolumeMount{
		{Name: "rw", MountPath: "/rw"},
		{Name: "ro", MountPath: "/ro", ReadOnly: true},
		{Name: "rro", MountPath: "/rro", ReadOnly: true, RecursiveReadOnly: new(v1.RecursiveReadOnlyIfPossible)},
	}
	pod.Status = v1.PodStatus{
		Conditions: []v1.PodCondition{
			{Type: v1.PodScheduled, Status: v1.ConditionTrue, LastTransitionTime: scheduled},
			{Type: "example.com/theirs", Status: v1.ConditionFalse},
			{Type: v1.PodResizePending, Status: v1.ConditionTrue},
		},
		ResourceClaimStatuses: []v1.PodResourceClaimStatus{{Name: "gpu"}},
	}
	user := &v1.ContainerUser{Linux: &v1.LinuxContainerUser{UID: 7}}
	state := sandboxed(with(running("app", 1), func(i *instance) {
		i.User, i.Resources = user, &v1.ResourceRequirements{Requests: quantities("2m", "0"), Limits: quantities("400m", "3Mi")}
	}), with(exited("app", 0, 1), func(i *instance) { i.Reason, i.Message = "Error", "oops" }))
	state.IPs = addrs("10.0.0.2", "10.0.0.3", "fd00::2")

	state.RecursiveReadOnly = true
	got := status.Compute(status.Input{Pod: pod, State: state, HostIPs: addrs("fd01::1", "10.1.0.1"), Now: epoch})

	met := func(conditionType v1.PodConditionType, since metav1.Time) v1.PodCondition {
		return v1.PodCondition{Type: conditionType, Status: v1.ConditionTrue, ObservedGeneration: 3, LastTransitionTime: since}
	}
	want := &v1.PodStatus{
		ObservedGeneration: 3, Phase: v1.PodRunning, StartTime: &now, QOSClass: v1.PodQOSBurstable,
		HostIP: "fd01::1", HostIPs: []v1.HostIP{{IP: "fd01::1"}, {IP: "10.1.0.1"}},
		PodIP: "fd00::2", PodIPs: []v1.PodIP{{IP: "fd00::2"}, {IP: "10.0.0.2"}},
		ResourceClaimStatuses: []v1.PodResourceClaimStatus{{Name: "gpu"}},
		Conditions: []v1.PodCondition{
			{Type: "example.com/theirs", Status: v1.ConditionFalse},
			met(v1.PodReadyToStartContainers, now), met(v1.PodInitialized, now), met(v1.PodReady, now), met(v1.ContainersReady, now),
			met(v1.PodScheduled, scheduled),
		},
		ContainerStatuses: []v1.ContainerStatus{{
			Name: "app", Ready: true, Started: new(true), RestartCount: 1, User: user,
			ContainerID: "test://app-1", Image: "registry/image:latest", ImageID: "registry/image@sha256:1",
			State: v1.ContainerState{Running: &v1.ContainerStateRunning{StartedAt: now}},
			LastTerminationState: v1.ContainerState{Terminated: &v1.ContainerStateTerminated{
				ContainerID: "test://app-0", ExitCode: 1, Reason: "Error", Message: "oops", StartedAt: now, FinishedAt: metav1.NewTime(now.Add(time.Minute)),
			}},
			AllocatedResources: quantities("1m", "1Mi"),
			Resources:          &v1.ResourceRequirements{Requests: quantities("1m", "1Mi"), Limits: quantities("400m", "3Mi")},
			VolumeMounts: []v1.VolumeMountStatus{
				{Name: "rw", MountPath: "/rw"},
				{Name: "ro", MountPath: "/ro", ReadOnly: true, RecursiveReadOnly: new(v1.RecursiveReadOnlyDisabled)},
				{Name: "rro", MountPath: "/rro", ReadOnly: true, RecursiveReadOnly: new(v1.RecursiveReadOnlyEnabled)},
			},
		}},
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("status (-want +got):\n%s", diff)
	}

	stopped := status.Compute(status.Input{Pod: pod, Previous: got, State: &nodekit.PodState{Sandboxes: []nodekit.SandboxState{{ID: "s0"}}}, Now: epoch})
	if stopped.PodIP != got.PodIP || len(stopped.PodIPs) != 2 || stopped.HostIP != got.HostIP || isTrue(stopped, v1.PodReadyToStartContainers) {
		t.Errorf("with the sandbox stopped, want the same addresses and not PodReadyToStartContainers, got %v", stopped)
	}
	if c := stopped.ContainerStatuses[0]; c.ImageID != "registry/image@sha256:1" || !c.State.Terminated.StartedAt.Equal(&now) || c.RestartCount != 1 {
		t.Errorf("a vanished container lost its image ID, start time or restart count: %v", c)
	}
}

func TestConditionReasons(t *testing.T) {
	gated := func(conditions ...v1.PodCondition) *v1.Pod {
		return edited(newPod(always, "app"), func(p *v1.Pod) {
			p.Spec.ReadinessGates = []v1.PodReadinessGate{{ConditionType: "a"}, {ConditionType: "b"}}
			p.Status.Conditions = conditions
		})
	}
	up, evicted := sandboxed(running("app", 0)), &status.Failure{Reason: "Evicted", Message: "no memory", Disruption: true}
	for _, test := range []struct {
		in            status.Input
		conditionType v1.PodConditionType
		want          string
	}{
		{status.Input{Pod: newPod(always, "init", "sidecar", "app")}, v1.PodInitialized, "False|ContainersNotInitialized|containers with incomplete status: [init sidecar]"},
		{status.Input{Pod: newPod(always, "init", "sidecar", "app")}, v1.PodReady, "False|ContainersNotReady|containers with unready status: [sidecar app]"},
		{status.Input{Pod: newPod(never, "app"), State: sandboxed(exited("app", 0, 0))}, v1.PodInitialized, "True|PodCompleted|"},
		{status.Input{Pod: newPod(never, "app"), State: sandboxed(exited("app", 0, 0))}, v1.ContainersReady, "False|PodCompleted|"},
		{status.Input{Pod: newPod(never, "app"), State: sandboxed(exited("app", 0, 1))}, v1.PodReady, "False|PodFailed|"},
		{status.Input{Pod: gated(), State: up}, v1.ContainersReady, "True||"},
		{status.Input{Pod: gated(v1.PodCondition{Type: "b", Status: "False"}), State: up}, v1.PodReady,
			`False|ReadinessGatesNotReady|corresponding condition of pod readiness gate "a" does not exist., the status of pod readiness gate "b" is not "True", but False`},
		{status.Input{Pod: gated(v1.PodCondition{Type: "a", Status: "True"}, v1.PodCondition{Type: "b", Status: "True"}), State: up}, v1.PodReady, "True||"},
		{status.Input{Pod: gated(), State: sandboxed(exited("app", 0, 0)), Failure: evicted, Held: true}, v1.DisruptionTarget, "||"},
		{status.Input{Pod: gated(), State: sandboxed(exited("app", 0, 0)), Failure: evicted}, v1.DisruptionTarget, "True|TerminationByKubelet|no memory"},
		{status.Input{Pod: gated(), State: sandboxed()}, v1.PodReadyToStartContainers, "True||"},
		{status.Input{Pod: gated(), State: &nodekit.PodState{}}, v1.PodReadyToStartContainers, "False||"},
		{status.Input{Pod: gated(), State: &nodekit.PodState{Containers: up.Containers}}, v1.PodReadyToStartContainers, "True||"},
	} {
		c := condition(status.Compute(test.in), test.conditionType)
		if got := string(c.Status) + "|" + c.Reason + "|" + c.Message; got != test.want {
			t.Errorf("%s is %s, want %s", test.conditionType, got, test.want)
		}
	}
}

func TestStaticHostNetworkPod(t *testing.T) {
	pod := newPod(always, "app")
	pod.Annotations, pod.Spec.HostNetwork = map[string]string{nodekit.SourceAnnotation: "file"}, true
	got := status.Compute(status.Input{Pod: pod, HostIPs: addrs("10.1.0.1"), Now: epoch})
	if got.PodIP != "10.1.0.1" || got.ObservedGeneration != 0 || condition(got, v1.PodReady).ObservedGeneration != 0 {
		t.Errorf("want the node's address and no observed generation, got %v", got)
	}
}

func TestTerminationMessagesShareABudget(t *testing.T) {
	long := with(exited("a", 0, 1), func(i *instance) { i.Message = "x" + strings.Repeat("é", 4000) })
	binary := with(exited("b", 0, 1), func(i *instance) { i.Message = "a\xffb" })
	got := status.Compute(status.Input{Pod: newPod(never, "a", "b", "c"), State: sandboxed(long, binary)}).ContainerStatuses
	if message := got[0].State.Terminated.Message; len(message) != 4095 || !utf8.ValidString(message) {
		t.Errorf("a long message has %d bytes, want the 4095 that end on a whole character", len(message))
	}
	if message := got[1].State.Terminated.Message; message != "a\uFFFDb" {
		t.Errorf("a binary message became %q", message)
	}
}

func BenchmarkCompute(b *testing.B) {
	in := status.Input{
		Pod:     newPod(always, "init", "sidecar", "app"),
		State:   sandboxed(exited("init", 0, 0), running("sidecar", 0), running("app", 1), exited("app", 0, 1)),
		HostIPs: addrs("10.1.0.1"), Now: epoch,
	}
	b.ReportAllocs()
	for b.Loop() {
		in.Previous = status.Compute(in)
	}
}

func TestInstancesMayComeInAnyOrder(t *testing.T) {
	pod := newPod(v1.RestartPolicyAlways, "app")
	for _, instances := range [][]instance{
		{running("app", 1), exited("app", 0, 1)},
		{exited("app", 0, 1), running("app", 1)},
	} {
		state := sandboxed()
		state.Containers = instances
		got := status.Compute(status.Input{Pod: pod, State: state}).ContainerStatuses[0]
		if got.State.Running == nil || got.LastTerminationState.Terminated == nil {
			t.Errorf("the status is %v", got)
		}
	}
}
