package criclient_test

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/criclient/critest"
)

const (
	uidLabel = "io.kubernetes.pod.uid"

	ready    = runtimeapi.PodSandboxState_SANDBOX_READY
	notReady = runtimeapi.PodSandboxState_SANDBOX_NOTREADY
	running  = runtimeapi.ContainerState_CONTAINER_RUNNING
	exited   = runtimeapi.ContainerState_CONTAINER_EXITED
)

// A node is a fake runtime and a client of it.
type node struct {
	*critest.Runtime
	client *criclient.Client
	serial int
}

func newNode(opts critest.Options) *node {
	runtime := critest.Start(opts)
	return &node{Runtime: runtime, client: runtime.Client()}
}

// inBubble runs a test on a new node, with a fake clock.
func inBubble(t *testing.T, opts critest.Options, test func(*testing.T, *node)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		n := newNode(opts)
		defer n.Close()
		test(t, n)
	})
}

// onBothRuntimes runs a test with streaming and without.
func onBothRuntimes(t *testing.T, opts critest.Options, test func(*testing.T, *node)) {
	t.Helper()
	t.Run("streaming", func(t *testing.T) { inBubble(t, opts, test) })
	opts.Legacy = true
	t.Run("unary", func(t *testing.T) { inBubble(t, opts, test) })
}

func padding(size int) map[string]string {
	return map[string]string{"padding": strings.Repeat("x", size)}
}

func (n *node) sandbox(uid string, state runtimeapi.PodSandboxState, annotations map[string]string) string {
	n.serial++
	return n.AddSandbox(&runtimeapi.PodSandboxConfig{
		Metadata:    &runtimeapi.PodSandboxMetadata{Name: uid, Uid: uid, Attempt: uint32(n.serial)},
		Labels:      map[string]string{uidLabel: uid},
		Annotations: annotations,
	}, state)
}

// pod adds a ready sandbox with containers in one state, and returns their IDs.
func (n *node) pod(uid string, containers int, state runtimeapi.ContainerState, annotations map[string]string) (sandbox string, ids []string) {
	sandbox = n.sandbox(uid, ready, nil)
	for range containers {
		ids = append(ids, n.container(sandbox, uid, state, annotations))
	}
	return sandbox, ids
}

// pods is like pod for many pods, whose UIDs are pod-0, pod-1 and so on.
func (n *node) pods(count, containersEach int, state runtimeapi.ContainerState, annotations map[string]string) (sandboxes, containers []string) {
	for i := range count {
		sandbox, ids := n.pod(fmt.Sprint("pod-", i), containersEach, state, annotations)
		sandboxes, containers = append(sandboxes, sandbox), append(containers, ids...)
	}
	return sandboxes, containers
}

func (n *node) container(sandbox, uid string, state runtimeapi.ContainerState, annotations map[string]string) string {
	n.serial++
	return n.AddContainer(sandbox, &runtimeapi.ContainerConfig{
		Metadata:    &runtimeapi.ContainerMetadata{Name: "app", Attempt: uint32(n.serial)},
		Labels:      map[string]string{uidLabel: uid},
		Annotations: annotations,
	}, state)
}

// always is a hook that fails every call.
func always[R proto.Message](code codes.Code) func(context.Context, R) error {
	return func(context.Context, R) error { return status.Error(code, "injected") }
}

func hang(ctx context.Context, _ proto.Message) error { return critest.Hang(ctx) }

// A listed is the outcome of a list.
type listed struct {
	ids []string
	err error
}

// drain panics if the iterator breaks its contract about errors.
func drain[T any](items iter.Seq2[*T, error], id func(*T) string) listed {
	var l listed
	for item, err := range items {
		if l.err != nil || (item == nil) == (err == nil) {
			panic(fmt.Sprintf("got (%v, %v) after error %v", item, err, l.err))
		}
		if l.err = err; err == nil {
			l.ids = append(l.ids, id(item))
		}
	}
	return l
}

func (n *node) containers(ctx context.Context, filter *runtimeapi.ContainerFilter) listed {
	return drain(n.client.Containers(ctx, filter), (*runtimeapi.Container).GetId)
}

func (n *node) sandboxes(ctx context.Context, filter *runtimeapi.PodSandboxFilter) listed {
	return drain(n.client.Sandboxes(ctx, filter), (*runtimeapi.PodSandbox).GetId)
}

func (n *node) containerStats(ctx context.Context, filter *runtimeapi.ContainerStatsFilter) listed {
	return drain(n.client.ContainerStats(ctx, filter), func(s *runtimeapi.ContainerStats) string { return s.GetAttributes().GetId() })
}

func (n *node) sandboxStats(ctx context.Context, filter *runtimeapi.PodSandboxStatsFilter) listed {
	return drain(n.client.SandboxStats(ctx, filter), func(s *runtimeapi.PodSandboxStats) string { return s.GetAttributes().GetId() })
}

func (n *node) sandboxMetrics(ctx context.Context) listed {
	return drain(n.client.SandboxMetrics(ctx), (*runtimeapi.PodSandboxMetrics).GetPodSandboxId)
}

func (n *node) images(ctx context.Context) listed {
	return drain(n.client.Images(ctx, nil), (*runtimeapi.Image).GetId)
}

// failer is what *testing.T and *rapid.T share.
type failer interface {
	Helper()
	Fatalf(format string, args ...any)
}

func (l listed) wantIDs(t failer, want []string) {
	t.Helper()
	got, want := slices.Sorted(slices.Values(l.ids)), slices.Sorted(slices.Values(want))
	if len(got) != len(want) {
		t.Fatalf("got %d items, want %d (error: %v)", len(got), len(want), l.err)
	}
	if !slices.Equal(got, want) {
		t.Fatalf("items (-want +got):\n%s", cmp.Diff(want, got, cmpopts.EquateEmpty()))
	}
}

func (l listed) wantWhole(t failer, want ...string) {
	t.Helper()
	if l.err != nil {
		t.Fatalf("list failed: %v", l.err)
	}
	l.wantIDs(t, want)
}

func wantCode(t *testing.T, err error, want codes.Code) {
	t.Helper()
	if status.Code(err) != want {
		t.Fatalf("got error %v, want code %v", err, want)
	}
}

func wantCalls(t *testing.T, n *node, want int, methods ...string) {
	t.Helper()
	if got := n.Calls(methods...); got != want {
		t.Fatalf("got %d calls of %v, want %d", got, methods, want)
	}
}
