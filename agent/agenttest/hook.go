package agenttest

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/methods"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/node/daemon"
	"github.com/nodekit/nodekit/pod/lifecycle"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/status"
)

const retryDelay = 50 * time.Millisecond

// CheckHook takes a pod that a hook admits through its life, and returns the first way in
// which the hook breaks the contract of [nodekit.Hook]:
//
//   - each method can be repeated, and then gives the pod the same;
//   - after a restart, the pod's containers are given what they had;
//   - a pod that the hook has never seen can be released and cleaned up;
//   - once a pod is cleaned up, it is no leftover, and one like it is admitted.
//
// Each call of newHook stands for a start of the agent. Its hooks should share only what
// a restart would leave, such as a directory. If they have a Run method, that is run.
func CheckHook(ctx context.Context, newHook func() (nodekit.Hook, error), pod *v1.Pod) error {
	pod = podspec.WithRequests(pod.DeepCopy())
	if pod.UID == "" {
		pod.UID = uuid.NewUUID()
	}
	var first given
	err := withHook(ctx, newHook, func(h hookCheck) (err error) {
		if err := h.end(ctx, uuid.NewUUID()); err != nil {
			return fmt.Errorf("for a pod that the hook has never seen: %w", err)
		}
		first, err = h.startTwice(ctx, pod)
		return err
	})
	if err != nil {
		return err
	}

	err = withHook(ctx, newHook, func(h hookCheck) error {
		if restorer, ok := h.hook.(nodekit.Restorer); ok {
			restorer.RestorePod(ctx, nodekit.RestoreArgs{Pod: pod})
		}
		again, err := h.provide(ctx, pod)
		if err == nil {
			err = first.compare(again)
		}
		if err != nil {
			return fmt.Errorf("after a restart: %w", err)
		}
		return nil
	})
	if err != nil {
		return err
	}

	// This agent finds the pod deleted.
	return withHook(ctx, newHook, func(h hookCheck) error {
		if err := h.end(ctx, pod.UID); err != nil {
			return fmt.Errorf("for a pod that was deleted while no agent ran: %w", err)
		}
		for range 2 {
			successor := pod.DeepCopy()
			successor.UID = uuid.NewUUID()
			if _, err := h.startTwice(ctx, successor); err != nil {
				return fmt.Errorf("for a like pod, once the first is cleaned up: %w", err)
			}
			if err := h.end(ctx, successor.UID); err != nil {
				return err
			}
		}
		return nil
	})
}

// hookCheck calls one hook as package lifecycle would.
type hookCheck struct{ hook nodekit.Hook }

// unusedRuntime is for a manager that is never run.
type unusedRuntime struct{ lifecycle.Runtime }

