package lifecycle

import (
	"context"
	"maps"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// allocate returns how the pod should run. A change of a container's resources is
// news for the hooks, and may be the cure for its crashes.
func (w *worker) allocate(ctx context.Context, state *nodekit.PodState) nodekit.Allocation {
	allocation := nodekit.Allocation{Pod: w.pod}
	if w.mem.admitted {
		if w.mem.ending != nil {
			state = nil
		}
		allocation = w.m.hooks.allocate(ctx, w.pod, state)
	}
	before := w.allocated
	if w.allocated = allocation.Pod; before == nil || before == w.allocated {
		return allocation
	}
	for c := range podspec.All(w.allocated) {
		if old, ok := podspec.Find(before, c.Name); ok && !equality.Semantic.DeepEqual(&old.Resources, &c.Resources) {
			w.mem.podChanged = len(w.m.hooks.updaters) > 0
			w.mem.retryNow()
			maps.DeleteFunc(w.mem.crashDelays, func(key instanceKey, _ time.Duration) bool { return key.name == c.Name })
		}
	}
	return allocation
}

func (h *hooks) allocate(ctx context.Context, pod *v1.Pod, state *nodekit.PodState) nodekit.Allocation {
	if len(h.resizers) == 0 {
		return nodekit.Allocation{Pod: pod}
	}
	return h.resizers[0].AllocatePod(ctx, nodekit.AllocateArgs{Pod: pod, State: state})
}

func (h *hooks) resize(ctx context.Context, f facts) error {
	return h.resizers[0].ResizePod(ctx, nodekit.ResizeArgs{
		Pod: f.pod, State: f.state,
		Values: func(ctx context.Context, c *v1.Container) (nodekit.CgroupValues, error) {
			return h.cgroupValues(ctx, f.pod, c)
		},
		SandboxOptions: func(ctx context.Context) (*nodekit.SandboxOptions, error) { return h.sandboxOptions(ctx, f.pod) },
	})
}

func (h *hooks) sandboxOptions(ctx context.Context, pod *v1.Pod) (*nodekit.SandboxOptions, error) {
	args := nodekit.SandboxArgs{Pod: pod, Options: &nodekit.SandboxOptions{Annotations: map[string]string{}}}
	err := each(h.sandboxConfigurers, func(h nodekit.SandboxConfigurer) error { return h.ConfigureSandbox(ctx, args) })
	return args.Options, err
}

func (h *hooks) cgroupValues(ctx context.Context, pod *v1.Pod, c *v1.Container) (nodekit.CgroupValues, error) {
	args := nodekit.CgroupArgs{Pod: pod, Container: c, Values: &nodekit.CgroupValues{Unified: map[string]string{}}}
	err := each(h.cgroupConfigurers, func(h nodekit.CgroupConfigurer) error { return h.ConfigureCgroup(ctx, args) })
	return *args.Values, err
}
