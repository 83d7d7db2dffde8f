package agent_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/agent"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/node/config"
	"github.com/nodekit/nodekit/pod/source"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// hanger is a vendor's code that hangs in one place, until it is freed.
type hanger struct {
	where         string
	freed         chan struct{}
	admissionTime time.Duration
}

func (h hanger) hangIn(place string) {
	if place == h.where {
		<-h.freed
	}
}

func (hanger) HookName() string { return "hanger" }

func (h hanger) AdmitPod(context.Context, nodekit.AdmitArgs) error {
	h.hangIn("admission")
	time.Sleep(h.admissionTime)
	return nil
}

func (h hanger) Begin(ctx context.Context, op nodekit.Operation) context.Context {
	if op.Kind == nodekit.OperationStep {
		h.hangIn("the step " + op.Name)
	}
	return ctx
}

func (hanger) End(context.Context, nodekit.Operation, nodekit.OperationResult) {}

// bubbleNode is an agent with no API server, inside a synctest bubble.
type bubbleNode struct {
	*agent.Agent
	runtime   *critest.Runtime
	feed      *source.Feed
	explainer http.Handler
}

// newBubbleNode returns a node that does not run yet.
func newBubbleNode(t *testing.T, vendor hanger, changes ...func(*agent.Builder)) *bubbleNode {
	n := &bubbleNode{runtime: critest.Start(critest.Options{})}
	t.Cleanup(n.runtime.Close)
	dir := t.TempDir()
	cfg, _, err := config.New(&v1beta1.KubeletConfiguration{
		ContainerRuntimeEndpoint:    critest.Endpoint,
		PodLogsDir:                  filepath.Join(dir, "logs"),
		ResolverConfig:              new(""),
		EnableServer:                new(false),
		HealthzPort:                 new(int32(0)),
		EvictionHard:                map[string]string{},
		ImageGCHighThresholdPercent: new(int32(100)),
	}, config.Node{Name: "node-1", RootDir: filepath.Join(dir, "root"), IPs: []netip.Addr{netip.MustParseAddr("127.0.0.1")}})
	check.Must(t, err)
	n.Agent, err = agent.New(t.Context(), cfg, nil, agent.Options{
		Unprivileged: true, NoLocalSockets: true, Dial: n.runtime.Dial,
		Hooks: []nodekit.Hook{vendor}, Observer: vendor,
		Setup: func(_ context.Context, b *agent.Builder) (err error) {
			b.Pods.Subscribe(func(_, _ *nodekit.PodSnapshot) { vendor.hangIn("a subscriber") })
			for _, change := range changes {
				change(b)
			}
			n.explainer = b.Explainer
			n.feed, err = b.Sources.NewFeed("test")
			return err
		},
	})
	check.Must(t, err)
	return n
}

func (n *bubbleNode) start(t *testing.T) {
	done := make(chan error)
	go func() { done <- n.Run(t.Context()) }()
	t.Cleanup(func() { check.Must(t, <-done) })
	time.Sleep(time.Minute)
}

func (n *bubbleNode) explain(pod string) string {
	answer := httptest.NewRecorder()
	n.explainer.ServeHTTP(answer, httptest.NewRequest(http.MethodGet, "/explain?pod="+pod, nil))
	return answer.Body.String()
}

func TestLongQueueThatMovesIsHealthy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newBubbleNode(t, hanger{admissionTime: time.Minute})
		n.start(t)
		var pods []*v1.Pod
		for i := range 10 {
			pods = append(pods, newPod(fmt.Sprint("web-", i)))
		}
		check.Must(t, n.feed.Replace(pods...))
		for range len(pods) + 1 {
			time.Sleep(time.Minute)
			check.Must(t, n.Healthy())
		}
		check.Equal(t, "containers", len(n.runtime.Containers()), len(pods))
	})
}

func TestHealthFailsOnlyForWhatHoldsUpAllPods(t *testing.T) {
	for where, want := range map[string]string{
		"admission":               "syncloop: sync Loop took longer than expected: the admission of one pod",
		"the step Admit":          "syncloop: sync Loop took longer than expected: the dispatcher",
		"a subscriber":            "store: ",
		"the step StartContainer": "<nil>",
	} {
		t.Run(where, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				vendor := hanger{where: where, freed: make(chan struct{})}
				n := newBubbleNode(t, vendor)
				n.start(t)
				go func() { _ = n.feed.Replace(newPod("web")) }() // The runtime will show that it worked.
				time.Sleep(time.Minute)
				check.Must(t, n.Healthy())
				time.Sleep(6 * time.Minute)
				check.Contains(t, "the agent's health", fmt.Sprint(n.Healthy()), want)

				close(vendor.freed)
				time.Sleep(time.Minute)
				check.Must(t, n.Healthy())
				check.Equal(t, "containers", len(n.runtime.Containers()), 1)
			})
		})
	}
}

func TestLostRuntimeIsWorthOneRestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newBubbleNode(t, hanger{})
		n.runtime.Down()
		n.start(t)
		time.Sleep(10 * time.Minute)
		check.Must(t, n.Healthy())

		n.runtime.Up()
		time.Sleep(time.Minute)
		n.runtime.Down()
		time.Sleep(2 * time.Minute)
		check.Must(t, n.Healthy())
		time.Sleep(4 * time.Minute)
		check.Contains(t, "the agent's health", fmt.Sprint(n.Healthy()), "runtime: the runtime's pods have not been listed")
		check.Contains(t, "the node's troubles", n.explain(""), "The agent fails a health check.\n  last error: runtime: ")

		n.runtime.Up()
		time.Sleep(time.Minute)
		check.Must(t, n.Healthy())
	})
}
