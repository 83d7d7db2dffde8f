package lifecycle

import (
	"fmt"
	"slices"

	"github.com/nodekit/nodekit"
)

// hooks has the hooks of each step, in the order of their calls.
type hooks struct {
	proposers            []nodekit.Proposer
	preemptor            nodekit.Preemptor // or nil
	admitters            []nodekit.Admitter
	restorers            []nodekit.Restorer
	preparers            []nodekit.Preparer
	updaters             []nodekit.PodUpdater
	sandboxConfigurers   []nodekit.SandboxConfigurer
	containerConfigurers []nodekit.ContainerConfigurer
	cgroupConfigurers    []nodekit.CgroupConfigurer
	beforeStarters       []nodekit.BeforeStarter
	resizers             []nodekit.Resizer
	statusAmenders       []nodekit.StatusAmender
	releasers            []nodekit.Releaser
	cleaners             []nodekit.Cleaner
	leftoverListers      []nodekit.LeftoverLister
}

func sortHooks(all []nodekit.Hook) (hooks, error) {
	var h hooks
	for i, hook := range all {
		if hook == nil {
			return hooks{}, fmt.Errorf("lifecycle: Options.Hooks[%d] is nil", i)
		}
		steps := add(&h.proposers, hook) + add(&h.admitters, hook) + add(&h.restorers, hook) +
			add(&h.preparers, hook) + add(&h.updaters, hook) + add(&h.resizers, hook) +
			add(&h.sandboxConfigurers, hook) + add(&h.containerConfigurers, hook) +
			add(&h.cgroupConfigurers, hook) + add(&h.beforeStarters, hook) +
			add(&h.statusAmenders, hook) + add(&h.releasers, hook) +
			add(&h.cleaners, hook) + add(&h.leftoverListers, hook)
		if preemptor, ok := hook.(nodekit.Preemptor); ok {
			if h.preemptor != nil {
				return hooks{}, fmt.Errorf("lifecycle: hook %q is a second nodekit.Preemptor", hook.HookName())
			}
			h.preemptor = preemptor
			steps++
		}
		if len(h.resizers) > 1 {
			return hooks{}, fmt.Errorf("lifecycle: hook %q is a second nodekit.Resizer", hook.HookName())
		}
		if steps == 0 {
			return hooks{}, fmt.Errorf("lifecycle: hook %q (%T) has none of the methods that nodekit.Hook lists", hook.HookName(), hook)
		}
	}
	slices.Reverse(h.releasers)
	slices.Reverse(h.cleaners)
	return h, nil
}

// add appends the hook to a step if it takes part in it, and counts that.
func add[Step any](step *[]Step, hook nodekit.Hook) int {
	s, ok := hook.(Step)
	if !ok {
		return 0
	}
	*step = append(*step, s)
	return 1
}

// each calls the hooks of a step up to the first that fails.
func each[Step any](step []Step, call func(Step) error) error {
	for _, hook := range step {
		if err := call(hook); err != nil {
			return err
		}
	}
	return nil
}
