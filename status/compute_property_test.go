package status_test

import (
	"encoding/json"
	"flag"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	"pgregory.net/rapid"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/status"
)

// TestMain fixes the seed, which -rapid.seed still overrides.
func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

// TestComputeInvariants lets a runtime do anything at all to a pod's containers.
func TestComputeInvariants(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		names := append(rapid.SliceOfDistinct(rapid.SampledFrom([]string{"init1", "sidecar", "init2", "b", "debug"}), rapid.ID).Draw(t, "containers"), "a")
		in := status.Input{
			Pod:   newPod(rapid.SampledFrom([]v1.RestartPolicy{always, onFailure, never}).Draw(t, "policy"), names...),
			State: &nodekit.PodState{}, Now: epoch,
		}
		in.Pod.Spec.Containers[0].ReadinessProbe = &v1.Probe{}
		in.Pod.Status.Conditions = []v1.PodCondition{{Type: "theirs", Status: v1.ConditionTrue}}
		attempts := map[string]int32{}
		pick := func(t *rapid.T) *instance {
			i := in.State.Newest(rapid.SampledFrom(names).Draw(t, "name"))
			if i == nil || i.Phase == nodekit.ContainerExited {
				t.Skip()
			}
			return i
		}
		t.Repeat(map[string]func(*rapid.T){
			"create": func(t *rapid.T) {
				name := rapid.SampledFrom(names).Draw(t, "name")
				if last := in.State.Newest(name); in.Ending || in.Failure != nil || last != nil && last.Phase != nodekit.ContainerExited ||
					in.Previous != nil && isTerminal(in.Previous) {
					t.Skip()
				}
				i := newInstance(name, attempts[name], rapid.SampledFrom([]nodekit.ContainerPhase{nodekit.ContainerCreated, nodekit.ContainerRunning}).Draw(t, "phase"))
				attempts[name]++
				if len(in.State.Sandboxes) > 0 {
					i.Sandbox = in.State.Sandboxes[0].ID
				}
				in.State.Containers = slices.Insert(in.State.Containers, 0, i)
			},
			"exit": func(t *rapid.T) {
				i := pick(t)
				i.Phase, i.ExitCode, i.FinishedAt = nodekit.ContainerExited, rapid.Int32Range(0, 1).Draw(t, "code"), in.Now
			},
			"lose track": func(t *rapid.T) { pick(t).Phase = nodekit.ContainerUnknown },
			"forget the oldest": func(t *rapid.T) {
				if len(in.State.Containers) == 0 {
					t.Skip()
				}
				in.State.Containers = in.State.Containers[:len(in.State.Containers)-1]
			},
			"new sandbox": func(*rapid.T) {
				in.State.Sandboxes = slices.Insert(in.State.Sandboxes, 0, nodekit.SandboxState{ID: nodekit.SandboxID(in.Now.String()), Ready: true})
			},
			"probe": func(t *rapid.T) {
				in.Verdicts = nodekit.Verdicts{pick(t).ID: {Readiness: nodekit.Verdict(rapid.IntRange(0, 2).Draw(t, "verdict"))}}
			},
			"wait": func(t *rapid.T) {
				in.Waiting = waiting(rapid.SampledFrom(append(names, "none")).Draw(t, "name"), "CrashLoopBackOff")
			},
			"hold": func(*rapid.T) { in.Held = !in.Held },
			"end": func(t *rapid.T) {
				switch rapid.IntRange(0, 15).Draw(t, "how") {
				case 7:
					in.Ending = true
				case 8:
					in.Failure = &status.Failure{Reason: "Evicted", Disruption: true}
				}
			},
			"": func(t *rapid.T) {
				in.Now = in.Now.Add(1500 * time.Millisecond)
				in.Previous = checkCompute(t, in)
			},
		})
	})
}

func checkCompute(t *rapid.T, in status.Input) *v1.PodStatus {
	pod, previous := in.Pod.DeepCopy(), in.Previous.DeepCopy()
	got := status.Compute(in)
	if !cmp.Equal(pod, in.Pod) || !cmp.Equal(previous, in.Previous) {
		t.Fatal("Compute changed its input")
	}

	// What the API server gives back after an agent restart yields the same status.
	again := in
	again.Previous, again.Now = &v1.PodStatus{}, in.Now.Add(time.Hour)
	encoded, _ := json.Marshal(got)
	if err := json.Unmarshal(encoded, again.Previous); err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(got, status.Compute(again)); diff != "" {
		t.Fatalf("computing again changed the status:\n%s", diff)
	}

	anyRunning := slices.ContainsFunc(in.State.Containers, func(i instance) bool { return i.Phase == nodekit.ContainerRunning })
	wasTerminal := previous != nil && isTerminal(previous)
	switch {
	case isTerminal(got) && !wasTerminal && (in.Held || anyRunning):
		t.Fatalf("terminal too soon: %s", summary(got))
	case !isTerminal(got) && (in.Ending || in.Failure != nil) && !in.Held && !anyRunning:
		t.Fatalf("an ended pod is not terminal: %s", summary(got))
	case wasTerminal && (got.Phase != previous.Phase || got.Reason != previous.Reason):
		t.Fatalf("went from %s to %s", summary(previous), summary(got))
	case isTerminal(got) && (isTrue(got, v1.PodReady) || isTrue(got, v1.ContainersReady)):
		t.Fatalf("terminal and ready: %s", summary(got))
	case isTrue(got, v1.DisruptionTarget) && got.Phase != v1.PodFailed:
		t.Fatalf("DisruptionTarget came before the phase: %s", summary(got))
	case !isTrue(got, "theirs"):
		t.Fatal("another's condition is lost")
	}
	if previous != nil {
		checkTransition(t, in, previous, got)
	}
	return got
}

func checkTransition(t *rapid.T, in status.Input, previous, got *v1.PodStatus) {
	if !got.StartTime.Equal(previous.StartTime) {
		t.Fatal("the start time moved")
	}
	for _, before := range previous.Conditions {
		now := condition(got, before.Type)
		if (now.Status == before.Status) != now.LastTransitionTime.Equal(&before.LastTransitionTime) {
			t.Fatalf("the transition time doesn't follow the status: %v, then %v", before, now)
		}
	}
	for i, before := range containers(previous) {
		now := containers(got)[i]
		if refusesTransition(in.Pod, &before, &now) {
			t.Fatalf("the API server refuses %s after %s", summary(got), summary(previous))
		}
		if hasRun := before.State.Waiting == nil || before.LastTerminationState.Terminated != nil; hasRun && now.RestartCount < before.RestartCount {
			t.Fatalf("the restart count of %s fell", now.Name)
		}
	}
}

// refusesTransition is the API server's rule for container states.
func refusesTransition(pod *v1.Pod, before, now *v1.ContainerStatus) bool {
	end := before.State.Terminated
	if end == nil || now.State.Terminated != nil || now.Name == "sidecar" {
		return false
	}
	policy := pod.Spec.RestartPolicy
	return now.Name == "debug" || policy == never || policy == onFailure && end.ExitCode == 0
}
