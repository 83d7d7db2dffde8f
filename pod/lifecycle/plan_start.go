package lifecycle

import (
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/backoff"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/internal/podstate"
	"github.com/nodekit/nodekit/internal/podstatus"
)

// crashBackOffReset is how long an instance must run for its back-off to start afresh.
const crashBackOffReset = 10 * time.Minute

// startContainers starts what is due in the pod's sandbox.
func (p *planner) startContainers() {
	reached := p.initProgress()
	// blocked is set once an init container or sidecar holds back those after it.
	blocked := false
	for c := range podspec.All(p.pod) {
		switch {
		case c.Kind == podspec.Ephemeral:
			p.startUnderWay = false // A debugging container waits for no other.
			p.keepRunning(c)
		case blocked:
		case c.Kind == podspec.App:
			p.keepRunning(c)
		case c.Index >= reached:
			p.keepRunning(c)
			blocked = !p.letsNextStart(c)
			if last := p.state.Newest(c.Name); c.Kind == podspec.Init && last != nil && live(last) {
				p.explain(nodekit.Wait{For: fmt.Sprintf("init container %q to finish", c.Name), Since: last.StartedAt})
			}
		case c.Kind == podspec.Sidecar:
			p.keepRunning(c)
		}
	}
}

// initProgress is the index of the last init container that has been made in
// this sandbox. All before it have had their turn, whatever has become of them.
func (p *planner) initProgress() int {
	inits := p.pod.Spec.InitContainers
	if podstate.Initialized(p.pod, p.state) {
		return len(inits)
	}
	for i := len(inits) - 1; i > 0; i-- {
		if p.inSandbox(p.state.Newest(inits[i].Name)) {
			return i
		}
	}
	return 0
}

// inSandbox reports whether an instance, which may be nil, belongs to the current sandbox.
func (p *planner) inSandbox(instance *nodekit.ContainerState) bool {
	if instance == nil || p.sandbox == nil || instance.Superseded {
		return false
	}
	if !recalled(instance) {
		return instance.Sandbox == p.sandbox.ID
	}
	// The sandbox of a forgotten instance is unknown. But after an init container that
	// runs only once, a pod gets no other sandbox, so it must be this one.
	c, _ := p.specOf(instance)
	return c.Kind == podspec.Init && p.initRunsOnce(c)
}

// letsNextStart reports whether an init container has finished, or a sidecar started.
func (p *planner) letsNextStart(c podspec.Container) bool {
	instance := p.state.Newest(c.Name)
	if !p.inSandbox(instance) || p.progress.busy(starting(c.Name)) {
		return false
	}
	if c.Kind == podspec.Init {
		return instance.Phase == nodekit.ContainerExited && !instance.Failed() && !p.runsAgain(c, instance)
	}
	if instance.Phase != nodekit.ContainerRunning || p.progress.awaitsPostStart(c, instance) {
		return false
	}
	_, mustStop := p.whyStop(instance)
	return !mustStop && p.verdicts[instance.ID].Started(c.Container)
}

// keepRunning starts an instance of c if one is due.
func (p *planner) keepRunning(c podspec.Container) {
	start := action{task: starting(c.Name), container: c, sandbox: *p.sandbox}
	last := p.state.Newest(c.Name)
	underWay, busy := p.progress.running[start.task]
	if busy {
		p.startUnderWay = true
		if underWay.container.Image != c.Image {
			p.cancel = append(p.cancel, start.task)
		}
	}
	if last != nil && p.progress.awaitsPostStart(c, last) {
		p.resumeStart(start, last)
		return
	}
	if !p.due(c, last) {
		return
	}
	if failed := p.progress.retries[start.task].waiting; failed.Reason != "" {
		p.wait(c.Name, failed)
	}
	if busy {
		return
	}
	if last != nil {
		delay := p.crashDelay(c, last)
		if p.backsOff(c, last, delay) {
			return
		}
		start.restartCount = last.RestartCount + 1
		start.crashDelay = backoff.Policy(p.backOff).Next(delay)
	}
	// A sandbox's containers first start one at a time, which lets a postStart
	// handler hold back the rest. A restart waits for no other container.
	isFirstStart := !p.inSandbox(last)
	if isFirstStart && p.startUnderWay {
		return
	}
	if p.want(start) {
		p.startUnderWay = true
	}
}

