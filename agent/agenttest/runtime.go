package agenttest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/pod/lifecycle"
)

// timeout is how long any one wait may take. It suits a loaded machine.
const timeout = time.Minute

// Workloads are two containers that a runtime can run. Their names are filled in.
type Workloads struct {
	// Idle runs until it is stopped.
	Idle v1.Container
	// Failing soon exits by itself, with a code other than 0.
	Failing v1.Container
}

// CheckRuntime takes two pods through their lives on a runtime, and returns the first way
// in which it breaks the contract of [lifecycle.Runtime]. Nothing else may be using it.
func CheckRuntime(ctx context.Context, runtime lifecycle.Runtime, workloads Workloads) error {
	ctx, cancel := context.WithCancel(ctx)
	c := &runtimeCheck{runtime: runtime, workloads: workloads, reported: make(chan struct{}, 1), changed: sets.New[types.UID]()}
	c.workloads.Idle.Name = "idle"
	c.workloads.Failing.Name = "failing"
	watched := make(chan error, 1)
	go func() { watched <- runtime.Watch(ctx, c.report) }()

	err := c.run(ctx)
	cancel()
	select {
	case watchErr := <-watched:
		if watchErr != nil {
			return errors.Join(err, fmt.Errorf("method Watch must return nil when its context ends: %w", watchErr))
		}
		return err
	case <-time.After(timeout):
		return errors.Join(err, errors.New("method Watch must return when its context ends"))
	}
}

type runtimeCheck struct {
	runtime   lifecycle.Runtime
	workloads Workloads

	reported chan struct{}
	mu       sync.Mutex
	changed  sets.Set[types.UID]
}

func (c *runtimeCheck) report(report lifecycle.Report) {
	c.mu.Lock()
	c.changed.Insert(report.Changed...)
	c.mu.Unlock()
	background.Notify(c.reported)
}

func (c *runtimeCheck) run(ctx context.Context) error {
	if err := c.awaitReport(ctx); err != nil {
		return fmt.Errorf("method Watch must report at its start, even if there are no pods: %w", err)
	}
	first, second := c.newPod("first"), c.newPod("second")
	// What a failed check leaves behind would run for ever.
	defer func() { _ = errors.Join(first.remove(ctx), second.remove(ctx)) }()
	for _, step := range []func(context.Context) error{
		first.runSandbox, second.runSandbox, first.startAndStop, first.restart, second.exitByItself, first.remove, second.remove,
	} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (c *runtimeCheck) awaitReport(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	select {
	case <-c.reported:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// takeChange reports whether a report has named the pod since the last call.
func (c *runtimeCheck) takeChange(uid types.UID) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	defer c.changed.Delete(uid)
	return c.changed.Has(uid)
}

// checkedPod is one pod of a runtimeCheck.
type checkedPod struct {
	*runtimeCheck
	spec    lifecycle.SandboxSpec
	sandbox nodekit.SandboxID
}

func (c *runtimeCheck) newPod(name string) *checkedPod {
	pod := &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: name, UID: uuid.NewUUID()},
		Spec:       v1.PodSpec{Containers: []v1.Container{c.workloads.Idle, c.workloads.Failing}},
	}
	return &checkedPod{runtimeCheck: c, spec: lifecycle.SandboxSpec{Pod: pod, Options: &nodekit.SandboxOptions{Annotations: map[string]string{}}}}
}

// expect observes the pod, and returns an error with the rule unless that holds.
func (p *checkedPod) expect(ctx context.Context, rule string, holds func(*nodekit.PodState) bool) (*nodekit.PodState, error) {
	state, err := p.runtime.ObservePod(ctx, p.spec.Pod.UID)
	switch {
	case err != nil:
		return nil, fmt.Errorf("method ObservePod: %w", err)
	case state == nil:
		return nil, errors.New("method ObservePod must return an empty state, and not nil")
	case !holds(state):
		return nil, fmt.Errorf("%s, but the pod's state is %+v", rule, *state)
	default:
		return state, nil
	}
}

func isEmpty(s *nodekit.PodState) bool { return len(s.Sandboxes) == 0 && len(s.Containers) == 0 }

func (p *checkedPod) runSandbox(ctx context.Context) error {
	if _, err := p.expect(ctx, "a new pod must have nothing", isEmpty); err != nil {
		return err
	}
	if err := p.runtime.RunSandbox(ctx, p.spec); err != nil {
		return fmt.Errorf("method RunSandbox: %w", err)
	}
	state, err := p.expect(ctx, "after RunSandbox there must be one ready sandbox, with an ID and an IP", func(s *nodekit.PodState) bool {
		return len(s.Sandboxes) == 1 && s.Sandboxes[0].Ready && s.Sandboxes[0].ID != "" && len(s.IPs) > 0
	})
	if err == nil {
		p.sandbox = state.Sandboxes[0].ID
	}
	return err
}

