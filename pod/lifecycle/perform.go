package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/event"
)

// perform carries out an action, beside the worker. Of the worker's own fields it
// may use only those that never change, sandboxOptions and checkpoint.
func (w *worker) perform(ctx context.Context, a action, f facts) outcome {
	hooks, runtime := &w.m.hooks, w.m.runtime
	if a.announce && !w.orphan {
		event.Container(w.m.opts.Recorder, f.pod, a.container.Name).Normalf("Killing", "%s", killingMessage(a.container.Name, a.cause))
	}
	switch a.verb {
	case admit:
		return outcomeOf("FailedAdmission", w.m.admission.admit(ctx, f.pod))
	case prepare:
		return outcomeOf("FailedPrepare", each(hooks.preparers, func(h nodekit.Preparer) error {
			return h.PreparePod(ctx, nodekit.PodArgs{Pod: f.pod})
		}))
	case update:
		return outcomeOf("FailedUpdate", each(hooks.updaters, func(h nodekit.PodUpdater) error {
			return h.UpdatePod(ctx, nodekit.PodArgs{Pod: f.pod})
		}))
	case resize:
		return outcomeOf("ResizeError", hooks.resize(ctx, f))
	case runSandbox:
		return outcomeOf("FailedCreatePodSandBox", w.runSandbox(ctx, a, f.pod))
	case startContainer:
		return w.startContainer(ctx, a, f)
	case preStop:
		w.tryToSaveCheckpoint()
		return outcomeOf("FailedPreStopHook", w.runHandler(ctx, a.container.Lifecycle.PreStop, a, a.instance, f))
	case stopContainer:
		w.tryToSaveCheckpoint()
		return outcomeOf("FailedKillPod", runtime.StopContainer(ctx, a.instance, max(a.deadline.Sub(f.now), minStopGrace)))
	case stopSandbox:
		return outcomeOf("FailedKillPod", runtime.StopSandbox(ctx, a.sandbox.ID))
	case removeGarbage:
		if a.reclamation != nil {
			return outcomeOf("FailedRemove", w.performReclaim(ctx, a.reclamation))
		}
		return outcomeOf("FailedRemove", runtime.RemoveGarbage(ctx, a.garbage))
	case purge:
		if err := runtime.RemoveGarbage(ctx, a.garbage); err != nil {
			return outcomeOf("FailedRemove", err)
		}
		return outcomeOf("FailedRemove", w.checkpoint.remove())
	case saveCheckpoint:
		return outcomeOf("FailedCheckpoint", w.checkpoint.save())
	case release:
		return outcomeOf("FailedRelease", w.m.admission.release(ctx, w.uid))
	case cleanUp:
		w.tryToSaveCheckpoint()
		return outcomeOf("FailedCleanUp", each(hooks.cleaners, func(h nodekit.Cleaner) error {
			return h.CleanUpPod(ctx, nodekit.EndArgs{UID: w.uid})
		}))
	default:
		panic("lifecycle: unknown verb " + a.verb)
	}
}

// outcomeOf describes an error, with the given reason unless it has its own.
func outcomeOf(reason string, err error) outcome {
	if err == nil {
		return outcome{}
	}
	o := outcome{err: err, reason: reason}
	if wait, ok := errors.AsType[*nodekit.WaitError](err); ok {
		o.retryAfter, o.quiet = wait.RetryAfter, wait.Quiet
		if wait.Reason != "" {
			o.reason = wait.Reason
		}
	}
	return o
}

func (w *worker) runSandbox(ctx context.Context, a action, pod *v1.Pod) error {
	if err := w.m.opts.NetworkReady(); err != nil && !pod.Spec.HostNetwork {
		return &nodekit.WaitError{Reason: "NetworkNotReady", Err: fmt.Errorf("network is not ready: %w", err)}
	}
	if a.sandbox.Attempt > 0 {
		event.Pod(w.m.opts.Recorder, pod).Normalf("SandboxChanged", "Pod sandbox changed, it will be killed and re-created.")
	}
	options, err := w.configureSandbox(ctx, pod)
	if err == nil {
		err = w.m.shutdown.uninterrupted(ctx, createShutdownTimeout, func(ctx context.Context) error {
			return w.m.runtime.RunSandbox(ctx, SandboxSpec{Pod: pod, Attempt: a.sandbox.Attempt, Options: options})
		})
	}
	if err != nil {
		return fmt.Errorf("Failed to create pod sandbox: %w", err) //nolint:staticcheck // The kubelet's event begins so.
	}
	return nil
}

func (w *worker) configureSandbox(ctx context.Context, pod *v1.Pod) (*nodekit.SandboxOptions, error) {
	options, err := w.m.hooks.sandboxOptions(ctx, pod)
	if err != nil {
		return nil, err
	}
	w.sandboxOptions.Store(options)
	return options, nil
}

// startContainer takes a container from its configuration to the end of its postStart handler.
func (w *worker) startContainer(ctx context.Context, a action, f facts) outcome {
	id := a.instance
	if id == (nodekit.ContainerID{}) {
		var failure outcome
		if id, failure = w.runNewInstance(ctx, a, f); failure.err != nil {
			return failure
		}
	}
	var o outcome
	if hasPostStart(a.container) {
		o = outcomeOf(reasonPostStartHookError, w.runHandler(ctx, a.container.Lifecycle.PostStart, a, id, f))
	}
	o.started = id
	return o
}

