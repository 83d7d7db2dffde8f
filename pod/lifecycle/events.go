package lifecycle

import (
	"context"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/event"
	"github.com/nodekit/nodekit/status"
)

// warningInterval spaces out the reports of one unchanging failure. A pod's
// events are rate-limited as a whole, so retries must not use them up.
const warningInterval = time.Minute

// warning is the last report of a task's failure.
type warning struct {
	message string
	at      time.Time
}

// beginTermination ends the pod, with an event if the node is failing it.
func (w *worker) beginTermination(t termination) {
	if t.failure != nil && !w.progress.stage.isEnding() {
		event.Pod(w.m.opts.Recorder, w.pod).Normalf(t.failure.Reason, "%s", t.failure.Message)
	}
	w.progress.terminate(t)
}

// refuse fails a pod for the refusal that err wraps.
func (w *worker) refuse(ctx context.Context, refusal *nodekit.RefusalError, err error, now time.Time) {
	if w.progress.stage.isEnding() {
		return
	}
	logWithHook(ctx, err).Info("Refused a pod", "reason", refusal.Reason, "message", refusal.Message)
	event.Pod(w.m.opts.Recorder, w.pod).Warningf(refusal.Reason, "%s", refusal.Message)
	failure := &status.Failure{Reason: refusal.Reason, Message: "Pod was rejected: " + refusal.Message}
	w.progress.terminate(terminateWithin(0, now, failure))
}

// recordBackOffs records an event for each container that has entered a crash back-off.
func (w *worker) recordBackOffs(pod *v1.Pod, waiting map[string]v1.ContainerStateWaiting) {
	for name, why := range waiting {
		if why.Reason == reasonCrashLoopBackOff && w.published.waiting[name] != why {
			event.Container(w.m.opts.Recorder, pod, name).Warningf("BackOff",
				"Back-off restarting failed container %s in pod %s", name, describe(pod))
		}
	}
}

// warn logs a failed action and records its event.
func (w *worker) warn(ctx context.Context, a action, o outcome, now time.Time) {
	message := o.err.Error()
	last := w.warned[a.task]
	if last.message == message && now.Sub(last.at) < warningInterval {
		return
	}
	w.warned[a.task] = warning{message, now}
	logWithHook(ctx, o.err).Error(withOutput(o.err), "An action failed", "step", a.step, "target", a.target)
	if o.quiet || w.isOrphan() {
		return
	}

	// A handler's output stays out of events, which more people can read than pods.
	recorder := w.m.opts.Recorder
	switch a.step {
	case startContainer:
		if o.reason == reasonPostStartHookError {
			event.Container(recorder, w.pod, a.container.Name).Warningf("FailedPostStartHook", "PostStartHook failed")
		} else {
			event.Container(recorder, w.pod, a.container.Name).Warningf("Failed", "Error: %s", message)
		}
	case preStop:
		event.Container(recorder, w.pod, a.container.Name).Warningf("FailedPreStopHook", "PreStopHook failed")
	case removeGarbage, purge, saveCheckpoint:
		// These are the node's troubles, and not the pod's.
	default:
		event.Pod(recorder, w.pod).Warningf(o.reason, "%s", message)
	}
}

// logWithHook returns the context's logger, naming the hook if err came from one.
func logWithHook(ctx context.Context, err error) logr.Logger {
	log := logr.FromContextOrDiscard(ctx)
	if name, ok := failedHook(err); ok {
		return log.WithValues("hook", name)
	}
	return log
}

// killingMessage is the kubelet's event for a container that is being stopped.
func killingMessage(name string, cause stopCause) string {
	switch cause {
	case specChanged:
		return "Container " + name + " definition changed, will be restarted"
	case resized:
		return "Container " + name + " resize requires restart"
	case livenessFailed:
		return "Container " + name + " failed liveness probe, will be restarted"
	case startupFailed:
		return "Container " + name + " failed startup probe, will be restarted"
	case postStartFailed:
		return "FailedPostStartHook"
	default:
		return "Stopping container " + name
	}
}

// describe names a pod as the kubelet's messages do.
func describe(pod *v1.Pod) string {
	return pod.Name + "_" + pod.Namespace + "(" + string(pod.UID) + ")"
}
