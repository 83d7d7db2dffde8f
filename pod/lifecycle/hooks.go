package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/methods"
)

// hooks has the hooks of each step, in the order of their calls.
type hooks struct {
	proposers            chain[nodekit.Proposer]
	admitters            chain[nodekit.Admitter]
	preemptors           chain[nodekit.Preemptor] // at most one
	restorers            chain[nodekit.Restorer]
	preparers            chain[nodekit.Preparer]
	updaters             chain[nodekit.PodUpdater]
	sandboxConfigurers   chain[nodekit.SandboxConfigurer]
	containerConfigurers chain[nodekit.ContainerConfigurer]
	cgroupConfigurers    chain[nodekit.CgroupConfigurer]
	beforeStarters       chain[nodekit.BeforeStarter]
	resizers             chain[nodekit.Resizer] // at most one
	statusAmenders       chain[nodekit.StatusAmender]
	releasers            chain[nodekit.Releaser]
	cleaners             chain[nodekit.Cleaner]
	leftoverListers      chain[nodekit.LeftoverLister]
}

// sortHooks puts each hook into the chains of the interfaces that it implements.
func sortHooks(all []nodekit.Hook, observer nodekit.Observer) (hooks, error) {
	var h hooks
	chains := []anyChain{
		&h.proposers, &h.admitters, &h.preemptors, &h.restorers, &h.preparers, &h.updaters,
		&h.sandboxConfigurers, &h.containerConfigurers, &h.cgroupConfigurers, &h.beforeStarters,
		&h.resizers, &h.statusAmenders, &h.releasers, &h.cleaners, &h.leftoverListers,
	}
	for i, hook := range all {
		if hook == nil {
			return hooks{}, fmt.Errorf("Options.Hooks[%d] is nil", i)
		}
		if err := addHook(chains, hook, observer); err != nil {
			return hooks{}, fmt.Errorf("hook %q: %w", hook.HookName(), err)
		}
	}
	if err := errors.Join(h.resizers.checkSingle(), h.preemptors.checkSingle()); err != nil {
		return hooks{}, err
	}
	// The others are to be given the pod as it is allocated, which the Resizer must know first.
	if i := slices.IndexFunc(h.restorers.hooks, isResizer); i > 0 {
		resizer := h.restorers.hooks[i]
		h.restorers.hooks = slices.Insert(slices.Delete(h.restorers.hooks, i, i+1), 0, resizer)
	}
	slices.Reverse(h.releasers.hooks)
	slices.Reverse(h.cleaners.hooks)
	return h, nil
}

func isResizer(l link[nodekit.Restorer]) bool {
	_, ok := l.hook.(nodekit.Resizer)
	return ok
}

func addHook(chains []anyChain, hook nodekit.Hook, observer nodekit.Observer) error {
	_, used := hook.(nodekit.NUMAHinter) // Another hook calls that one.
	for _, chain := range chains {
		if chain.add(hook, observer) {
			used = true
		}
	}
	if err := methods.Check(hook, methods.OfHooks()...); err != nil {
		return err
	}
	if !used {
		return fmt.Errorf("%T has none of the methods that nodekit.Hook lists", hook)
	}
	return nil
}

func (h *hooks) prepare(ctx context.Context, pod *v1.Pod) error {
	return h.preparers.call(ctx, "PreparePod", func(ctx context.Context, hook nodekit.Preparer) error {
		return hook.PreparePod(ctx, nodekit.PodArgs{Pod: pod})
	})
}

func (h *hooks) update(ctx context.Context, pod *v1.Pod) error {
	return h.updaters.call(ctx, "UpdatePod", func(ctx context.Context, hook nodekit.PodUpdater) error {
		return hook.UpdatePod(ctx, nodekit.PodArgs{Pod: pod})
	})
}

