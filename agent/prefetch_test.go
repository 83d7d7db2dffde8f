package agent_test

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/agent"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// vetsImages stands for a hook that may refuse or rename an image.
type vetsImages struct{}

func (vetsImages) HookName() string                                                { return "vendor" }
func (vetsImages) ConfigureContainer(context.Context, nodekit.ContainerArgs) error { return nil }

// annotatesSandboxes stands for a hook that changes how the runtime pulls.
type annotatesSandboxes struct{}

func (annotatesSandboxes) HookName() string { return "vendor" }

func (annotatesSandboxes) ConfigureSandbox(_ context.Context, args nodekit.SandboxArgs) error {
	args.Options.Annotations = map[string]string{"vendor": "lazy"}
	return nil
}

func TestEarlyPullsDoNotGoRoundAVendorsHooks(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*agent.Builder)
		// want has the pulls, each with its sandbox's annotation, while the init container runs.
		want []string
	}{
		"no hook":            {func(*agent.Builder) {}, []string{"init:1", "app:1"}},
		"hook after images":  {func(b *agent.Builder) { b.AddHook(vetsImages{}) }, []string{"init:1", "app:1"}},
		"hook before images": {func(b *agent.Builder) { b.AddHookBefore(agent.ImageHook, vetsImages{}) }, []string{"init:1"}},
		"hook on sandboxes":  {func(b *agent.Builder) { b.AddHook(annotatesSandboxes{}) }, []string{"init:1lazy", "app:1lazy"}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				n := newBubbleNode(t, hanger{}, c.change)
				var mu sync.Mutex
				var pulls []string
				critest.Before(n.runtime, func(_ context.Context, r *runtimeapi.PullImageRequest) error {
					mu.Lock()
					defer mu.Unlock()
					pulls = append(pulls, r.Image.UserSpecifiedImage+r.SandboxConfig.GetAnnotations()["vendor"])
					return nil
				})
				n.start(t)
				pod := newPod("web")
				pod.Spec.InitContainers = []v1.Container{{Name: "init", Image: "init:1"}}
				check.Must(t, n.feed.Replace(pod))
				time.Sleep(time.Minute)
				mu.Lock()
				defer mu.Unlock()
				check.Equal(t, "pulls", pulls, c.want)
			})
		})
	}
}
