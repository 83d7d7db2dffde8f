package criclient_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/criclient/critest"
)

// A reader takes events only when the test asks for them.
type reader chan criclient.Event

func (n *node) watch(ctx context.Context) reader {
	events := make(reader)
	go func() {
		defer close(events)
		for event := range n.client.Events(ctx) {
			select {
			case events <- event:
			case <-ctx.Done():
			}
		}
	}()
	return events
}

// take returns what arrives within two seconds.
func (r reader) take() []criclient.Event {
	var events []criclient.Event
	for timeout := time.After(2 * time.Second); ; {
		select {
		case event := <-r:
			events = append(events, event)
		case <-timeout:
			return events
		}
	}
}

func (r reader) want(t *testing.T, want ...criclient.EventType) []criclient.Event {
	t.Helper()
	events := r.take()
	var got []criclient.EventType
	for _, event := range events {
		got = append(got, event.Type)
	}
	if !slices.Equal(got, want) {
		t.Fatalf("got events %v, want %v", got, want)
	}
	return events
}

func (n *node) runSandbox(t *testing.T, uid string) string {
	t.Helper()
	response, err := n.client.RuntimeService().RunPodSandbox(t.Context(), &runtimeapi.RunPodSandboxRequest{
		Config: &runtimeapi.PodSandboxConfig{Metadata: &runtimeapi.PodSandboxMetadata{Uid: uid}},
	})
	if err != nil {
		t.Fatal(err)
	}
	return response.GetPodSandboxId()
}

func TestEventsNameTheirPod(t *testing.T) {
	inBubble(t, critest.Options{}, func(t *testing.T, n *node) {
		events := n.watch(t.Context())
		events.want(t, criclient.Relist)
		time.Sleep(24 * time.Hour) // no deadline applies

		sandbox := n.runSandbox(t, "a")
		container := n.container(sandbox, "a", running, nil)
		if _, err := n.client.RuntimeService().RemovePodSandbox(t.Context(), &runtimeapi.RemovePodSandboxRequest{PodSandboxId: sandbox}); err != nil {
			t.Fatal(err)
		}
		want := []criclient.Event{
			{Type: criclient.Created, ContainerID: sandbox, SandboxID: sandbox, PodUID: "a"},
			{Type: criclient.Started, ContainerID: sandbox, SandboxID: sandbox, PodUID: "a"},
			{Type: criclient.Stopped, ContainerID: container, SandboxID: sandbox, PodUID: "a"},
			{Type: criclient.Stopped, ContainerID: sandbox, SandboxID: sandbox, PodUID: "a"},
			{Type: criclient.Deleted, ContainerID: container, SandboxID: sandbox, PodUID: "a"},
			{Type: criclient.Deleted, ContainerID: sandbox, SandboxID: sandbox, PodUID: "a"},
		}
		if got := events.take(); !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
		wantCalls(t, n, 1, "GetContainerEvents")
	})
}

func TestRelistComesBeforeReplayedEvents(t *testing.T) {
	inBubble(t, critest.Options{}, func(t *testing.T, n *node) {
		n.runSandbox(t, "a")
		n.watch(t.Context()).want(t, criclient.Relist, criclient.Created, criclient.Started)
	})
}

func TestEventsReconnect(t *testing.T) {
	inBubble(t, critest.Options{}, func(t *testing.T, n *node) {
		n.Down()
		events := n.watch(t.Context())
		wantCode(t, events.want(t, criclient.Interrupted)[0].Err, codes.Unavailable)
		time.Sleep(10 * time.Minute)
		n.Up()
		events.want(t, criclient.Relist)

		for i := range 20 { // the kubelet gives up after five
			n.BreakEvents()
			events.want(t, criclient.Interrupted, criclient.Relist)
			n.Down()
			n.Up()
			events.want(t, criclient.Interrupted, criclient.Relist)
			n.runSandbox(t, fmt.Sprint(i))
			events.want(t, criclient.Created, criclient.Started)
		}
	})
}

func TestRefusedStreamBacksOffAndNeverClaimsToFlow(t *testing.T) {
	inBubble(t, critest.Options{}, func(t *testing.T, n *node) {
		heal := critest.Before(n.Runtime, always[*runtimeapi.GetEventsRequest](codes.Unavailable))
		events := n.watch(t.Context())
		time.Sleep(time.Minute)
		events.want(t, criclient.Interrupted)
		if calls := n.Calls(); calls > 85 {
			t.Errorf("%d attempts in a minute", calls)
		}
		heal()
		events.want(t, criclient.Relist)
	})
}

func TestEventsAreTriedAgainOnlyAfterARestart(t *testing.T) {
	inBubble(t, critest.Options{Legacy: true}, func(t *testing.T, n *node) {
		events := n.watch(t.Context())
		wantCode(t, events.want(t, criclient.Interrupted)[0].Err, codes.Unimplemented)
		time.Sleep(time.Hour)
		wantCalls(t, n, 1)

		n.Down()
		n.Up()
		events.want(t)

		n.Down()
		n.SetLegacy(false)
		time.Sleep(time.Minute)
		n.Up()
		events.want(t, criclient.Relist)
	})
}

func TestStalledReaderNeverBlocksTheRuntime(t *testing.T) {
	inBubble(t, critest.Options{}, func(t *testing.T, n *node) {
		events := n.watch(t.Context())
		events.want(t, criclient.Relist)

		const removed = 5000 // an event each
		_, containers := n.pods(removed, 1, exited, nil)
		for _, id := range containers {
			if _, err := n.client.RuntimeService().RemoveContainer(t.Context(), &runtimeapi.RemoveContainerRequest{ContainerId: id}); err != nil {
				t.Fatal(err)
			}
		}
		synctest.Wait()

		// One event was in the reader's hand, and the Relist replaced the next 4097.
		got := events.take()
		if len(got) < 2 || got[0].ContainerID != containers[0] || got[1].Type != criclient.Relist {
			t.Fatalf("got %v, want the first removal and a Relist", got[:min(2, len(got))])
		}
		if !slices.EqualFunc(got[2:], containers[4098:], func(e criclient.Event, id string) bool { return e.ContainerID == id }) {
			t.Errorf("got %d events after the Relist, want the last %d in order", len(got)-2, removed-4098)
		}
	})
}

func TestEventsEnd(t *testing.T) {
	onBothRuntimes(t, critest.Options{}, func(t *testing.T, n *node) {
		for range n.client.Events(t.Context()) {
			break
		}

		ctx, cancel := context.WithCancel(t.Context())
		canceled, closed := n.watch(ctx), n.watch(t.Context())
		canceled.take()
		closed.take()
		cancel()
		if event, open := <-canceled; open {
			t.Errorf("got %v after cancelling", event)
		}
		n.client.Close()
		if event, open := <-closed; open {
			t.Errorf("got %v after Close", event)
		}
	})
}