// backsOff reports whether the delay after an instance's exit still runs. If so, the
// container shows as in CrashLoopBackOff until then.
func (p *planner) backsOff(c podspec.Container, ended *nodekit.ContainerState, delay time.Duration) bool {
	waited := p.now.Sub(ended.FinishedAt)
	if seen := p.progress.exitsSeen[c.Name]; seen.instance == ended.ID {
		waited = max(waited, p.now.Sub(seen.at))
	}
	if delay == 0 || waited >= delay {
		return false
	}
	due := p.now.Add(delay - waited)
	p.wakeAt(due)
	p.explain(nodekit.Wait{
		For:   fmt.Sprintf("the end of container %q's crash back-off of %s", c.Name, delay),
		Since: p.now.Add(-waited), Err: exitError(ended), NextTry: due,
	})
	p.wait(c.Name, v1.ContainerStateWaiting{
		Reason:  reasonCrashLoopBackOff,
		Message: fmt.Sprintf("back-off %s restarting failed container=%s pod=%s", delay, c.Name, describe(p.pod)),
	})
	return true
}

// resumeStart runs the postStart handler of an instance whose start was interrupted,
// by the end of an agent or by a call to the runtime that lost its answer.
func (p *planner) resumeStart(start action, instance *nodekit.ContainerState) {
	if _, mustStop := p.whyStop(instance); mustStop {
		return
	}
	start.instance = instance.ID
	p.want(start)
	p.startUnderWay = true
}

// due reports whether c needs a new instance, now or after a back-off.
func (p *planner) due(c podspec.Container, last *nodekit.ContainerState) bool {
	if last == nil {
		return true
	}
	if p.anyLiveWith(func(instance *nodekit.ContainerState) bool { return instance.Name == c.Name }) {
		return false
	}
	switch {
	case last.Phase == nodekit.ContainerCreated:
		return false // It is being started, or else removed as garbage.
	case c.Kind == podspec.Init && !p.inSandbox(last):
		return true // Each sandbox needs its init containers.
	default:
		return p.runsAgain(c, last)
	}
}

// runsAgain reports whether c gets a successor to an instance that has ended.
func (p *planner) runsAgain(c podspec.Container, ended *nodekit.ContainerState) bool {
	if c.Kind == podspec.Ephemeral {
		return false
	}
	if c.Restarts(p.pod, ended) {
		return true
	}
	stop := p.progress.stops[ended.ID]
	if stop.pending {
		return false
	}
	switch stop.cause {
	case specChanged, resized:
		// The pod's owner asked for a new instance.
		return true
	case livenessFailed, startupFailed, postStartFailed, sandboxLost:
		// The node interrupted it, so even an exit code of 0 counts as a failure.
		return !runsOnce(p.pod, c)
	default:
		// A successor that was created and then removed is recalled with its predecessor's exit.
		return recalled(ended) && !runsOnce(p.pod, c) && p.shownAsWaiting(ended)
	}
}

// shownAsWaiting reports whether the last status names an instance, and promises another run.
func (p *planner) shownAsWaiting(instance *nodekit.ContainerState) bool {
	for status := range podstatus.Containers(p.status) {
		if status.ContainerID == instance.ID.String() {
			return status.State.Waiting != nil
		}
	}
	return false
}

// expectSuccessors tells the status which exits are not final although the restart
// policy says so. Once shown as final, an exit could never be replaced.
func (p *planner) expectSuccessors() {
	for c := range podspec.All(p.pod) {
		last := p.state.Newest(c.Name)
		if last == nil || last.Phase != nodekit.ContainerExited {
			continue
		}
		if last.Superseded {
			p.wait(c.Name, v1.ContainerStateWaiting{Reason: reasonRestartingAll, Message: "A restart rule has restarted all of the pod's containers"})
		} else if !c.Restarts(p.pod, last) && p.runsAgain(c, last) {
			p.wait(c.Name, v1.ContainerStateWaiting{})
		}
	}
}

// crashDelay is how long after an instance's exit its successor may start.
func (p *planner) crashDelay(c podspec.Container, ended *nodekit.ContainerState) time.Duration {
	if c.Outdated(ended) {
		return 0
	}
	hasStarted := !ended.StartedAt.IsZero()
	if hasStarted && ended.FinishedAt.Sub(ended.StartedAt) > crashBackOffReset {
		return 0
	}
	// An earlier agent may have had a higher limit.
	return min(p.progress.crashDelays[instanceKey{c.Name, ended.RestartCount}], p.backOff.Max)
}

func (p *planner) wait(name string, why v1.ContainerStateWaiting) {
	if p.waiting == nil {
		p.waiting = map[string]v1.ContainerStateWaiting{}
	}
	p.waiting[name] = why
}
