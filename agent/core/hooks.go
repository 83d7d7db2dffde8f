package core

import (
	"context"
	"errors"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/methods"
	"github.com/nodekit/nodekit/node/daemon"
)

// The names of the built-in hooks.
const (
	// OfflineHook saves pods for a start without the API server. It is there only with [Options.OfflineRecovery].
	OfflineHook = "offline"
	// AllocationHook admits pods by the node's resources and labels, and resizes them.
	AllocationHook = "allocation"
	// ObjectsHook follows the API objects that a pod refers to.
	ObjectsHook = "objects"
	// EnvHook sets host names, DNS, variables and command lines.
	EnvHook = "env"
	// VolumeHook provides volumes.
	VolumeHook = "volume"
	// ShutdownHook refuses pods while the node is shutting down.
	ShutdownHook = "shutdown"
	// CompatHook refuses what no other hook provides.
	CompatHook = "compat"
)

// A Checker is a hook that can vet a pod which is not the agent's, as before a switch of agents.
type Checker interface {
	// Check returns why the node could never run the pod, or nil. It has no effect.
	Check(ctx context.Context, pod *v1.Pod) error
}

// hookList has a node's hooks in the order of their calls.
type hookList struct {
	entries []hookEntry
	rules   []orderRule
	// dropped are the names of the hooks that have been removed, which rules may still use.
	dropped []string
}

// hookEntry keeps its name when its hook is replaced, so that the rules still hold.
type hookEntry struct {
	name string
	hook nodekit.Hook
}

// orderRule says that one hook must come before another.
type orderRule struct {
	first, then string
	// required means that the later one can't do without the earlier.
	required bool
	why      string
}

func (b *Builder) addCoreRules() {
	b.RequireHook(ObjectsHook, EnvHook, "variables come from the objects that it follows")
	b.RequireHook(ObjectsHook, VolumeHook, "files come from the objects that it follows")
	b.RequireOrder(EnvHook, VolumeHook, "a subPathExpr refers to the container's variables")
	b.RequireOrder(VolumeHook, CompatHook, "a pod that is held back still needs its tokens renewed")
}

// Hook returns the hook of that name, or nil.
func (b *Builder) Hook(name string) nodekit.Hook {
	if i := b.hooks.index(name); i >= 0 {
		return b.hooks.entries[i].hook
	}
	return nil
}

// Hooks returns all the hooks, in their order.
func (b *Builder) Hooks() []nodekit.Hook { return b.hooks.all() }

// AddHook adds a hook after all others but compat. It sees their work, and can change it.
func (b *Builder) AddHook(hook nodekit.Hook) {
	place := b.hooks.index(CompatHook)
	if place < 0 {
		place = len(b.hooks.entries)
	}
	b.insertHook(place, hook)
}

// AddHookBefore adds a hook just before the named one.
func (b *Builder) AddHookBefore(name string, hook nodekit.Hook) {
	if i, ok := b.findHook(name); ok {
		b.insertHook(i, hook)
	}
}

// AddHookAfter adds a hook just after the named one.
func (b *Builder) AddHookAfter(name string, hook nodekit.Hook) {
	if i, ok := b.findHook(name); ok {
		b.insertHook(i+1, hook)
	}
}

// ReplaceHook puts a hook in the named one's place, where it goes by that name. The old
// one is no longer called or run. To wrap it, embed it under its own type.
func (b *Builder) ReplaceHook(name string, hook nodekit.Hook) {
	if hook == nil {
		b.errs = append(b.errs, fmt.Errorf("the replacement of hook %q is nil", name))
		return
	}
	i, ok := b.findHook(name)
	if !ok {
		return
	}
	if err := methods.CheckWrapper(hook, b.hooks.entries[i].hook, append(methods.OfHooks(), methods.Of[daemon.Part]())...); err != nil {
		b.errs = append(b.errs, fmt.Errorf("the replacement of hook %q: %w", name, err))
	}
	b.hooks.entries[i].hook = hook
}

