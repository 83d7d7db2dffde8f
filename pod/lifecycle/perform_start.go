package lifecycle

import (
	"context"
	"fmt"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/event"
	"github.com/nodekit/nodekit/internal/observe"
)

// startContainer takes a container from its configuration to the end of its postStart handler.
func (w *worker) startContainer(ctx context.Context, a action, f facts) outcome {
	o := outcome{started: a.instance}
	if a.instance == (nodekit.ContainerID{}) {
		o = w.runNewInstance(ctx, a, f)
	}
	if o.err != nil || !hasPostStart(a.container) {
		return o
	}
	id := o.started
	err := observe.Nested(ctx, nodekit.Operation{Kind: nodekit.OperationHandler, Name: "postStart"}, func(ctx context.Context) error {
		return w.runHandler(ctx, a.container.Lifecycle.PostStart, a.container, id, f)
	})
	o = outcomeOf(reasonPostStartHookError, err)
	o.started = id
	return o
}

// runNewInstance configures, creates and starts an instance.
func (w *worker) runNewInstance(ctx context.Context, a action, f facts) outcome {
	c := a.container.Container
	events := event.Container(w.m.opts.Recorder, f.pod, c.Name)

	spec, err := w.configureContainer(ctx, a, f)
	if err != nil {
		return outcomeOf(reasonCreateContainerConfigError, err)
	}
	id, err := w.createInstance(ctx, spec)
	if err != nil {
		return outcomeOf(reasonCreateContainerError, err)
	}
	events.Normalf("Created", "Created container: %s", c.Name)

	if err := w.m.hooks.beforeStart(ctx, nodekit.StartArgs{Pod: f.pod, Container: c, ID: id}); err != nil {
		w.discardAtShutdown(ctx, id)
		return outcomeOf(reasonPreStartHookError, err)
	}
	if o := w.startInstance(ctx, a, id, f.pod); o.err != nil {
		return o
	}
	events.Normalf("Started", "Started container %s", c.Name)
	return outcome{started: id}
}

// configureContainer has the hooks fill in a container's options.
func (w *worker) configureContainer(ctx context.Context, a action, f facts) (ContainerSpec, error) {
	c := a.container.Container
	target, err := debugTarget(c.Name, f)
	if err != nil {
		return ContainerSpec{}, err
	}
	sandboxOptions := w.sandboxOptions.Load()
	if sandboxOptions == nil { // An earlier agent made the sandbox.
		if sandboxOptions, err = w.configureSandbox(ctx, f.pod); err != nil {
			return ContainerSpec{}, err
		}
	}
	options, err := w.m.hooks.containerOptions(ctx, nodekit.ContainerArgs{
		Pod:       f.pod,
		Container: c,
		PodIPs:    f.state.IPs,
		HostIPs:   w.m.opts.HostIPs(),
		Sandbox:   sandboxOptions,
	})
	return ContainerSpec{
		SandboxID:    a.sandbox.ID,
		Sandbox:      SandboxSpec{Pod: f.pod, Attempt: a.sandbox.Attempt, Options: sandboxOptions},
		Container:    c,
		RestartCount: a.restartCount,
		Target:       target,
		Options:      options,
	}, err
}

// debugTarget returns the instance that an ephemeral container names, if it names one.
func debugTarget(name string, f facts) (nodekit.ContainerID, error) {
	for i := range f.pod.Spec.EphemeralContainers {
		c := &f.pod.Spec.EphemeralContainers[i]
		if c.Name != name || c.TargetContainerName == "" {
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

func (w *worker) createInstance(ctx context.Context, spec ContainerSpec) (id nodekit.ContainerID, err error) {
	// From here on, the next agent may find an instance and must know how far it came.
	w.tryToSaveCheckpoint()
	err = w.m.shutdown.uninterrupted(ctx, createShutdownTimeout, func(ctx context.Context) error {
		id, err = w.m.runtime.CreateContainer(ctx, spec)
		return err
	})
	return id, err
}

func (w *worker) startInstance(ctx context.Context, a action, id nodekit.ContainerID, pod *v1.Pod) outcome {
	askedRuntime := false
	err := w.m.shutdown.start(ctx, func(ctx context.Context) error {
		if err := w.recordStart(a, id, pod); err != nil {
			return err
		}
		askedRuntime = true
		return w.m.runtime.StartContainer(ctx, id)
	})
	if !askedRuntime {
		w.discardAtShutdown(ctx, id)
	}
	o := outcomeOf(reasonRunContainerError, err)
	// The worker may see the failed instance first, and end the pod. The error says why it failed.
	o.answered = askedRuntime && w.m.shutdown.running.Err() == nil
	return o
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
