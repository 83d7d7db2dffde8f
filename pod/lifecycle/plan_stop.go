package lifecycle

import (
	"iter"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// live reports whether an instance may be running.
func live(instance *nodekit.ContainerState) bool {
	return instance.Phase == nodekit.ContainerRunning || instance.Phase == nodekit.ContainerUnknown
}

func (p *planner) anyLive() bool {
	for range p.liveInstances() {
		return true
	}
	return false
}

func (p *planner) liveInstances() iter.Seq[*nodekit.ContainerState] {
	return func(yield func(*nodekit.ContainerState) bool) {
		for i := range p.state.Containers {
			if instance := &p.state.Containers[i]; live(instance) && !yield(instance) {
				return
			}
		}
	}
}

func (p *planner) beingStopped(instance *nodekit.ContainerState) bool {
	return p.mem.busy(task{stopContainer, instance.ID.ID})
}

// whyStop says whether a live instance must stop although its pod goes on.
func (p *planner) whyStop(instance *nodekit.ContainerState) (stopCause, bool) {
	if s, ok := p.mem.stops[instance.ID]; ok {
		return s.cause, true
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
	case slices.Contains(p.resize.Restart, instance.ID):
		return resized, true
	case verdicts.Liveness == nodekit.Failing:
		return livenessFailed, true
	case verdicts.Startup == nodekit.Failing:
		return startupFailed, true
	default:
		return "", false
	}
}

// stopUnwanted stops single containers of a pod that goes on.
func (p *planner) stopUnwanted() {
	p.cancelSpentPreStops()
	for instance := range p.liveInstances() {
		if cause, ok := p.whyStop(instance); ok {
			c, _ := p.specOf(instance)
			p.stop(c, instance, cause, p.now.Add(containerGrace(p.pod, c, cause)), false)
		}
	}
}

// stopAll stops every container, and reports whether that is done. The preStop
// handlers begin together. Sidecars are signalled last, one at a time in reverse
// order, until the deadline ends all waiting.
func (p *planner) stopAll(cause stopCause, deadline time.Time) bool {
	p.cancelSpentPreStops()
	othersLive, lastSidecar := p.mem.busyWith(startContainer), -1
	for instance := range p.liveInstances() {
		if c, _ := p.specOf(instance); c.Kind == podspec.Sidecar {
			lastSidecar = max(lastSidecar, c.Index)
		} else {
			othersLive = true
		}
		if s := p.mem.stops[instance.ID]; s.cause == cause {
			deadline = earlier(deadline, s.deadline)
		}
	}
	for instance := range p.liveInstances() {
		c, _ := p.specOf(instance)
		p.stop(c, instance, cause, deadline, c.Kind == podspec.Sidecar && (othersLive || c.Index < lastSidecar))
	}
	return !othersLive && lastSidecar < 0
}

// stop takes the next step in stopping an instance. If held, the signal waits
// for the deadline.
func (p *planner) stop(c podspec.Container, instance *nodekit.ContainerState, cause stopCause, deadline time.Time, held bool) {
	if p.mem.busy(starting(c.Name)) {
		return // The start ends first, by itself or by being cancelled.
	}
	progress, begun := p.mem.stops[instance.ID]
	if begun {
		cause, deadline = progress.cause, earlier(progress.deadline, deadline)
	}
	handler, signal := task{preStop, instance.ID.ID}, task{stopContainer, instance.ID.ID}
	next := action{container: c, instance: instance.ID, cause: cause, deadline: deadline, announce: !progress.preStopDone}

	if underWay, ok := p.mem.running[signal]; ok {
		// Past its deadline, a stop is within minStopGrace of the kill anyway.
		if deadline.Before(underWay.deadline) && p.now.Add(minStopGrace).Before(underWay.deadline) {
			p.cancel = append(p.cancel, signal)
		}
		return
	}
	if p.now.Before(deadline) {
		if !progress.preStopDone && instance.Phase == nodekit.ContainerRunning && c.Lifecycle != nil && c.Lifecycle.PreStop != nil {
			next.task = handler
			p.want(next)
			held = true
		}
		if held || p.mem.busy(handler) {
			p.wakeAt(deadline)
			return
		}
	}
	if p.mem.busy(handler) {
		p.cancel = append(p.cancel, handler)
	}
	next.task = signal
	p.want(next)
}

// cancelSpentPreStops cancels the handlers of containers that have exited.
func (p *planner) cancelSpentPreStops() {
	for t, a := range p.mem.running {
		if t.verb != preStop {
			continue
		}
		spent := true
		for instance := range p.liveInstances() {
			spent = spent && instance.ID != a.instance
		}
		if spent {
			p.cancel = append(p.cancel, t)
		}
	}
}

// minStopGrace is the least time between the signal and the kill, even when a
// preStop handler has used up the grace period.
const minStopGrace = 2 * time.Second

// seconds converts a period of the API. It is at least a second, and is capped
// where it would overflow.
func seconds(n int64) time.Duration {
	const century = 100 * 365 * 24 * 60 * 60
	return time.Duration(min(max(n, 1), century)) * time.Second
}

func specGrace(pod *v1.Pod) time.Duration {
	if grace := pod.Spec.TerminationGracePeriodSeconds; grace != nil {
		return seconds(*grace)
	}
	return seconds(v1.DefaultTerminationGracePeriodSeconds)
}

// containerGrace is the pod's grace period, unless the probe that failed has its own.
func containerGrace(pod *v1.Pod, c podspec.Container, cause stopCause) time.Duration {
	var probe *v1.Probe
	switch cause {
	case livenessFailed:
		probe = c.LivenessProbe
	case startupFailed:
		probe = c.StartupProbe
	default:
	}
	if probe != nil && probe.TerminationGracePeriodSeconds != nil {
		return seconds(*probe.TerminationGracePeriodSeconds)
	}
	return specGrace(pod)
}
