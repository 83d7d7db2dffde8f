package criclient

import (
	"testing"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func TestOverflowKeepsAnInterruption(t *testing.T) {
	queue := newEventQueue()
	for range maxBacklog {
		queue.push(Event{Type: Stopped})
	}
	queue.push(Event{Type: Interrupted})
	if got, _ := queue.tryPop(); got.Type != Interrupted {
		t.Errorf("got %v, so the reader would not poll", got)
	}
}

func TestUnknownEventWithNoSandbox(t *testing.T) {
	got := eventFrom(&runtimeapi.ContainerEventResponse{
		ContainerId:        "c",
		ContainerEventType: 99,
		ContainersStatuses: []*runtimeapi.ContainerStatus{{Labels: map[string]string{podUIDLabel: "a"}}},
	})
	if want := (Event{Type: Changed, ContainerID: "c", PodUID: "a"}); got != want {
		t.Errorf("got %v, want %v", got, want)
	}
}