func withHook(ctx context.Context, newHook func() (nodekit.Hook, error), use func(hookCheck) error) error {
	hook, err := newHook()
	if err != nil {
		return fmt.Errorf("making the hook: %w", err)
	}
	// This finds misspelt methods.
	if _, err := lifecycle.New(store.New(), unusedRuntime{}, new(status.Manager), lifecycle.Options{Hooks: []nodekit.Hook{hook}}); err != nil {
		return err
	}
	if err := methods.Check(hook, methods.Of[daemon.Part]()); err != nil {
		return err
	}
	component, runs := hook.(daemon.Part)
	if !runs {
		return use(hookCheck{hook})
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	done := make(chan error, 1)
	go func() { done <- component.Run(ctx) }()
	err = use(hookCheck{hook})
	cancel()
	select {
	case runErr := <-done:
		return errors.Join(err, failed("Run", runErr))
	case <-time.After(timeout):
		return errors.Join(err, errors.New("method Run must return when its context ends"))
	}
}

func failed(method string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("method %s: %w", method, err)
}

// given is what a hook has given a pod.
type given struct {
	sandbox    nodekit.SandboxOptions
	containers map[string]*nodekit.ContainerOptions
	conditions []v1.PodCondition
}

func (g given) compare(again given) error {
	if !reflect.DeepEqual(g.sandbox, again.sandbox) {
		return fmt.Errorf("the sandbox was given %+v, and then %+v", g.sandbox, again.sandbox)
	}
	for name, options := range g.containers {
		if !reflect.DeepEqual(options, again.containers[name]) {
			return fmt.Errorf("container %s was given %+v, and then %+v", name, *options, *again.containers[name])
		}
	}
	if !slices.Equal(g.conditions, again.conditions) {
		return fmt.Errorf("the pod was given the conditions %v, and then %v", g.conditions, again.conditions)
	}
	return nil
}

func (h hookCheck) startTwice(ctx context.Context, pod *v1.Pod) (given, error) {
	original := pod.DeepCopy()
	if err := h.admit(ctx, pod); err != nil {
		return given{}, err
	}
	if err := h.admit(ctx, pod); err != nil {
		return given{}, fmt.Errorf("when it is repeated: %w", err)
	}
	first, err := h.provide(ctx, pod)
	if err != nil {
		return given{}, err
	}
	again, err := h.provide(ctx, pod)
	if err == nil {
		err = first.compare(again)
	}
	if err != nil {
		return given{}, fmt.Errorf("when it is repeated: %w", err)
	}
	if !reflect.DeepEqual(pod, original) {
		return given{}, errors.New("the hook has changed the pod, which others share")
	}
	return first, nil
}

func (h hookCheck) admit(ctx context.Context, pod *v1.Pod) error {
	if proposer, ok := h.hook.(nodekit.Proposer); ok {
		if err := proposer.ProposePod(ctx, nodekit.ProposeArgs{Pod: pod}); err != nil {
			return failed("ProposePod", err)
		}
	}
	if admitter, ok := h.hook.(nodekit.Admitter); ok {
		return failed("AdmitPod", admitter.AdmitPod(ctx, nodekit.AdmitArgs{Pod: pod, Active: slices.Values([]*v1.Pod{})}))
	}
	return nil
}

// provide makes the calls from a pod's preparation to its first status, again while the hook asks to wait.
func (h hookCheck) provide(ctx context.Context, pod *v1.Pod) (given, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for {
		g, err := h.provideOnce(ctx, pod)
		if _, waits := errors.AsType[*nodekit.WaitError](err); !waits || background.Sleep(ctx, retryDelay) != nil {
			return g, err
		}
	}
}

func (h hookCheck) provideOnce(ctx context.Context, pod *v1.Pod) (given, error) {
	g := given{sandbox: nodekit.SandboxOptions{Annotations: map[string]string{}}, containers: map[string]*nodekit.ContainerOptions{}}
	if preparer, ok := h.hook.(nodekit.Preparer); ok {
		if err := preparer.PreparePod(ctx, nodekit.PodArgs{Pod: pod}); err != nil {
			return g, failed("PreparePod", err)
		}
	}
	if updater, ok := h.hook.(nodekit.PodUpdater); ok {
		if err := updater.UpdatePod(ctx, nodekit.PodArgs{Pod: pod}); err != nil {
			return g, failed("UpdatePod", err)
		}
	}
	if configurer, ok := h.hook.(nodekit.SandboxConfigurer); ok {
		if err := configurer.ConfigureSandbox(ctx, nodekit.SandboxArgs{Pod: pod, Options: &g.sandbox}); err != nil {
			return g, failed("ConfigureSandbox", err)
		}
	}
	for c := range podspec.All(pod) {
		options, err := h.provideContainer(ctx, nodekit.ContainerArgs{Pod: pod, Container: c.Container, Sandbox: &g.sandbox})
		if err != nil {
			return g, err
		}
		g.containers[c.Name] = options
	}
	if amender, ok := h.hook.(nodekit.StatusAmender); ok {
		args := nodekit.StatusArgs{Pod: pod, State: &nodekit.PodState{}, Status: status.Compute(status.Input{Pod: pod})}
		amender.AmendStatus(args)
		for _, condition := range args.Status.Conditions {
			condition.LastTransitionTime, condition.LastProbeTime = metav1.Time{}, metav1.Time{}
			g.conditions = append(g.conditions, condition)
		}
	}
	return g, nil
}

func (h hookCheck) provideContainer(ctx context.Context, args nodekit.ContainerArgs) (*nodekit.ContainerOptions, error) {
	c := args.Container
	args.Options = &nodekit.ContainerOptions{
		Image: nodekit.Image{Ref: c.Image}, Command: c.Command, Args: c.Args,
		Annotations: map[string]string{}, Cgroup: nodekit.CgroupValues{Unified: map[string]string{}},
	}
	if configurer, ok := h.hook.(nodekit.ContainerConfigurer); ok {
		if err := configurer.ConfigureContainer(ctx, args); err != nil {
			return nil, failed("ConfigureContainer", err)
		}
	}
	if configurer, ok := h.hook.(nodekit.CgroupConfigurer); ok {
		if err := configurer.ConfigureCgroup(ctx, nodekit.CgroupArgs{Pod: args.Pod, Container: c, Values: &args.Options.Cgroup}); err != nil {
			return nil, failed("ConfigureCgroup", err)
		}
	}
	if starter, ok := h.hook.(nodekit.BeforeStarter); ok {
		id := nodekit.ContainerID{Runtime: "agenttest", ID: string(args.Pod.UID) + "-" + c.Name}
		if err := starter.BeforeContainerStart(ctx, nodekit.StartArgs{Pod: args.Pod, Container: c, ID: id}); err != nil {
			return nil, failed("BeforeContainerStart", err)
		}
	}
	return args.Options, nil
}

// end releases and cleans up a pod, twice.
func (h hookCheck) end(ctx context.Context, uid types.UID) error {
	args := nodekit.EndArgs{UID: uid}
	if releaser, ok := h.hook.(nodekit.Releaser); ok {
		if err := errors.Join(releaser.ReleasePod(ctx, args), releaser.ReleasePod(ctx, args)); err != nil {
			return failed("ReleasePod", err)
		}
	}
	if cleaner, ok := h.hook.(nodekit.Cleaner); ok {
		if err := errors.Join(cleaner.CleanUpPod(ctx, args), cleaner.CleanUpPod(ctx, args)); err != nil {
			return failed("CleanUpPod", err)
		}
	}
	lister, ok := h.hook.(nodekit.LeftoverLister)
	if !ok {
		return nil
	}
	leftovers, err := lister.ListLeftovers(ctx)
	if slices.Contains(leftovers, uid) {
		return errors.New("method ListLeftovers names a pod that has been cleaned up")
	}
	return failed("ListLeftovers", err)
}