// create also returns the state that it observed.
func (p *checkedPod) create(ctx context.Context, c *v1.Container, restartCount int32) (nodekit.ContainerID, *nodekit.PodState, error) {
	options := &nodekit.ContainerOptions{Image: nodekit.Image{Ref: c.Image}, Command: c.Command, Args: c.Args, Annotations: map[string]string{}}
	for _, variable := range c.Env {
		options.Env = append(options.Env, nodekit.EnvVar{Name: variable.Name, Value: variable.Value})
	}
	id, err := p.runtime.CreateContainer(ctx, lifecycle.ContainerSpec{
		SandboxID: p.sandbox, Sandbox: p.spec, Container: c, RestartCount: restartCount, Options: options,
	})
	if err != nil {
		return id, nil, fmt.Errorf("method CreateContainer: %w", err)
	}
	if parsed, ok := nodekit.ParseContainerID(id.String()); !ok || parsed != id {
		return id, nil, fmt.Errorf("a container's ID needs both a runtime and an ID, but is %q", id)
	}
	state, err := p.expect(ctx, "a new instance must come first among its name's, as Created, with its sandbox and restart count", func(s *nodekit.PodState) bool {
		newest := s.Newest(c.Name)
		return newest != nil && newest.ID == id && newest.Phase == nodekit.ContainerCreated && newest.Sandbox == p.sandbox && newest.RestartCount == restartCount
	})
	return id, state, err
}

func (p *checkedPod) start(ctx context.Context, id nodekit.ContainerID) error {
	if err := p.runtime.StartContainer(ctx, id); err != nil {
		return fmt.Errorf("method StartContainer: %w", err)
	}
	return nil
}

func (p *checkedPod) startAndStop(ctx context.Context) error {
	idle := &p.workloads.Idle
	id, earlier, err := p.create(ctx, idle, 0)
	if err != nil {
		return err
	}
	if err := p.start(ctx, id); err != nil {
		return err
	}
	if _, err := p.expect(ctx, "after StartContainer the instance must be Running, with its StartedAt", func(s *nodekit.PodState) bool {
		instance := s.Newest(idle.Name)
		return instance != nil && instance.Phase == nodekit.ContainerRunning && !instance.StartedAt.IsZero()
	}); err != nil {
		return err
	}
	if earlier.Newest(idle.Name).Phase != nodekit.ContainerCreated {
		return errors.New("a state that ObservePod has returned must not change afterwards")
	}
	for range 2 {
		if err := p.runtime.StopContainer(ctx, id, time.Second); err != nil {
			return fmt.Errorf("method StopContainer must succeed, also when it is repeated: %w", err)
		}
	}
	_, err = p.expect(ctx, "after StopContainer the instance must be Exited, with its FinishedAt", func(s *nodekit.PodState) bool {
		instance := s.Newest(idle.Name)
		return instance != nil && instance.Phase == nodekit.ContainerExited && !instance.FinishedAt.IsZero()
	})
	return err
}

func (p *checkedPod) restart(ctx context.Context) error {
	id, _, err := p.create(ctx, &p.workloads.Idle, 1)
	if err != nil {
		return err
	}
	if err := p.start(ctx, id); err != nil {
		return err
	}
	_, err = p.expect(ctx, "an instance must stay, under its own ID, until it is removed", func(s *nodekit.PodState) bool {
		return len(s.Containers) == 2 && s.Containers[0].ID != s.Containers[1].ID
	})
	return err
}

func (p *checkedPod) exitByItself(ctx context.Context) error {
	failing := &p.workloads.Failing
	id, _, err := p.create(ctx, failing, 0)
	if err != nil {
		return err
	}
	if err := p.start(ctx, id); err != nil {
		return err
	}
	hasFailed := func(s *nodekit.PodState) bool { return len(s.Containers) == 1 && s.Containers[0].Failed() }
	const rule = "a container that fails must show as Exited with its code, in its own pod alone, and Watch must name that pod"
	// An exit that shows at once needs no report, as the worker observes after each start.
	_, err = p.expect(ctx, rule, hasFailed)
	waitCtx, cancel := context.WithTimeout(ctx, timeout) // Reports about other things may come for ever.
	defer cancel()
	for err != nil {
		if p.awaitReport(waitCtx) != nil {
			return err
		}
		if p.takeChange(p.spec.Pod.UID) {
			_, err = p.expect(ctx, rule, hasFailed)
		}
	}
	return nil
}

// remove does each step twice, and then once more for what is gone.
func (p *checkedPod) remove(ctx context.Context) error {
	if p.sandbox == "" {
		return nil
	}
	for range 2 {
		if err := p.runtime.StopSandbox(ctx, p.sandbox); err != nil {
			return fmt.Errorf("method StopSandbox must succeed, also when it is repeated: %w", err)
		}
	}
	runs := func(c nodekit.ContainerState) bool { return c.Phase == nodekit.ContainerRunning }
	state, err := p.expect(ctx, "after StopSandbox the sandbox must stay, not ready, and nothing in it may run", func(s *nodekit.PodState) bool {
		return len(s.Sandboxes) == 1 && !s.Sandboxes[0].Ready && !slices.ContainsFunc(s.Containers, runs)
	})
	if err != nil {
		return err
	}
	garbage := lifecycle.Garbage{UID: p.spec.Pod.UID, Sandboxes: []nodekit.SandboxID{p.sandbox}, Final: true}
	for _, instance := range state.Containers {
		garbage.Containers = append(garbage.Containers, instance.ID)
	}
	errs := []error{p.runtime.RemoveGarbage(ctx, garbage), p.runtime.RemoveGarbage(ctx, garbage), p.runtime.StopSandbox(ctx, p.sandbox)}
	for _, id := range garbage.Containers {
		errs = append(errs, p.runtime.StopContainer(ctx, id, time.Second))
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("removing must succeed, and so must stopping or removing what is gone: %w", err)
	}
	p.sandbox = ""
	_, err = p.expect(ctx, "after RemoveGarbage the pod must have nothing", isEmpty)
	return err
}
