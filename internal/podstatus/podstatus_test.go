package podstatus

import (
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"
)

func TestRunningCoversEveryKindOfContainer(t *testing.T) {
	running := v1.ContainerState{Running: &v1.ContainerStateRunning{}}
	status := &v1.PodStatus{
		InitContainerStatuses:      []v1.ContainerStatus{{ContainerID: "cri://exited"}, {ContainerID: "cri://sidecar", State: running}},
		ContainerStatuses:          []v1.ContainerStatus{{ContainerID: "malformed", State: running}, {ContainerID: "cri://app", State: running}},
		EphemeralContainerStatuses: []v1.ContainerStatus{{ContainerID: "cri://debugger", State: running}},
	}
	var got []string
	for _, status := range []*v1.PodStatus{nil, status} {
		for id := range Running(status) {
			got = append(got, id.ID)
		}
	}
	if want := []string{"sidecar", "app", "debugger"}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestTerminal(t *testing.T) {
	if Terminal(nil) {
		t.Error("no status counts as terminal")
	}
	for phase, want := range map[v1.PodPhase]bool{v1.PodPending: false, v1.PodRunning: false, v1.PodSucceeded: true, v1.PodFailed: true} {
		if got := Terminal(&v1.PodStatus{Phase: phase}); got != want {
			t.Errorf("%s: got %t", phase, got)
		}
	}
}
