package criclient_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/criclient/critest"
)

// A kind is one of the six lists, on a node with five items of each.
type kind struct {
	stream, unary string
	list          func(context.Context) listed
	want          []string
}

func forEachKind(t *testing.T, test func(*testing.T, *node, kind)) {
	for _, name := range []string{"containers", "sandboxes", "container stats", "sandbox stats", "sandbox metrics", "images"} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, critest.Options{BatchSize: 2}, func(t *testing.T, n *node) {
				sandboxes, containers := n.pods(5, 1, running, nil)
				var images []string
				for i := range 5 {
					images = append(images, fmt.Sprint("image-", i))
					n.AddImage(&runtimeapi.Image{Id: images[i]})
				}
				test(t, n, map[string]kind{
					"containers":      {"StreamContainers", "ListContainers", func(ctx context.Context) listed { return n.containers(ctx, nil) }, containers},
					"sandboxes":       {"StreamPodSandboxes", "ListPodSandbox", func(ctx context.Context) listed { return n.sandboxes(ctx, nil) }, sandboxes},
					"container stats": {"StreamContainerStats", "ListContainerStats", func(ctx context.Context) listed { return n.containerStats(ctx, nil) }, containers},
					"sandbox stats":   {"StreamPodSandboxStats", "ListPodSandboxStats", func(ctx context.Context) listed { return n.sandboxStats(ctx, nil) }, sandboxes},
					"sandbox metrics": {"StreamPodSandboxMetrics", "ListPodSandboxMetrics", n.sandboxMetrics, sandboxes},
					"images":          {"StreamImages", "ListImages", n.images, images},
				}[name])
			})
		})
	}
}

func TestListIsOneStream(t *testing.T) {
	forEachKind(t, func(t *testing.T, n *node, k kind) {
		k.list(t.Context()).wantWhole(t, k.want...)
		wantCalls(t, n, 1, k.stream)
		wantCalls(t, n, 1)
	})
}

func TestUnaryFallbackLastsUntilReconnect(t *testing.T) {
	forEachKind(t, func(t *testing.T, n *node, k kind) {
		upgrade := critest.Before(n.Runtime, func(ctx context.Context, request proto.Message) error {
			if string(proto.MessageName(request).Name()) == k.stream+"Request" {
				return always[proto.Message](codes.Unimplemented)(ctx, request)
			}
			return nil
		})
		for range 3 {
			k.list(t.Context()).wantWhole(t, k.want...)
			time.Sleep(time.Hour)
		}
		wantCalls(t, n, 1, k.stream)
		wantCalls(t, n, 3, k.unary)

		n.Down()
		upgrade()
		n.Up()
		synctest.Wait()
		k.list(t.Context()).wantWhole(t, k.want...)
		wantCalls(t, n, 2, k.stream)
		wantCalls(t, n, 3, k.unary)
	})
}

func TestFallbackIsPerList(t *testing.T) {
	inBubble(t, critest.Options{}, func(t *testing.T, n *node) {
		critest.Before(n.Runtime, always[*runtimeapi.StreamPodSandboxMetricsRequest](codes.Unimplemented))
		n.sandboxMetrics(t.Context()).wantWhole(t)
		n.containers(t.Context(), nil).wantWhole(t)
		wantCalls(t, n, 0, "ListContainers")
	})
}

func TestBrokenStreamIsAnError(t *testing.T) {
	forEachKind(t, func(t *testing.T, n *node, k kind) {
		for _, code := range []codes.Code{codes.Unavailable, codes.Unimplemented, codes.NotFound} {
			remove := critest.After(n.Runtime, always[proto.Message](code))
			got := k.list(t.Context())
			wantCode(t, got.err, code)
			if len(got.ids) != 2 || errors.Is(got.err, criclient.ErrPartialList) {
				t.Errorf("got %d items and %v, want the first batch and a plain error", len(got.ids), got.err)
			}
			remove()
		}
		wantCalls(t, n, 0, k.unary)
	})
}

func TestRuntimeDeathMidStreamIsAnError(t *testing.T) {
	forEachKind(t, func(t *testing.T, n *node, k kind) {
		critest.After(n.Runtime, hang)
		time.AfterFunc(time.Second, n.Down)
		wantCode(t, k.list(t.Context()).err, codes.Unavailable)
	})
}