func (h *hooks) sandboxOptions(ctx context.Context, pod *v1.Pod) (*nodekit.SandboxOptions, error) {
	args := nodekit.SandboxArgs{Pod: pod, Options: &nodekit.SandboxOptions{Annotations: map[string]string{}}}
	err := h.sandboxConfigurers.call(ctx, "ConfigureSandbox", func(ctx context.Context, hook nodekit.SandboxConfigurer) error {
		return hook.ConfigureSandbox(ctx, args)
	})
	return args.Options, err
}

// containerOptions fills in args.Options, beginning with what the container's spec says.
func (h *hooks) containerOptions(ctx context.Context, args nodekit.ContainerArgs) (*nodekit.ContainerOptions, error) {
	args.Options = &nodekit.ContainerOptions{
		Image:       nodekit.Image{Ref: args.Container.Image},
		Command:     args.Container.Command,
		Args:        args.Container.Args,
		Annotations: map[string]string{},
	}
	err := h.containerConfigurers.call(ctx, "ConfigureContainer", func(ctx context.Context, hook nodekit.ContainerConfigurer) error {
		return hook.ConfigureContainer(ctx, args)
	})
	if err != nil {
		return nil, err
	}
	args.Options.Cgroup, err = h.cgroupValues(ctx, args.Pod, args.Container)
	return args.Options, err
}

func (h *hooks) cgroupValues(ctx context.Context, pod *v1.Pod, c *v1.Container) (nodekit.CgroupValues, error) {
	args := nodekit.CgroupArgs{Pod: pod, Container: c, Values: &nodekit.CgroupValues{Unified: map[string]string{}}}
	err := h.cgroupConfigurers.call(ctx, "ConfigureCgroup", func(ctx context.Context, hook nodekit.CgroupConfigurer) error {
		return hook.ConfigureCgroup(ctx, args)
	})
	return *args.Values, err
}

func (h *hooks) beforeStart(ctx context.Context, args nodekit.StartArgs) error {
	return h.beforeStarters.call(ctx, "BeforeContainerStart", func(ctx context.Context, hook nodekit.BeforeStarter) error {
		return hook.BeforeContainerStart(ctx, args)
	})
}

// allocate returns how the pod should run. Without a Resizer, that is as it asks.
func (h *hooks) allocate(ctx context.Context, pod *v1.Pod, state *nodekit.PodState) nodekit.Allocation {
	allocation := nodekit.Allocation{Pod: pod}
	h.resizers.notify(ctx, "AllocatePod", func(ctx context.Context, hook nodekit.Resizer) {
		allocation = hook.AllocatePod(ctx, nodekit.AllocateArgs{Pod: pod, State: state})
	})
	return allocation
}

func (h *hooks) resize(ctx context.Context, pod *v1.Pod, state *nodekit.PodState) error {
	args := nodekit.ResizeArgs{
		Pod:   pod,
		State: state,
		Values: func(ctx context.Context, c *v1.Container) (nodekit.CgroupValues, error) {
			return h.cgroupValues(ctx, pod, c)
		},
		SandboxOptions: func(ctx context.Context) (*nodekit.SandboxOptions, error) {
			return h.sandboxOptions(ctx, pod)
		},
	}
	return h.resizers.call(ctx, "ResizePod", func(ctx context.Context, hook nodekit.Resizer) error {
		return hook.ResizePod(ctx, args)
	})
}

func (h *hooks) release(ctx context.Context, uid types.UID) error {
	return h.releasers.call(ctx, "ReleasePod", func(ctx context.Context, hook nodekit.Releaser) error {
		return hook.ReleasePod(ctx, nodekit.EndArgs{UID: uid})
	})
}

func (h *hooks) cleanUp(ctx context.Context, uid types.UID) error {
	return h.cleaners.call(ctx, "CleanUpPod", func(ctx context.Context, hook nodekit.Cleaner) error {
		return hook.CleanUpPod(ctx, nodekit.EndArgs{UID: uid})
	})
}
