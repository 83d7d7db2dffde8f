package lifecycle

import (
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// live reports whether an instance may be running.
func live(instance *nodekit.ContainerState) bool {
	return instance.Phase == nodekit.ContainerRunning || instance.Phase == nodekit.ContainerUnknown
}

func (p *planner) liveInstances() iter.Seq[*nodekit.ContainerState] {
	return func(yield func(*nodekit.ContainerState) bool) {
		for i := range p.state.Containers {
			instance := &p.state.Containers[i]
			if live(instance) && !yield(instance) {
				return
			}
		}
	}
}

func (p *planner) anyLive() bool {
	return p.anyLiveWith(func(*nodekit.ContainerState) bool { return true })
}

func (p *planner) anyLiveWith(match func(*nodekit.ContainerState) bool) bool {
	for instance := range p.liveInstances() {
		if match(instance) {
			return true
		}
	}
	return false
}

// whyStop says whether a live instance must stop although its pod goes on.
func (p *planner) whyStop(instance *nodekit.ContainerState) (stopCause, bool) {
	if stop, ok := p.progress.stops[instance.ID]; ok {
		return stop.cause, true
	}
	c, inSpec := p.specOf(instance)
	verdicts := p.verdicts[instance.ID]
	switch {
	case !inSpec || p.state.Newest(instance.Name) != instance:
		return stray, true
	case !p.inSandbox(instance):
		return sandboxLost, true
	case instance.Phase == nodekit.ContainerUnknown:
		return unknownState, true
	case c.Kind != podspec.Ephemeral && c.Outdated(instance):
		return specChanged, true
	case slices.Contains(p.allocation.Restart, instance.ID):
		return resized, true
	case verdicts.Liveness == nodekit.Failing:
		return livenessFailed, true
	case verdicts.Startup == nodekit.Failing:
		return startupFailed, true
	default:
		return "", false
	}
}

// stopRequest asks for an instance to be stopped.
type stopRequest struct {
	instance *nodekit.ContainerState
	cause    stopCause
	deadline time.Time
	// waitForOthers holds back the signal until the deadline, but not the preStop handler.
	waitForOthers bool
}

// stopUnwanted stops single containers of a pod that goes on.
func (p *planner) stopUnwanted() {
	p.cancelSpentPreStops()
	for instance := range p.liveInstances() {
		cause, mustStop := p.whyStop(instance)
		if !mustStop {
			continue
		}
		c, _ := p.specOf(instance)
		p.stop(stopRequest{instance: instance, cause: cause, deadline: p.now.Add(containerGrace(p.pod, c, cause))})
	}
}

// stopContainers stops every container, and reports whether that is done. The preStop
// handlers begin together. Sidecars are signalled last, one at a time in reverse
// order, until the deadline ends all waiting.
func (p *planner) stopContainers(cause stopCause, deadline time.Time) (done bool) {
	p.cancelSpentPreStops()
	const none = -1
	lastSidecar := none
	othersLive := p.progress.busyWith(startContainer)
	for instance := range p.liveInstances() {
		if c, _ := p.specOf(instance); c.Kind == podspec.Sidecar {
			lastSidecar = max(lastSidecar, c.Index)
		} else {
			othersLive = true
		}
		// All share the deadline of the first that was stopped for this cause.
		if stop := p.progress.stops[instance.ID]; stop.cause == cause {
			deadline = earlier(deadline, stop.deadline)
		}
	}
	for instance := range p.liveInstances() {
		request := stopRequest{instance: instance, cause: cause, deadline: deadline}
		if c, _ := p.specOf(instance); c.Kind == podspec.Sidecar {
			request.waitForOthers = othersLive || c.Index < lastSidecar
		}
		p.stop(request)
	}
	return !othersLive && lastSidecar == none
}

// stop takes the next step in stopping an instance: its preStop handler, or the signal.
func (p *planner) stop(request stopRequest) {
	instance := request.instance
	if p.progress.busy(starting(instance.Name)) {
		return // The start ends first, by itself or by being cancelled.
	}
	c, _ := p.specOf(instance)
	next := action{container: c, instance: instance.ID, cause: request.cause, deadline: request.deadline}
	stop, known := p.progress.stops[instance.ID]
	if known {
		next.cause = stop.cause
		next.deadline = earlier(stop.deadline, request.deadline)
	}
	next.announce = !stop.begun

	handler := task{preStop, instance.ID.ID}
	signal := task{stopContainer, instance.ID.ID}
	if underWay, ok := p.progress.running[signal]; ok {
		p.hasten(underWay, next.deadline)
		return
	}

	if p.now.Before(next.deadline) {
		handlerIsDue := !stop.begun && hasPreStop(c) && instance.Phase == nodekit.ContainerRunning
		if handlerIsDue {
			next.task = handler
			p.want(next)
		}
		if handlerIsDue || p.progress.busy(handler) {
			p.wakeAt(next.deadline)
			return
		}
		if request.waitForOthers {
			p.wakeAt(next.deadline)
			p.explain(nodekit.Wait{For: fmt.Sprintf("other containers to exit, before sidecar %q is stopped", c.Name), Deadline: next.deadline})
			return
		}
	}
	if p.progress.busy(handler) {
		p.cancel = append(p.cancel, handler)
	}
	next.task = signal
	p.want(next)
}

// hasten cancels a stop whose deadline has come closer, so that it is made again.
func (p *planner) hasten(underWay action, deadline time.Time) {
	// A new stop would take minStopGrace too.
	wouldEndSooner := p.now.Add(minStopGrace).Before(underWay.deadline)
	if deadline.Before(underWay.deadline) && wouldEndSooner {
		p.cancel = append(p.cancel, underWay.task)
	}
}

// cancelSpentPreStops cancels the handlers of containers that have exited.
func (p *planner) cancelSpentPreStops() {
	for t, a := range p.progress.running {
		isItsInstance := func(instance *nodekit.ContainerState) bool { return instance.ID == a.instance }
		if t.step == preStop && !p.anyLiveWith(isItsInstance) {
			p.cancel = append(p.cancel, t)
		}
	}
}

// stopSandboxes stops every sandbox, and reports whether that is done.
func (p *planner) stopSandboxes() (done bool) { return p.stopOtherSandboxes("") }

// stopOtherSandboxes stops each sandbox but one as soon as nothing runs in it. Even a
// sandbox that has died must be stopped, because it still holds its network.
func (p *planner) stopOtherSandboxes(keep nodekit.SandboxID) (done bool) {
	occupied := map[nodekit.SandboxID]bool{}
	for instance := range p.liveInstances() {
		occupied[instance.Sandbox] = true
	}
	done = true
	for _, sandbox := range p.state.Sandboxes {
		if sandbox.ID == keep || p.progress.stoppedSandboxes[sandbox.ID] {
			continue
		}
		done = false
		if !occupied[sandbox.ID] {
			p.want(action{task: task{stopSandbox, string(sandbox.ID)}, sandbox: sandbox})
		}
	}
	return done
}
