package criclient_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"pgregory.net/rapid"

	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/criclient/critest"
)

// small has room in a message for three bulky items, but not four.
func small() critest.Options   { return critest.Options{MaxMessageSize: 40_000} }
func bulky() map[string]string { return padding(10_000) }

func (l listed) wantPartial(t *testing.T, want ...string) {
	t.Helper()
	if !errors.Is(l.err, criclient.ErrPartialList) {
		t.Fatalf("got error %v, want ErrPartialList", l.err)
	}
	l.wantIDs(t, want)
}

func TestLargeAnnotations(t *testing.T) {
	onBothRuntimes(t, critest.Options{}, func(t *testing.T, n *node) {
		sandboxes, containers := n.pods(120, 1, running, padding(200_000))
		n.containers(t.Context(), nil).wantWhole(t, containers...)
		n.containerStats(t.Context(), nil).wantWhole(t, containers...)
		n.sandboxStats(t.Context(), nil).wantWhole(t, sandboxes...)
	})
}

func TestRefusalMidStreamRepeatsNothing(t *testing.T) {
	inBubble(t, critest.Options{BatchSize: 4}, func(t *testing.T, n *node) {
		_, want := n.pods(6, 2, running, nil)
		critest.After(n.Runtime, func(_ context.Context, r *runtimeapi.StreamContainersRequest) error {
			if r.GetFilter().GetPodSandboxId() == "" {
				return status.Error(codes.ResourceExhausted, "the second batch is too large")
			}
			return nil
		})
		n.containers(t.Context(), nil).wantWhole(t, want...)
	})
}

func TestContainerThatExitsBetweenPartsIsListed(t *testing.T) {
	for part := range 5 {
		inBubble(t, small(), func(t *testing.T, n *node) {
			_, alive := n.pods(3, 1, running, bulky())
			_, dead := n.pods(2, 1, exited, bulky())
			critest.Before(n.Runtime, func(context.Context, *runtimeapi.StreamContainersRequest) error {
				if n.Calls() == part+1 {
					return n.Exit(alive[0], critest.Exit{})
				}
				return nil
			})
			n.containers(t.Context(), nil).wantWhole(t, slices.Concat(alive, dead)...)
			wantCalls(t, n, 5)
		})
	}
}

func TestOneOversizeSandboxHidesOnlyItsOversizeState(t *testing.T) {
	onBothRuntimes(t, small(), func(t *testing.T, n *node) {
		_, others := n.pods(5, 1, exited, bulky())
		crowded, _ := n.pod("crowded", 4, exited, bulky())
		alive := n.container(crowded, "crowded", running, bulky())
		n.containers(t.Context(), nil).wantPartial(t, append(others, alive)...)
		n.containers(t.Context(), &runtimeapi.ContainerFilter{PodSandboxId: crowded}).wantPartial(t, alive)
		n.containerStats(t.Context(), nil).wantPartial(t, others...)
		n.containerStats(t.Context(), &runtimeapi.ContainerStatsFilter{PodSandboxId: crowded}).wantPartial(t)
		n.sandboxStats(t.Context(), &runtimeapi.PodSandboxStatsFilter{Id: crowded}).wantPartial(t)
	})
}

func TestOversizeSandboxList(t *testing.T) {
	onBothRuntimes(t, small(), func(t *testing.T, n *node) {
		ctx := t.Context()
		var sandboxes, containers []string
		add := func(state runtimeapi.PodSandboxState) {
			uid := fmt.Sprint("pod-", len(sandboxes))
			sandbox := n.sandbox(uid, state, bulky())
			sandboxes, containers = append(sandboxes, sandbox), append(containers, n.container(sandbox, uid, running, nil))
		}
		for range 3 {
			add(ready)
			add(notReady)
		}
		n.sandboxes(ctx, nil).wantWhole(t, sandboxes...)

		add(ready)
		empty := n.sandbox("empty", ready, bulky())
		n.sandboxes(ctx, nil).wantPartial(t, sandboxes...)
		n.sandboxes(ctx, &runtimeapi.PodSandboxFilter{LabelSelector: map[string]string{uidLabel: "empty"}}).wantWhole(t, empty)
		n.containers(ctx, nil).wantWhole(t, containers...)

		// Now the containers need the sandboxes, whose list is partial.
		for i, sandbox := range sandboxes {
			containers = append(containers, n.container(sandbox, fmt.Sprint("pod-", i), exited, bulky()))
		}
		n.container(empty, "empty", exited, bulky())
		n.containers(ctx, nil).wantPartial(t, containers...)
	})
}

