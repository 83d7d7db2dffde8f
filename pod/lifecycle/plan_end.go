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

// decideEnd says whether the facts end the pod, and how. Like makePlan, it does
// no I/O. The result goes into the memory before the plan is made.
func decideEnd(f facts, mem *memory) (ending, bool) {
	p := newPlanner(f, mem)
	end := ending{deadline: f.now.Add(specGrace(f.pod))}
	if grace := f.pod.DeletionGracePeriodSeconds; grace != nil {
		end.deadline = f.now.Add(seconds(*grace))
	}
	if f.removed || f.pod.DeletionTimestamp != nil {
		return end, true
	}
	if mem.ending != nil {
		return end, false
	}
	// Others may end a pod too, by writing a terminal phase.
	if terminal(&f.pod.Status) || terminal(f.status) {
		end.finished = true
		return end, true
	}
	activeUntil := f.now
	if end.finished = p.finished(); end.finished {
		activeUntil = p.lastAppExit()
	}
	if at := p.activeDeadline(); !at.IsZero() && !activeUntil.Before(at) {
		end.failure = deadlineExceeded
	}
	return end, end.finished || end.failure != nil
}

func (p *planner) lastAppExit() (last time.Time) {
	for _, c := range p.pod.Spec.Containers {
		if instance := p.state.Newest(c.Name); instance != nil && instance.FinishedAt.After(last) {
			last = instance.FinishedAt
		}
	}
	return last
}

func terminal(s *v1.PodStatus) bool {
	return s != nil && (s.Phase == v1.PodSucceeded || s.Phase == v1.PodFailed)
}

// activeDeadline is when the pod has run for too long, or zero.
func (p *planner) activeDeadline() time.Time {
	limit := p.pod.Spec.ActiveDeadlineSeconds
	switch {
	case limit == nil:
		return time.Time{}
	case p.status == nil || p.status.StartTime == nil:
		// The status of this pass sets the start time, in whole seconds.
		return p.now.Truncate(time.Second).Add(seconds(*limit))
	default:
		return p.status.StartTime.Add(seconds(*limit))
	}
}

// finished reports whether no app container runs or ever will.
func (p *planner) finished() bool {
	initialized := podstate.Initialized(p.pod, p.state)
	appsDone, appsMayRestart := true, false
	for c := range podspec.All(p.pod) {
		last := p.state.Newest(c.Name)
		ended := last != nil && last.Phase != nodekit.ContainerCreated && !p.live(last) && !p.runsAgain(c, last)
		never := c.Policy(p.pod) == v1.RestartPolicyNever
		switch c.Kind {
		case podspec.Init:
			if !initialized && last != nil && (ended && last.Failed() || never && last.Phase == nodekit.ContainerUnknown) {
				return true
			}
		case podspec.App:
			appsDone = appsDone && ended
			appsMayRestart = appsMayRestart || !never || len(c.RestartPolicyRules) > 0
		default:
		}
	}
	// A new sandbox would run everything again, which a pod that never restarts forbids.
	hasRun := slices.ContainsFunc(p.state.Containers, func(c nodekit.ContainerState) bool { return c.Phase != nodekit.ContainerCreated })
	return appsDone || p.sandbox == nil && hasRun && !appsMayRestart
}
