package lifecycle

import (
	"context"
	"fmt"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/event"
	"github.com/nodekit/nodekit/internal/observe"
)

// perform carries out an action. It runs beside the worker, so of the worker's fields
// it may use only those that never change or are marked as shared.
func (w *worker) perform(ctx context.Context, a action, f facts) outcome {
	if a.announce && !w.isOrphan() {
		event.Container(w.m.opts.Recorder, f.pod, a.container.Name).Normalf("Killing", "%s", killingMessage(a.container.Name, a.cause))
	}
	op := nodekit.Operation{Kind: nodekit.OperationStep, Name: string(a.step), Container: a.containerName()}
	ctx, end := observe.Begin(ctx, w.m.opts.Observer, op)
	o := w.performStep(ctx, a, f)
	end(o.observed())
	return o
}

func (w *worker) performStep(ctx context.Context, a action, f facts) outcome {
	hooks := &w.m.hooks
	runtime := w.m.runtime
	switch a.step {
	case admit:
		return outcomeOf("FailedAdmission", w.m.admission.admit(ctx, f.pod))
	case prepare:
		return outcomeOf("FailedPrepare", hooks.prepare(ctx, f.pod))
	case update:
		return outcomeOf("FailedUpdate", hooks.update(ctx, f.pod))
	case resize:
		return outcomeOf("ResizeError", hooks.resize(ctx, f.pod, f.state))
	case runSandbox:
		return outcomeOf("FailedCreatePodSandBox", w.runSandbox(ctx, a, f.pod))
	case startContainer:
		return w.startContainer(ctx, a, f)
	case preStop:
		w.tryToSaveCheckpoint()
		return outcomeOf("FailedPreStopHook", w.runHandler(ctx, a.container.Lifecycle.PreStop, a.container, a.instance, f))
	case stopContainer:
		w.tryToSaveCheckpoint()
		grace := max(a.deadline.Sub(f.now), minStopGrace)
		return outcomeOf("FailedKillPod", runtime.StopContainer(ctx, a.instance, grace))
	case stopSandbox:
		return outcomeOf("FailedKillPod", runtime.StopSandbox(ctx, a.sandbox.ID))
	case removeGarbage:
		if a.reclamation != nil {
			return outcomeOf("FailedRemove", w.performReclaim(ctx, a.reclamation))
		}
		return outcomeOf("FailedRemove", runtime.RemoveGarbage(ctx, a.garbage))
	case release:
		return outcomeOf("FailedRelease", w.m.admission.release(ctx, w.uid))
	case cleanUp:
		w.tryToSaveCheckpoint()
		return outcomeOf("FailedCleanUp", hooks.cleanUp(ctx, w.uid))
	case purge:
		return outcomeOf("FailedRemove", w.purge(ctx, a.garbage))
	case saveCheckpoint:
		return outcomeOf("FailedCheckpoint", w.checkpoint.save())
	default:
		panic("lifecycle: unknown step " + a.step)
	}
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

// configureSandbox asks the hooks for the sandbox's options, and keeps them for its containers.
func (w *worker) configureSandbox(ctx context.Context, pod *v1.Pod) (*nodekit.SandboxOptions, error) {
	options, err := w.m.hooks.sandboxOptions(ctx, pod)
	if err != nil {
		return nil, err
	}
	w.sandboxOptions.Store(options)
	return options, nil
}

// purge removes the checkpoint last, so that a pod that is half removed is found again.
func (w *worker) purge(ctx context.Context, garbage Garbage) error {
	if err := w.m.runtime.RemoveGarbage(ctx, garbage); err != nil {
		return err
	}
	if last, ok := w.checkpoint.get(); ok && !w.isMirrored() {
		// A full disk must not keep the pod, which may be what fills it.
		if err := w.m.finished.add(w.uid, last); err != nil {
			logr.FromContextOrDiscard(ctx).Error(err, "Could not record that the job has run")
		}
	}
	return w.checkpoint.remove()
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