func (w *worker) runNewInstance(ctx context.Context, a action, f facts) (id nodekit.ContainerID, failure outcome) {
	c := a.container.Container
	subject := event.Container(w.m.opts.Recorder, f.pod, c.Name)
	spec, err := w.configureContainer(ctx, a, f)
	if err != nil {
		return id, outcomeOf(reasonCreateContainerConfigError, err)
	}

	// From here on, the next agent may find an instance and must know how far it came.
	w.tryToSaveCheckpoint()
	err = w.m.shutdown.uninterrupted(ctx, createShutdownTimeout, func(ctx context.Context) (err error) {
		id, err = w.m.runtime.CreateContainer(ctx, spec)
		return err
	})
	if err != nil {
		return id, outcomeOf(reasonCreateContainerError, err)
	}
	subject.Normalf("Created", "Created container: %s", c.Name)

	err = each(w.m.hooks.beforeStarters, func(h nodekit.BeforeStarter) error {
		return h.BeforeContainerStart(ctx, nodekit.StartArgs{Pod: f.pod, Container: c, ID: id})
	})
	if err != nil {
		w.discardAtShutdown(ctx, id)
		return id, outcomeOf(reasonPreStartHookError, err)
	}

	requested := false
	err = w.m.shutdown.start(ctx, func(ctx context.Context) error {
		if err := w.recordStart(a, id, f.pod); err != nil {
			return err
		}
		requested = true
		return w.m.runtime.StartContainer(ctx, id)
	})
	if !requested {
		w.discardAtShutdown(ctx, id)
	}
	if err != nil {
		return id, outcomeOf(reasonRunContainerError, err)
	}
	subject.Normalf("Started", "Started container %s", c.Name)
	return id, outcome{}
}

// discardAtShutdown removes an instance that was never started, if the worker won't
// be there to do it. Without a checkpoint, the next agent could not tell that it never ran.
func (w *worker) discardAtShutdown(ctx context.Context, id nodekit.ContainerID) {
	if w.m.shutdown.running.Err() == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), createShutdownTimeout)
	defer cancel()
	if err := w.m.runtime.RemoveGarbage(ctx, Garbage{UID: w.uid, Containers: []nodekit.ContainerID{id}}); err != nil {
		logr.FromContextOrDiscard(ctx).Error(err, "Could not remove a container that was never started")
	}
}

// recordStart saves that a container which must not run twice is about to start.
// Whatever the runtime says or forgets after that, the instance counts as having run.
func (w *worker) recordStart(a action, id nodekit.ContainerID, pod *v1.Pod) error {
	if !runsOnce(pod, a.container) {
		return nil
	}
	undo := w.checkpoint.setStart(a.container.Name, startRecord{instanceID(id), a.restartCount})
	err := w.checkpoint.save()
	if err != nil {
		undo()
	}
	return err
}

func (w *worker) configureContainer(ctx context.Context, a action, f facts) (ContainerSpec, error) {
	c := a.container.Container
	spec := ContainerSpec{
		SandboxID: a.sandbox.ID,
		Sandbox:   SandboxSpec{Pod: f.pod, Attempt: a.sandbox.Attempt, Options: w.sandboxOptions.Load()},
		Container: c, RestartCount: a.restartCount,
		Options: &nodekit.ContainerOptions{
			Image: nodekit.Image{Ref: c.Image}, Command: c.Command, Args: c.Args,
			Annotations: map[string]string{},
		},
	}
	var err error
	if spec.Target, err = debugTarget(a, f); err != nil {
		return spec, err
	}
	if spec.Sandbox.Options == nil { // The sandbox is an earlier agent's.
		if spec.Sandbox.Options, err = w.configureSandbox(ctx, f.pod); err != nil {
			return spec, err
		}
	}
	args := nodekit.ContainerArgs{
		Pod: f.pod, Container: c, PodIPs: f.state.IPs, HostIPs: w.m.opts.HostIPs(),
		Sandbox: spec.Sandbox.Options, Options: spec.Options,
	}
	if err := each(w.m.hooks.containerConfigurers, func(h nodekit.ContainerConfigurer) error { return h.ConfigureContainer(ctx, args) }); err != nil {
		return spec, err
	}
	spec.Options.Cgroup, err = w.m.hooks.cgroupValues(ctx, f.pod, c)
	return spec, err
}

// debugTarget returns the instance that an ephemeral container names, if it names one.
func debugTarget(a action, f facts) (nodekit.ContainerID, error) {
	for i := range f.pod.Spec.EphemeralContainers {
		c := &f.pod.Spec.EphemeralContainers[i]
		if c.Name != a.container.Name || c.TargetContainerName == "" {
			continue
		}
		target := f.state.Newest(c.TargetContainerName)
		if target == nil || target.Phase != nodekit.ContainerRunning {
			return nodekit.ContainerID{}, fmt.Errorf("target container %q is not running", c.TargetContainerName)
		}
		return target.ID, nil
	}
	return nodekit.ContainerID{}, nil
}

// checkpointWait is how long a step waits for a checkpoint that it can do without.
const checkpointWait = 2 * time.Second

// tryToSaveCheckpoint saves the checkpoint ahead of a step whose cause or result it
// holds. A disk that is full or hangs must not keep a pod from being evicted, so
// the step goes on regardless. The saveCheckpoint action reports a failure.
func (w *worker) tryToSaveCheckpoint() {
	if w.checkpoint.unsaved() == nil {
		return
	}
	saved := make(chan error, 1)
	w.actions.Go(func() { saved <- w.checkpoint.save() })
	select {
	case <-saved:
	case <-time.After(checkpointWait):
	}
}
