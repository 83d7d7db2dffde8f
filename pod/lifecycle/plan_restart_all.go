package lifecycle

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/internal/podstatus"
)

// fullRestart is the progress of the action RestartAllContainers. It stops every container
// but the ephemeral ones. Those instances then count for nothing, so the pod begins again
// with its first init container, in the sandbox that it has.
type fullRestart struct {
	// stopping holds from the exit that calls for it until nothing runs.
	stopping bool
	// superseded are the instances that the last one has done away with.
	superseded sets.Set[nodekit.ContainerID]
}

// followFullRestart begins a full restart if an exit calls for one, and ends its stopping.
// It reports whether that has changed which instances are superseded.
func (p *progress) followFullRestart(f facts) (changed bool) {
	if !podspec.MayRestartAll(f.pod) {
		return false
	}
	restart, planner := &p.fullRestart, newPlanner(f, p)
	switch {
	case restart.stopping && (p.stage.isEnding() || planner.allHaveStopped()):
		*restart = fullRestart{superseded: sets.New[nodekit.ContainerID]()}
		for i := range f.state.Containers {
			if instance := &f.state.Containers[i]; instance.Superseded {
				restart.superseded.Insert(instance.ID)
			}
		}
		return false
	case !restart.stopping && planner.callsForFullRestart():
		restart.stopping = true
		return true
	default:
		return false
	}
}

// callsForFullRestart reports whether an exit matches a rule with that action, in a pod that goes on.
func (p *planner) callsForFullRestart() bool {
	if p.progress.stage.isEnding() || p.removed || p.pod.DeletionTimestamp != nil {
		return false
	}
	// An earlier agent may have stopped the sidecars because the work was done.
	if isTerminal(&p.pod.Status) || isTerminal(p.status) || p.initFailed() || p.appsDone() {
		return false
	}
	for c := range podspec.All(p.pod) {
		last := p.state.Newest(c.Name)
		if last == nil || last.Phase != nodekit.ContainerExited || last.Superseded {
			continue
		}
		if stop := p.progress.stops[last.ID]; !stop.pending && (stop.cause == specChanged || stop.cause == resized) {
			continue // The node has asked for this exit, and replaces only that container.
		}
		if c.ActionFor(last) == v1.ContainerRestartRuleActionRestartAllContainers {
			return true
		}
	}
	return false
}

// allHaveStopped reports whether no superseded instance runs, or may yet.
func (p *planner) allHaveStopped() bool {
	mayRun := func(instance nodekit.ContainerState) bool {
		return instance.Superseded && instance.Phase != nodekit.ContainerExited
	}
	return !slices.ContainsFunc(p.state.Containers, mayRun) && len(p.startsToSupersede()) == 0
}

func (p *planner) startsToSupersede() (starts []task) {
	for t, a := range p.progress.running {
		if t.step == startContainer && a.container.Kind != podspec.Ephemeral {
			starts = append(starts, t)
		}
	}
	return starts
}

// stopForFullRestart stops the containers all at once, with no preStop handler or grace period.
func (p *planner) stopForFullRestart() {
	p.cancel = append(p.cancel, p.startsToSupersede()...)
	p.cancelSpentPreStops()
	for instance := range p.liveInstances() {
		if instance.Superseded {
			p.stop(stopRequest{instance: instance, cause: allRestarting, deadline: p.now})
		}
	}
	p.collectGarbage()
	if p.allHaveStopped() {
		p.wakeAt(p.now)
	}
}

// addUnstartedSuccessors supersedes each instance that was removed before its start, if its
// predecessor is. Such an instance is recalled with its predecessor's exit.
func (r *fullRestart) addUnstartedSuccessors(state *nodekit.PodState, shown *v1.PodStatus, starts map[string]startRecord) {
	for i := range state.Containers {
		instance := &state.Containers[i]
		neverStarted := recalled(instance) && starts[instance.Name].Instance != instanceID(instance.ID)
		if neverStarted && r.superseded.Has(predecessorOfWaiting(shown, instance.ID)) {
			r.superseded.Insert(instance.ID)
		}
	}
}

// markSuperseded sets the field of that name, in a state that may be changed.
func (r *fullRestart) markSuperseded(pod *v1.Pod, state *nodekit.PodState, shown *v1.PodStatus, starts map[string]startRecord) {
	if !r.stopping && len(r.superseded) == 0 {
		return
	}
	r.addUnstartedSuccessors(state, shown, starts)
	for i := range state.Containers {
		instance := &state.Containers[i]
		c, inSpec := podspec.Find(pod, instance.Name)
		isSpared := inSpec && c.Kind == podspec.Ephemeral
		instance.Superseded = !isSpared && (r.stopping || r.superseded.Has(instance.ID))
	}
}

// predecessorOfWaiting returns whose exit a status shows for an instance that waits, or the zero ID.
func predecessorOfWaiting(shown *v1.PodStatus, id nodekit.ContainerID) (predecessor nodekit.ContainerID) {
	for status := range podstatus.Containers(shown) {
		last := status.LastTerminationState.Terminated
		if status.ContainerID == id.String() && status.State.Waiting != nil && last != nil {
			predecessor, _ = nodekit.ParseContainerID(last.ContainerID)
		}
	}
	return predecessor
}