func TestLeavingTheLoopEndsTheCall(t *testing.T) {
	inBubble(t, critest.Options{BatchSize: 1}, func(t *testing.T, n *node) {
		n.pods(3, 1, running, nil)
		ended := make(chan struct{})
		critest.After(n.Runtime, func(ctx context.Context, _ proto.Message) error {
			defer close(ended)
			return critest.Hang(ctx)
		})
		for range n.client.Containers(t.Context(), nil) {
			break
		}
		<-ended // or the bubble deadlocks
	})
}

func TestFiltersTakeOneCall(t *testing.T) {
	onBothRuntimes(t, critest.Options{}, func(t *testing.T, n *node) {
		sandboxes, containers := n.pods(3, 1, running, nil)
		dead := n.container(sandboxes[0], "pod-0", exited, nil)
		ctx, pod1 := t.Context(), map[string]string{uidLabel: "pod-1"}
		check := func() {
			n.containers(ctx, &runtimeapi.ContainerFilter{LabelSelector: pod1}).wantWhole(t, containers[1])
			n.containers(ctx, &runtimeapi.ContainerFilter{State: &runtimeapi.ContainerStateValue{State: exited}}).wantWhole(t, dead)
			n.sandboxes(ctx, &runtimeapi.PodSandboxFilter{LabelSelector: pod1}).wantWhole(t, sandboxes[1])
			n.containerStats(ctx, &runtimeapi.ContainerStatsFilter{PodSandboxId: sandboxes[2]}).wantWhole(t, containers[2])
			n.sandboxStats(ctx, &runtimeapi.PodSandboxStatsFilter{Id: sandboxes[2]}).wantWhole(t, sandboxes[2])
		}
		check()
		before := n.Calls()
		check()
		wantCalls(t, n, before+5)
	})
}

func TestIteratorCanBeUsedAgain(t *testing.T) {
	inBubble(t, critest.Options{MaxMessageSize: 4000}, func(t *testing.T, n *node) {
		_, want := n.pods(5, 1, running, padding(1000))
		items := n.client.Containers(t.Context(), nil)
		for range 2 {
			drain(items, (*runtimeapi.Container).GetId).wantWhole(t, want...)
		}
	})
}

// Finished jobs leave a sandbox each, so the split is as fine as it gets.
func TestDeadPodsAreListedWithoutStreaming(t *testing.T) {
	inBubble(t, critest.Options{Legacy: true, MaxMessageSize: 400_000}, func(t *testing.T, n *node) {
		var want []string
		annotations := padding(1000)
		for i := range 500 {
			uid := fmt.Sprint("job-", i)
			want = append(want, n.container(n.sandbox(uid, notReady, nil), uid, exited, annotations))
		}
		n.containers(t.Context(), nil).wantWhole(t, want...)
		wantCalls(t, n, 1+4+500, "ListContainers") // whole, by state, by sandbox
	})
}

func TestHundredThousandContainers(t *testing.T) {
	inBubble(t, critest.Options{}, func(t *testing.T, n *node) {
		_, want := n.pods(100, 1000, exited, padding(1300))
		n.containers(t.Context(), nil).wantWhole(t, want...)
		wantCalls(t, n, 1)
	})
}

// kubernetes#134750: once the list outgrew a message, nothing could be cleaned up.
func TestDeadContainersAreListedAndRemoved(t *testing.T) {
	onBothRuntimes(t, critest.Options{}, func(t *testing.T, n *node) {
		n.pods(185, 100, exited, padding(1000))
		_, alive := n.pod("alive", 1, running, nil)
		_, err := n.client.RuntimeService().ListContainers(t.Context(), &runtimeapi.ListContainersRequest{})
		wantCode(t, err, codes.ResourceExhausted)

		// Clean up from inside the loop, a sandbox at a time.
		n.DropEvents(true)
		dead, removed := 0, map[string]bool{}
		for c, err := range n.client.Containers(t.Context(), nil) {
			if err != nil {
				t.Fatal(err)
			}
			if c.GetState() != exited {
				continue
			}
			dead++
			if sandbox := c.GetPodSandboxId(); !removed[sandbox] {
				removed[sandbox] = true
				if _, err := n.client.RuntimeService().RemovePodSandbox(t.Context(), &runtimeapi.RemovePodSandboxRequest{PodSandboxId: sandbox}); err != nil {
					t.Fatal(err)
				}
			}
		}
		if dead != 18500 {
			t.Errorf("listed %d dead containers", dead)
		}
		n.containers(t.Context(), nil).wantWhole(t, alive...)
	})
}