func TestListsWithNoFilterToSplitBy(t *testing.T) {
	inBubble(t, critest.Options{MaxMessageSize: 100}, func(t *testing.T, n *node) {
		n.pods(2, 1, running, nil)
		n.AddImage(&runtimeapi.Image{Id: "large", Spec: &runtimeapi.ImageSpec{Annotations: bulky()}})
		n.sandboxMetrics(t.Context()).wantPartial(t)
		n.images(t.Context()).wantPartial(t)
	})
}

func TestFailureOfOnePart(t *testing.T) {
	inBubble(t, small(), func(t *testing.T, n *node) {
		sandboxes, containers := n.pods(5, 1, running, bulky())
		failFirst := func(code codes.Code) (remove func()) {
			return critest.Before(n.Runtime, func(_ context.Context, r *runtimeapi.StreamContainersRequest) error {
				if r.GetFilter().GetPodSandboxId() == sandboxes[0] {
					return status.Error(code, "injected")
				}
				return nil
			})
		}
		remove := failFirst(codes.Internal)
		wantCode(t, n.containers(t.Context(), nil).err, codes.Internal)
		remove()

		remove = failFirst(codes.NotFound) // removed meanwhile
		n.containers(t.Context(), nil).wantWhole(t, containers[1:]...)
		remove()

		critest.Before(n.Runtime, always[*runtimeapi.StreamPodSandboxesRequest](codes.Internal))
		wantCode(t, n.containers(t.Context(), nil).err, codes.Internal)
	})
}

// Whatever the sizes and the filter, a list repeats nothing, invents nothing,
// and is either whole or says that it may not be.
func TestListsAreWholeOrSaySo(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		opts := small()
		opts.Legacy, opts.BatchSize = rapid.Bool().Draw(t, "legacy"), rapid.IntRange(1, 8).Draw(t, "batch")
		n := newNode(opts)
		defer n.Close()

		uids := rapid.SampledFrom([]string{"a", "b"})
		sizes := rapid.SampledFrom([]int{0, 10_000, 10_000, 10_000, 25_000, 50_000})
		sandboxStates := rapid.SampledFrom([]runtimeapi.PodSandboxState{ready, notReady})
		containerStates := rapid.Map(rapid.Int32Range(0, 3), func(i int32) runtimeapi.ContainerState { return runtimeapi.ContainerState(i) })
		containerFilter, sandboxFilter := &runtimeapi.ContainerFilter{}, &runtimeapi.PodSandboxFilter{}
		onlyA := rapid.Bool().Draw(t, "by label")
		if onlyA {
			containerFilter.LabelSelector = map[string]string{uidLabel: "a"}
			sandboxFilter.LabelSelector = containerFilter.GetLabelSelector()
		}
		anyState := rapid.Bool().Draw(t, "any state")
		if !anyState {
			containerFilter.State = &runtimeapi.ContainerStateValue{State: containerStates.Draw(t, "wanted")}
			sandboxFilter.State = &runtimeapi.PodSandboxStateValue{State: sandboxStates.Draw(t, "wanted")}
		}

		var sandboxes, containers, stats []string
		for range rapid.IntRange(0, 8).Draw(t, "pods") {
			uid, state := uids.Draw(t, "uid"), sandboxStates.Draw(t, "state")
			sandbox, selected := n.sandbox(uid, state, padding(sizes.Draw(t, "size")/2)), !onlyA || uid == "a"
			if selected && (anyState || state == sandboxFilter.GetState().GetState()) {
				sandboxes = append(sandboxes, sandbox)
			}
			for range rapid.IntRange(0, 5).Draw(t, "containers") {
				state := containerStates.Draw(t, "state")
				id := n.container(sandbox, uid, state, padding(sizes.Draw(t, "size")))
				if selected {
					stats = append(stats, id)
				}
				if selected && (anyState || state == containerFilter.GetState().GetState()) {
					containers = append(containers, id)
				}
			}
		}

		check := func(got listed, want []string) {
			if errors.Is(got.err, criclient.ErrPartialList) {
				got.wantIDs(t, slices.DeleteFunc(want, func(id string) bool { return !slices.Contains(got.ids, id) }))
			} else {
				got.wantWhole(t, want...)
			}
		}
		check(n.containers(t.Context(), containerFilter), containers)
		check(n.sandboxes(t.Context(), sandboxFilter), sandboxes)
		check(n.containerStats(t.Context(), &runtimeapi.ContainerStatsFilter{LabelSelector: containerFilter.GetLabelSelector()}), stats)
	})
}
