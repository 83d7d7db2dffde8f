package core

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/internal/methods"
	"github.com/nodekit/nodekit/node/daemon"
	"github.com/nodekit/nodekit/pod/lifecycle"
)

// flushTimeout is how long a stopping agent waits for the API server to take the last statuses.
const flushTimeout = 2 * time.Second

// An Agent is a node that is ready to run. It is safe for concurrent use.
type Agent struct {
	parts *Builder
	pods  *lifecycle.Manager

	ran              atomic.Bool
	started, stopped chan struct{}
	// failure is what Run returned. It may be read once stopped is closed.
	failure error
}

// Build adds [Options.Hooks], calls [Options.Setup], and returns the agent, or every
// mistake that was made on the way. Only the caller of [NewBuilder] calls it.
func (b *Builder) Build(ctx context.Context) (*Agent, error) {
	if b.built {
		return nil, errors.New("the agent is being built already")
	}
	b.built = true
	if b.Offline != nil {
		b.insertHook(0, b.Offline)
	}
	for _, hook := range b.opts.Hooks {
		b.AddHook(hook)
	}
	if b.opts.Setup != nil {
		if err := b.opts.Setup(ctx, b); err != nil {
			return nil, err
		}
	}
	if b.Offline != nil && b.Hook(OfflineHook) == nil {
		b.errs = append(b.errs, fmt.Errorf("hook %q can't be dropped: leave Options.OfflineRecovery unset", OfflineHook))
	}
	if err := errors.Join(errors.Join(b.errs...), b.hooks.validate()); err != nil {
		return nil, err
	}
	for _, hook := range b.hooks.all() {
		if err := methods.Check(hook, methods.Of[daemon.Part]()); err != nil {
			return nil, fmt.Errorf("hook %q: %w", hook.HookName(), err)
		}
		if component, ok := hook.(daemon.Part); ok && !b.hasComponent(component) {
			b.AddComponent(component)
		}
	}
	cfg := b.Config
	pods, err := lifecycle.New(b.Pods, b.runtime, b.statuses, lifecycle.Options{
		Hooks:        b.hooks.all(),
		Control:      b.Control,
		Prober:       b.Prober,
		Recorder:     b.Recorder,
		Observer:     b.Observers,
		HostIPs:      b.Node.HostIPs,
		NetworkReady: b.Node.NetworkReady,
		CrashBackOff: lifecycle.CrashBackOff{Initial: cfg.InitialRestartBackOff, Max: cfg.MaxRestartBackOff},
		ComesBack:    b.comesBack,
		RootDir:      cfg.RootDir,
	})
	if err != nil {
		return nil, err
	}
	b.podManager = pods
	b.AddCheck(pods.CheckStart)
	return &Agent{parts: b, pods: pods, started: make(chan struct{}), stopped: make(chan struct{})}, nil
}

func (b *Builder) hasComponent(component daemon.Part) bool {
	return reflect.ValueOf(component).Comparable() && slices.Contains(b.components, component)
}

// Run takes the root directory, makes the checks of [Agent.CheckStart] and runs the node until
// ctx ends. It then returns nil, and leaves the pods running for the next agent. It can be called once.
//
// Stopping has an order. A shutdown of the node that is under way gets up to a minute to
// finish, and so do the starts of containers. Then the last statuses get two seconds to reach the API server, and then
// all else stops. A component that takes more than four seconds to do so, as on a dead
// disk, is named in the log and left behind.
func (a *Agent) Run(ctx context.Context) error {
	if a.ran.Swap(true) {
		return errors.New("an agent can run only once")
	}
	defer close(a.stopped)
	a.failure = a.run(ctx)
	return a.failure
}

func (a *Agent) run(ctx context.Context) error {
	release, err := daemon.Claim(ctx, a.parts.Config.RootDir, a.parts.opts.Claim)
	if err != nil {
		return err
	}
	defer release()
	if errs := a.CheckStart(ctx); ctx.Err() != nil {
		return nil
	} else if len(errs) > 0 {
		return errors.Join(errs...)
	}
	for _, start := range a.parts.starters {
		if err := start(ctx); ctx.Err() != nil {
			return nil
		} else if err != nil {
			return err
		}
	}
	close(a.started)

	// The components outlast ctx, because the pods' workers need them to the end.
	componentsCtx, stopComponents := context.WithCancel(context.WithoutCancel(ctx))
	defer stopComponents()
	podsCtx, stopPods := context.WithCancel(componentsCtx)
	defer stopPods()
	defer context.AfterFunc(ctx, func() {
		defer stopPods()
		a.finishShutdown(podsCtx)
	})()
	componentsDone := make(chan error, 1)
	go func() {
		defer stopPods()
		componentsDone <- daemon.Supervise(componentsCtx, a.parts.components...)
	}()

	podsErr := daemon.Supervise(podsCtx, a.pods)
	flushCtx, cancel := context.WithTimeout(componentsCtx, flushTimeout)
	defer cancel()
	if a.parts.statuses.Flush(flushCtx) != nil {
		logr.FromContextOrDiscard(ctx).Info("Leaving some pods' statuses to the next agent")
	}
	stopComponents()
	return cmp.Or(podsErr, <-componentsDone)
}

// Started returns a channel that is closed once Run has taken the root directory and
// set up the host. That needs neither the API server nor a network plugin.
func (a *Agent) Started() <-chan struct{} { return a.started }

// WaitUntilReady returns once the ports are open and the Node is Ready, on the API server
// if there is one. If Run ends first, so does the wait, with Run's error if it had one.
func (a *Agent) WaitUntilReady(ctx context.Context) error {
	if err := a.whyStopped(); err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		select {
		case <-a.stopped:
			cancel(a.whyStopped())
		case <-ctx.Done():
		}
	}()
	select {
	case <-a.parts.Server.Listening():
	case <-ctx.Done():
	}
	if ctx.Err() != nil || a.parts.Node.AwaitReady(ctx) != nil {
		return context.Cause(ctx)
	}
	return nil
}

// Healthy returns why the agent should be restarted, or nil: it has stopped, or a check of
// /healthz fails. It does not block.
func (a *Agent) Healthy() error { return cmp.Or(a.whyStopped(), a.parts.Server.Healthy()) }

// whyStopped returns nil until Run has returned.
func (a *Agent) whyStopped() error {
	select {
	case <-a.stopped:
		return cmp.Or(a.failure, errors.New("the agent has stopped"))
	default:
		return nil
	}
}

// CheckPod returns why the node could never run a pod, by each hook that is a [Checker].
// It has no effect, and needs no call of Run.
func (a *Agent) CheckPod(ctx context.Context, pod *v1.Pod) error {
	return a.parts.hooks.check(ctx, pod)
}
