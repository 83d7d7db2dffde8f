package status_test

import (
	"fmt"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/status"
)

var epoch = time.Date(2026, time.March, 1, 12, 0, 0, 500, time.UTC)

// newPod makes a pod whose containers' names give their kinds: init…, sidecar…,
// debug… (ephemeral), or anything else for an app container.
func newPod(policy v1.RestartPolicy, names ...string) *v1.Pod {
	pod := &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "pod", UID: "uid", Generation: 1},
		Spec:       v1.PodSpec{RestartPolicy: policy},
	}
	for _, name := range names {
		c := v1.Container{Name: name, Image: "image"}
		switch {
		case strings.HasPrefix(name, "sidecar"):
			c.RestartPolicy = new(v1.ContainerRestartPolicyAlways)
			fallthrough
		case strings.HasPrefix(name, "init"):
			pod.Spec.InitContainers = append(pod.Spec.InitContainers, c)
		case strings.HasPrefix(name, "debug"):
			pod.Spec.EphemeralContainers = append(pod.Spec.EphemeralContainers, v1.EphemeralContainer{EphemeralContainerCommon: v1.EphemeralContainerCommon(c)})
		default:
			pod.Spec.Containers = append(pod.Spec.Containers, c)
		}
	}
	return pod
}

type instance = nodekit.ContainerState

func newInstance(name string, attempt int32, phase nodekit.ContainerPhase) instance {
	return instance{
		ID: nodekit.ContainerID{Runtime: "test", ID: fmt.Sprint(name, "-", attempt)}, Name: name, Sandbox: "s0",
		Phase: phase, RestartCount: attempt, StartedAt: epoch, Image: "registry/image:latest", ImageRef: "registry/image@sha256:1",
	}
}

func running(name string, attempt int32) instance {
	return newInstance(name, attempt, nodekit.ContainerRunning)
}

func exited(name string, attempt, code int32) instance {
	i := newInstance(name, attempt, nodekit.ContainerExited)
	i.ExitCode, i.FinishedAt = code, epoch.Add(time.Minute)
	return i
}

func with(i instance, edit func(*instance)) instance {
	edit(&i)
	return i
}

// sandboxed is a ready sandbox s0 with the given instances, newest first.
func sandboxed(instances ...instance) *nodekit.PodState {
	return &nodekit.PodState{Sandboxes: []nodekit.SandboxState{{ID: "s0", Ready: true}}, Containers: instances}
}

// resandboxed is like sandboxed after s0 has died and s1 has replaced it.
func resandboxed(instances ...instance) *nodekit.PodState {
	return &nodekit.PodState{Sandboxes: []nodekit.SandboxState{{ID: "s1", Attempt: 1, Ready: true}, {ID: "s0"}}, Containers: instances}
}

func containers(s *v1.PodStatus) []v1.ContainerStatus {
	return slices.Concat(s.InitContainerStatuses, s.ContainerStatuses, s.EphemeralContainerStatuses)
}

func condition(s *v1.PodStatus, conditionType v1.PodConditionType) v1.PodCondition {
	for _, c := range s.Conditions {
		if c.Type == conditionType {
			return c
		}
	}
	return v1.PodCondition{}
}

func isTrue(s *v1.PodStatus, conditionType v1.PodConditionType) bool {
	return condition(s, conditionType).Status == v1.ConditionTrue
}

func isTerminal(s *v1.PodStatus) bool { return s.Phase == v1.PodSucceeded || s.Phase == v1.PodFailed }

// summary is a status in one line: "Running Ready: init=exit0 app=running(last exit1)".
func summary(s *v1.PodStatus) string {
	state := func(s v1.ContainerState) string {
		switch {
		case s.Running != nil:
			return "running"
		case s.Terminated != nil:
			return fmt.Sprint("exit", s.Terminated.ExitCode)
		case s.Waiting != nil:
			return s.Waiting.Reason
		default:
			return ""
		}
	}
	var line strings.Builder
	line.WriteString(string(s.Phase))
	if s.Reason != "" {
		line.WriteString("/" + s.Reason)
	}
	if !isTrue(s, v1.PodInitialized) {
		line.WriteString(" uninitialized")
	}
	if isTrue(s, v1.PodReady) {
		line.WriteString(" Ready")
	}
	line.WriteString(":")
	for _, c := range containers(s) {
		fmt.Fprintf(&line, " %s=%s", c.Name, state(c.State))
		if last := state(c.LastTerminationState); last != "" {
			fmt.Fprintf(&line, "(last %s)", last)
		}
	}
	return line.String()
}

func newManager(pods corev1.PodsGetter, opts status.Options) *status.Manager {
	m, err := status.New(pods, opts)
	if err != nil {
		panic(err)
	}
	return m
}
