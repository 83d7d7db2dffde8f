package agent_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/agent"
	"github.com/nodekit/nodekit/agent/agenttest"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/node/explain"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// obstacle is a vendor's hook with one method that holds pods up. It knows nothing of explanations.
type obstacle struct {
	method string
	holdUp func() error
}

func (obstacle) HookName() string { return "vendor" }

func (o obstacle) call(method string) error {
	if method != o.method {
		return nil
	}
	return o.holdUp()
}

func (o obstacle) AdmitPod(context.Context, nodekit.AdmitArgs) error { return o.call("AdmitPod") }
func (o obstacle) PreparePod(context.Context, nodekit.PodArgs) error { return o.call("PreparePod") }
func (o obstacle) ReleasePod(context.Context, nodekit.EndArgs) error { return o.call("ReleasePod") }
func (o obstacle) CleanUpPod(context.Context, nodekit.EndArgs) error { return o.call("CleanUpPod") }
func (o obstacle) AmendStatus(nodekit.StatusArgs)                    { _ = o.call("AmendStatus") }

func (o obstacle) ConfigureSandbox(context.Context, nodekit.SandboxArgs) error {
	return o.call("ConfigureSandbox")
}

func (o obstacle) ConfigureContainer(context.Context, nodekit.ContainerArgs) error {
	return o.call("ConfigureContainer")
}

func (o obstacle) BeforeContainerStart(context.Context, nodekit.StartArgs) error {
	return o.call("BeforeContainerStart")
}

func awaitExplanation(t *testing.T, node *agenttest.Node, pod, want string) {
	t.Helper()
	var answer string
	err := wait.PollUntilContextTimeout(t.Context(), 20*time.Millisecond, time.Minute, true, func(ctx context.Context) (bool, error) {
		answer, _ = explain.Ask(ctx, explain.SocketPath(node.Config.RootDir), pod, explain.Text)
		return strings.Contains(answer, want), nil
	})
	if err != nil {
		t.Fatalf("the explanation lacks %q:\n%s", want, answer)
	}
}

func TestAVendorsHookIsNamedWhereverItHoldsAPodUp(t *testing.T) {
	for _, method := range []string{
		"AdmitPod", "PreparePod", "ConfigureSandbox", "ConfigureContainer", "BeforeContainerStart", "AmendStatus", "ReleasePod", "CleanUpPod",
	} {
		start := func(t *testing.T, holdUp func() error) *agenttest.Node {
			node := agenttest.Start(t, agent.Options{Hooks: []nodekit.Hook{obstacle{method, holdUp}}})
			pod := newPod("web")
			if method == "ReleasePod" || method == "CleanUpPod" {
				pod.Spec.ActiveDeadlineSeconds = new(int64(1))
			}
			node.Create(t, pod)
			return node
		}
		t.Run(method+" hangs", func(t *testing.T) {
			t.Parallel()
			node := start(t, func() error { <-t.Context().Done(); return nil })
			awaitExplanation(t, node, "web", fmt.Sprintf("under way:  hook vendor (%s)", method))
		})
		if method == "AmendStatus" {
			continue // It can't fail.
		}
		t.Run(method+" fails", func(t *testing.T) {
			t.Parallel()
			node := start(t, func() error { return errors.New("no licence") })
			awaitExplanation(t, node, "", fmt.Sprintf("failed in:  hook vendor (%s)\n    last error: ", method))
		})
	}
}

func TestAProbeIsExplained(t *testing.T) {
	node := agenttest.Start(t, agent.Options{})
	pod := newPod("web")
	never := v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"check"}}}
	pod.Spec.Containers[0].StartupProbe = &v1.Probe{ProbeHandler: never, InitialDelaySeconds: 3600, FailureThreshold: 360}
	node.Create(t, pod)
	awaitExplanation(t, node, "web", `- the startup probe of container "main" to pass`)
	awaitExplanation(t, node, "web", " of 120 min\n    next try:   in 60 min")
}

func TestTheNextTryOfAPullIsTheEndOfItsBackOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newBubbleNode(t, hanger{})
		critest.Before(n.runtime, func(context.Context, *runtimeapi.PullImageRequest) error { return errors.New("not found") })
		n.start(t)
		check.Must(t, n.feed.Replace(newPod("web")))
		// Pulls come after 0, 10, 30, 70 and 150 seconds.
		time.Sleep(72 * time.Second)
		check.Contains(t, "just after a pull", n.explain("web"), "next try:   in 78 s")
		time.Sleep(10 * time.Second)
		check.Contains(t, "between pulls", n.explain("web"), "next try:   in 68 s")
	})
}

func TestAPullThatWaitsForAnotherSaysSo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newBubbleNode(t, hanger{})
		critest.Before(n.runtime, func(ctx context.Context, _ *runtimeapi.PullImageRequest) error { return critest.Hang(ctx) })
		n.start(t)
		first, second := newPod("first"), newPod("second")
		second.Spec.Containers[0].Image = "other:1"
		check.Must(t, n.feed.Replace(first))
		time.Sleep(10 * time.Second)
		check.Must(t, n.feed.Replace(first, second))
		time.Sleep(20 * time.Second)
		check.Contains(t, "the first", n.explain("first"), "Image Pull app:1, 30 s\n")
		check.Equal(t, "the first waits its turn", strings.Contains(n.explain("first"), "under way:  Image AwaitTurn"), false)
		check.Contains(t, "the second", n.explain("second"), "Image Pull other:1, 20 s\n    under way:  Image AwaitTurn, 20 s\n")
	})
}