// DropHook removes the named hook. To move it, add it again.
func (b *Builder) DropHook(name string) {
	if i, ok := b.findHook(name); ok {
		b.hooks.entries = slices.Delete(b.hooks.entries, i, i+1)
		b.hooks.dropped = append(b.hooks.dropped, name)
	}
}

// RequireOrder makes it an error for the hook named then to come before the hook named first.
func (b *Builder) RequireOrder(first, then, why string) {
	b.hooks.rules = append(b.hooks.rules, orderRule{first: first, then: then, why: why})
}

// RequireHook is like [Builder.RequireOrder], but it is also an error if only the first is missing.
func (b *Builder) RequireHook(first, then, why string) {
	b.hooks.rules = append(b.hooks.rules, orderRule{first: first, then: then, required: true, why: why})
}

// Vetters stand for whichever hooks have these names in the end, for compat.Options.Vetters.
func (b *Builder) Vetters(names ...string) []nodekit.Admitter {
	vetters := make([]nodekit.Admitter, len(names))
	for i, name := range names {
		vetters[i] = vetter{b, name}
	}
	return vetters
}

type vetter struct {
	builder *Builder
	name    string
}

func (v vetter) AdmitPod(ctx context.Context, args nodekit.AdmitArgs) error {
	if admitter, ok := v.builder.Hook(v.name).(nodekit.Admitter); ok {
		return admitter.AdmitPod(ctx, args)
	}
	return nil
}

func (b *Builder) insertHook(place int, hook nodekit.Hook) {
	switch {
	case hook == nil:
		b.errs = append(b.errs, errors.New("a hook is nil"))
	case b.hooks.index(hook.HookName()) >= 0:
		b.errs = append(b.errs, fmt.Errorf("two hooks are named %q: rename one, or use ReplaceHook", hook.HookName()))
	default:
		b.hooks.entries = slices.Insert(b.hooks.entries, place, hookEntry{hook.HookName(), hook})
	}
}

func (b *Builder) findHook(name string) (index int, ok bool) {
	index = b.hooks.index(name)
	if index < 0 {
		b.errs = append(b.errs, fmt.Errorf("there is no hook %q, only %q", name, b.hooks.names()))
	}
	return index, index >= 0
}

func (l *hookList) index(name string) int {
	return slices.IndexFunc(l.entries, func(e hookEntry) bool { return e.name == name })
}

func (l *hookList) names() (names []string) {
	for _, entry := range l.entries {
		names = append(names, entry.name)
	}
	return names
}

func (l *hookList) all() (hooks []nodekit.Hook) {
	for _, entry := range l.entries {
		hooks = append(hooks, entry.hook)
	}
	return hooks
}

// validate returns an error for each rule that is broken.
func (l *hookList) validate() error {
	var errs []error
	known := slices.Concat(l.names(), l.dropped, []string{ObjectsHook, EnvHook, VolumeHook, CompatHook})
	for _, rule := range l.rules {
		for _, name := range []string{rule.first, rule.then} {
			if !slices.Contains(known, name) {
				errs = append(errs, fmt.Errorf("a rule names hook %q, but there are only %q", name, l.names()))
			}
		}
		first, then := l.index(rule.first), l.index(rule.then)
		switch {
		case then < 0:
		case first < 0 && rule.required:
			errs = append(errs, fmt.Errorf("hook %q needs hook %q: %s", rule.then, rule.first, rule.why))
		case first > then:
			errs = append(errs, fmt.Errorf("hook %q must come before hook %q: %s", rule.first, rule.then, rule.why))
		}
	}
	return errors.Join(errs...)
}

// check asks each Checker about a pod, from the last, which speaks for several.
func (l *hookList) check(ctx context.Context, pod *v1.Pod) error {
	for _, entry := range slices.Backward(l.entries) {
		if checker, ok := entry.hook.(Checker); ok {
			if err := checker.Check(ctx, pod); err != nil {
				return err
			}
		}
	}
	return nil
}
