package lifecycle

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/event"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/prober"
	"github.com/nodekit/nodekit/status"
)

// The kubelet's reasons for waiting containers.
const (
	reasonCrashLoopBackOff           = "CrashLoopBackOff"
	reasonCreateContainerConfigError = "CreateContainerConfigError"
	reasonCreateContainerError       = "CreateContainerError"
	reasonPreStartHookError          = "PreStartHookError"
	reasonRunContainerError          = "RunContainerError"
	reasonPostStartHookError         = "PostStartHookError"
)

// publication is what a worker has told the world.
type publication struct {
	// adopted is what an earlier agent published, or nil.
	adopted *v1.PodStatus
	status  *v1.PodStatus
	waiting map[string]v1.ContainerStateWaiting
	// heldUntil is when status must be handed on. It is zero once it has been.
	heldUntil time.Time
}

// startPatience is how long a Pending status waits for a start that is under way
// to outdate it. Most pods then cost the API server one write instead of three.
const startPatience = time.Second

// hideUnsettled shows a container as created, not running, until its postStart
// handler has succeeded. It is then neither probed nor ready.
func hideUnsettled(pod *v1.Pod, state *nodekit.PodState, mem *memory) *nodekit.PodState {
	shown := state
	for i := range state.Containers {
		instance := &state.Containers[i]
		if c, ok := podspec.Find(pod, instance.Name); !ok || !mem.awaitsPostStart(c, instance) {
			continue
		}
		if shown == state {
			shown = new(*state)
			shown.Containers = slices.Clone(state.Containers)
		}
		shown.Containers[i].Phase = nodekit.ContainerCreated
	}
	return shown
}

// probe tells the prober what runs, and returns its verdicts.
func (w *worker) probe(state *nodekit.PodState) nodekit.Verdicts {
	if w.orphan {
		return nil
	}
	w.m.opts.Prober.Update(prober.Target{Pod: w.pod, State: state, Published: w.published.adopted, Terminating: w.mem.ending != nil})
	return w.m.opts.Prober.Verdicts(w.uid)
}

// publish hands on the pod's status if it has changed.
func (w *worker) publish(f facts, state *nodekit.PodState, hostIPs []netip.Addr, waiting map[string]v1.ContainerStateWaiting) {
	switch {
	case w.orphan:
		return
	case !w.mem.admitted && !w.mem.released && len(state.Containers) == 0:
		return // A status would make the next agent take the pod as admitted.
	case w.mem.busy(task{verb: release}) && w.published.heldUntil.IsZero() && w.published.exitsShown():
		return // A release is usually instant, and the terminal status follows it.
	}
	for name, why := range waiting {
		if why.Reason == reasonCrashLoopBackOff && w.published.waiting[name] != why {
			event.Container(w.m.opts.Recorder, f.pod, name).Warningf("BackOff",
				"Back-off restarting failed container %s in pod %s", name, describe(f.pod))
		}
	}
	w.published.waiting = waiting

	in := status.Input{
		Pod: f.pod, Previous: f.status, State: state, Verdicts: f.verdicts, Waiting: waiting,
		HostIPs: hostIPs, Held: !w.mem.released, Now: f.now,
	}
	if end := w.mem.ending; end != nil {
		in.Ending, in.Failure = true, end.failure
	}
	s := status.Compute(in)
	for _, h := range w.m.hooks.statusAmenders {
		h.AmendStatus(nodekit.StatusArgs{Pod: f.pod, State: state, Status: s})
	}
	p := &w.published
	if f.status == p.adopted || !equality.Semantic.DeepEqual(s, f.status) {
		p.status, p.heldUntil = s, earlier(p.heldUntil, f.now.Add(startPatience))
	}
	fleeting := s.Phase == v1.PodPending && len(waiting) == 0 && w.mem.starting() && f.now.Before(p.heldUntil)
	if !p.heldUntil.IsZero() && !fleeting {
		p.heldUntil = time.Time{}
		w.m.statuses.SetStatus(f.pod, p.status)
	}
}

// exitsShown reports whether the last status has the end of every container.
func (p *publication) exitsShown() bool {
	return p.status != nil && !slices.ContainsFunc(slices.Concat(p.status.InitContainerStatuses, p.status.ContainerStatuses, p.status.EphemeralContainerStatuses),
		func(s v1.ContainerStatus) bool { return s.State.Running != nil })
}

func (w *worker) beginEnding(end ending) {
	if w.mem.ending == nil && end.failure != nil {
		event.Pod(w.m.opts.Recorder, w.pod).Normalf(end.failure.Reason, "%s", end.failure.Message)
	}
	w.mem.end(end)
}

func (w *worker) refuse(ctx context.Context, refusal *nodekit.RefusalError, now time.Time) {
	if w.mem.ending != nil {
		return
	}
	logr.FromContextOrDiscard(ctx).Info("Refused a pod", "reason", refusal.Reason, "message", refusal.Message)
	event.Pod(w.m.opts.Recorder, w.pod).Warningf(refusal.Reason, "%s", refusal.Message)
	w.mem.end(endWithin(0, now, &status.Failure{Reason: refusal.Reason, Message: "Pod was rejected: " + refusal.Message}))
}

// warningInterval spaces out the reports of one unchanging failure. A pod's
// events are rate-limited as a whole, so retries must not use them up.
const warningInterval = time.Minute

// warning is the last report of a task's failure.
type warning struct {
	message string
	at      time.Time
}

// warn logs a failed action and records its event.
func (w *worker) warn(ctx context.Context, a action, o outcome, now time.Time) {
	message := o.err.Error()
	if last := w.warned[a.task]; last.message == message && now.Sub(last.at) < warningInterval {
		return
	}
	w.warned[a.task] = warning{message, now}
	logr.FromContextOrDiscard(ctx).Error(o.err, "An action failed", "action", a.verb, "target", a.target)
	if o.quiet || w.orphan {
		return
	}
	recorder := w.m.opts.Recorder
	switch a.verb {
	case startContainer:
		if o.reason == reasonPostStartHookError {
			// The details stay out of events, which more people can read than pods.
			event.Container(recorder, w.pod, a.target).Warningf("FailedPostStartHook", "PostStartHook failed")
		} else {
			event.Container(recorder, w.pod, a.target).Warningf("Failed", "Error: %s", message)
		}
	case preStop:
		event.Container(recorder, w.pod, a.container.Name).Warningf("FailedPreStopHook", "PreStopHook failed")
	case removeGarbage, purge, saveCheckpoint:
	default:
		event.Pod(recorder, w.pod).Warningf(o.reason, "%s", message)
	}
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
