package lifecycle

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/internal/podstate"
	"github.com/nodekit/nodekit/status"
)

var deadlineExceeded = &status.Failure{
	Reason:  "DeadlineExceeded",
	Message: "Pod was active on the node longer than the specified deadline",
}

// decideTermination says whether the facts end the pod, and how. Like makePlan, it does
// no I/O. The result goes into the progress before the plan is made.
func decideTermination(f facts, progress *progress) (t termination, ends bool) {
	grace := specGrace(f.pod)
	if deletionGrace := f.pod.DeletionGracePeriodSeconds; deletionGrace != nil {
		grace = seconds(*deletionGrace)
	}
	t = terminateWithin(grace, f.now, nil)

	// A deletion counts even for a pod that is ending, because it may shorten the grace period.
	if f.removed || f.pod.DeletionTimestamp != nil {
		return t, true
	}
	if progress.stage.isEnding() {
		return t, false
	}
	// Others may end a pod too, by writing a terminal phase.
	if isTerminal(&f.pod.Status) || isTerminal(f.status) {
		t.finished = true
		return t, true
	}

	p := newPlanner(f, progress)
	t.finished = p.finished()
	// A pod that finished in time has met its deadline, however late that is noticed.
	activeUntil := f.now
	if t.finished {
		activeUntil = p.lastAppExit()
	}
	if deadline := p.activeDeadline(); !deadline.IsZero() && !activeUntil.Before(deadline) {
		t.failure = deadlineExceeded
	}
	return t, t.finished || t.failure != nil
}

func (p *planner) lastAppExit() (last time.Time) {
	for _, c := range p.pod.Spec.Containers {
		if instance := p.state.Newest(c.Name); instance != nil && instance.FinishedAt.After(last) {
			last = instance.FinishedAt
		}
	}
	return last
}

// activeDeadline is when the pod has run for too long, or zero.
func (p *planner) activeDeadline() time.Time {
	limit := p.pod.Spec.ActiveDeadlineSeconds
	switch {
	case limit == nil:
		return time.Time{}
	case p.status == nil || p.status.StartTime == nil:
		// The status of this sync sets the start time, in whole seconds.
		return p.now.Truncate(time.Second).Add(seconds(*limit))
	default:
		return p.status.StartTime.Add(seconds(*limit))
	}
}

// finished reports whether no app container runs or ever will.
func (p *planner) finished() bool {
	if p.initFailed() || p.appsDone() {
		return true
	}
	return p.sandbox == nil && !p.mayGetNewSandbox()
}

// initFailed reports whether an init container has failed for good.
func (p *planner) initFailed() bool {
	if podstate.Initialized(p.pod, p.state) {
		return false
	}
	for c := range podspec.All(p.pod) {
		last := p.state.Newest(c.Name)
		if c.Kind == podspec.Init && p.done(c, last) && last.Failed() {
			return true
		}
	}
	return false
}

func (p *planner) appsDone() bool {
	for c := range podspec.All(p.pod) {
		if c.Kind == podspec.App && !p.done(c, p.state.Newest(c.Name)) {
			return false
		}
	}
	return true
}

// done reports whether c's last instance, which may be nil, has exited and gets no successor.
func (p *planner) done(c podspec.Container, last *nodekit.ContainerState) bool {
	return last != nil && last.Phase == nodekit.ContainerExited && !p.runsAgain(c, last)
}

// mayGetNewSandbox reports whether the pod can go on without the sandbox that it has
// had. A new one runs the init containers again, and is of use only to an app
// container that may run again.
func (p *planner) mayGetNewSandbox() bool {
	var anyHasRun, appMayRestart bool
	for c := range podspec.All(p.pod) {
		hasRun := p.hasRun(c)
		if hasRun && c.Kind == podspec.Init && p.initRunsOnce(c) {
			return false
		}
		if hasRun {
			anyHasRun = true
		}
		mayRestart := !runsOnce(p.pod, c) || len(c.RestartPolicyRules) > 0
		if c.Kind == podspec.App && mayRestart {
			appMayRestart = true
		}
	}
	return !anyHasRun || appMayRestart
}

func (p *planner) hasRun(c podspec.Container) bool {
	return slices.ContainsFunc(p.state.Containers, func(instance nodekit.ContainerState) bool {
		return instance.Name == c.Name && instance.Phase != nodekit.ContainerCreated && !instance.Superseded
	})
}

// initRunsOnce reports whether not even a new sandbox runs an init container again.
// In a pod that restarts, each sandbox needs its init containers, whatever their own policy.
func (p *planner) initRunsOnce(c podspec.Container) bool {
	return p.pod.Spec.RestartPolicy == v1.RestartPolicyNever && runsOnce(p.pod, c)
}
