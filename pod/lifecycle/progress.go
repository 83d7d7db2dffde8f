package lifecycle

import (
	"maps"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/backoff"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/status"
)

// retryBackOff spaces out the attempts at an action that fails.
var retryBackOff = backoff.Policy{Initial: 250 * time.Millisecond, Max: 8 * time.Second}

// repeatDelay keeps an action that succeeds to no effect from being run in a tight loop.
const repeatDelay = time.Second

// progress is what has been done for a pod, and what is being done. The planner reads
// it, and only the pod's worker changes it.
//
// Part of it goes into the pod's checkpoint. Losing the rest in a restart of the agent
// only repeats work that is safe to repeat.
type progress struct {
	stage stage
	// termination is zero until the stage is one that is ending.
	termination termination
	// hooksOutdated is set while the PodUpdater hooks have not seen the newest pod.
	hooksOutdated bool

	running          map[task]action
	retries          map[task]retry
	stops            map[nodekit.ContainerID]containerStop
	stoppedSandboxes map[nodekit.SandboxID]bool
	// crashDelays is how long after its exit each instance's successor must wait.
	crashDelays map[instanceKey]time.Duration
	// exitsSeen has when each container's newest instance was first seen to have exited.
	exitsSeen map[string]sighting
	// postStarts has, by container name, the instance whose postStart handler has
	// succeeded. It is the zero ID from when a new instance is begun until then.
	postStarts map[string]nodekit.ContainerID
	// reclaimed are the instances that were removed early to free disk space, newest first.
	reclaimed   []nodekit.ContainerState
	fullRestart fullRestart
}

// termination says how a pod ends.
type termination struct {
	// grace is how long the containers were given, and deadline is when that is over.
	grace    time.Duration
	deadline time.Time
	// failure is nil if the containers' exit codes decide the phase.
	failure *status.Failure
	// finished means that the pod had run its course, so a later eviction or deadline
	// does not make it Failed.
	finished bool
}

func terminateWithin(grace time.Duration, now time.Time, failure *status.Failure) termination {
	return termination{grace: grace, deadline: now.Add(grace), failure: failure}
}

// retry says when a task may run again.
type retry struct {
	at time.Time
	// delay is the last back-off, or 0 if the task succeeded.
	delay time.Duration
	// needs is the least that may put the failure right.
	needs cure
	// err is the failure, and waiting is what the container's status shows of it.
	err     error
	waiting v1.ContainerStateWaiting
}

// containerStop is the progress in stopping one instance.
type containerStop struct {
	cause    stopCause
	deadline time.Time
	// pending means that the node has not acted on the cause yet. An exit is then the instance's own.
	pending bool
	// begun means that the preStop handler has had its turn, whatever came of it.
	begun bool
	// done means that the runtime has said that the instance is stopped.
	done bool
}

type sighting struct {
	instance nodekit.ContainerID
	at       time.Time
}

// instanceKey names an instance that may not exist yet.
type instanceKey struct {
	name         string
	restartCount int32
}

func newProgress() *progress {
	return &progress{
		stage:            stageAdmitting,
		running:          map[task]action{},
		retries:          map[task]retry{},
		stops:            map[nodekit.ContainerID]containerStop{},
		stoppedSandboxes: map[nodekit.SandboxID]bool{},
		crashDelays:      map[instanceKey]time.Duration{},
		postStarts:       map[string]nodekit.ContainerID{},
	}
}

func (p *progress) reach(m milestone) { p.stage = p.stage.after(m) }

// terminate records that the pod ends. If it is ending already, the deadline can only
// come closer, and the first failure stands.
func (p *progress) terminate(t termination) {
	if !p.stage.isEnding() {
		p.reach(terminated)
		p.termination = t
		return
	}
	current := &p.termination
	current.grace = min(current.grace, t.grace)
	current.deadline = earlier(current.deadline, t.deadline)

	phaseIsDecided := current.failure != nil || current.finished || p.stage.isReleased()
	if !phaseIsDecided {
		current.failure = t.failure
	}
}

// busy reports whether an action of the task is under way.
func (p *progress) busy(t task) bool {
	_, ok := p.running[t]
	return ok
}

// busyWith reports whether an action of the step is under way, for any target.
func (p *progress) busyWith(s step) bool {
	for t := range p.running {
		if t.step == s {
			return true
		}
	}
	return false
}

// starting reports whether a step towards running a container is under way, and still wanted.
func (p *progress) starting() bool {
	if p.stage.isEnding() {
		return false
	}
	return p.busyWith(prepare) || p.busyWith(runSandbox) || p.busyWith(startContainer)
}

// awaitsPostStart reports whether an instance runs although its postStart handler
// has not succeeded.
func (p *progress) awaitsPostStart(c podspec.Container, instance *nodekit.ContainerState) bool {
	return hasPostStart(c) && instance.Phase == nodekit.ContainerRunning && p.postStarts[c.Name] != instance.ID
}

// begin records that an action has started.
func (p *progress) begin(a action) {
	p.running[a.task] = a
	switch a.step {
	case prepare, update:
		p.hooksOutdated = false
	case startContainer:
		if a.instance == (nodekit.ContainerID{}) {
			p.beginInstance(a)
		}
	case preStop, stopContainer:
		stop := p.stops[a.instance]
		stop.cause = a.cause
		stop.deadline = a.deadline
		stop.pending = false
		stop.begun = true
		p.stops[a.instance] = stop
	default:
	}
}

// beginInstance records that a new instance of a container is being made.
func (p *progress) beginInstance(a action) {
	name := a.container.Name
	if hasPostStart(a.container) {
		p.postStarts[name] = nodekit.ContainerID{}
	}
	// The last instance's delay stays, because this start may fail before it makes a new one.
	maps.DeleteFunc(p.crashDelays, func(key instanceKey, _ time.Duration) bool {
		return key.name == name && key.restartCount != a.restartCount-1
	})
	if a.crashDelay > 0 {
		p.crashDelays[instanceKey{name, a.restartCount}] = a.crashDelay
	}
}

// finish records how an action ended.
func (p *progress) finish(t task, o outcome, now time.Time) {
	a := p.running[t]
	delete(p.running, t)
	if o.err == nil {
		p.succeed(a, o, now)
		return
	}
	if t.step == update {
		p.hooksOutdated = true
	}
	if !o.cancelled {
		p.fail(t, o, now)
	}
}

func (p *progress) succeed(a action, o outcome, now time.Time) {
	delete(p.retries, a.task)
	switch a.step {
	case admit:
		p.reach(admitted)
	case prepare:
		p.reach(prepared)
	case startContainer:
		if hasPostStart(a.container) {
			p.postStarts[a.container.Name] = o.started
		}
	case stopContainer:
		stop := p.stops[a.instance]
		stop.done = true
		p.stops[a.instance] = stop
		p.retries[a.task] = retry{at: now.Add(repeatDelay)}
	case runSandbox, removeGarbage:
		p.retries[a.task] = retry{at: now.Add(repeatDelay)}
	case stopSandbox:
		p.stoppedSandboxes[a.sandbox.ID] = true
	case release:
		p.reach(released)
	case cleanUp:
		p.reach(cleanedUp)
	case purge:
		p.reach(purged)
	default:
	}
}

func (p *progress) fail(t task, o outcome, now time.Time) {
	if o.reason == reasonPostStartHookError {
		p.stops[o.started] = containerStop{cause: postStartFailed, pending: true}
	}
	delay := retryBackOff.Next(p.retries[t].delay)
	wait := backoff.Jitter(delay)
	if o.retryAfter > 0 {
		wait = o.retryAfter
	}
	p.retries[t] = retry{
		at:      now.Add(wait),
		delay:   delay,
		needs:   o.needs(t.step),
		err:     o.err,
		waiting: v1.ContainerStateWaiting{Reason: o.reason, Message: withOutput(o.err).Error()},
	}
}

// retryNow lets the failed actions that may have been cured run again at once.
func (p *progress) retryNow(c cure) {
	for t, r := range p.retries {
		if r.delay > 0 && c >= r.needs {
			r.at = time.Time{}
			p.retries[t] = r
		}
	}
}

// resetCrashBackOff lets a container restart at once.
func (p *progress) resetCrashBackOff(name string) {
	maps.DeleteFunc(p.crashDelays, func(key instanceKey, _ time.Duration) bool { return key.name == name })
}

// noteExits records the time of each new exit by the node's monotonic clock. The runtime's
// own time of it lies in the future once the wall clock has been set back.
func (p *progress) noteExits(state *nodekit.PodState, now time.Time) {
	for key := range p.crashDelays {
		last := state.Newest(key.name)
		if last != nil && last.Phase == nodekit.ContainerExited && p.exitsSeen[key.name].instance != last.ID {
			put(&p.exitsSeen, key.name, sighting{last.ID, now})
		}
	}
}

// spareRecovered calls off the stop of each instance whose state was unknown, if the
// runtime has found it running before it could be stopped.
func (p *progress) spareRecovered(state *nodekit.PodState) {
	for i := range state.Containers {
		instance := &state.Containers[i]
		stop := p.stops[instance.ID]
		if stop.cause != unknownState || instance.Phase != nodekit.ContainerRunning {
			continue
		}
		if !stop.done && !p.busy(task{stopContainer, instance.ID.ID}) {
			delete(p.stops, instance.ID)
		}
	}
}

// forgetRemoved drops what is known of instances and sandboxes that are gone.
func (p *progress) forgetRemoved(state *nodekit.PodState) {
	if len(p.stops) == 0 && len(p.stoppedSandboxes) == 0 {
		return
	}
	exists := map[string]bool{}
	for i := range state.Containers {
		exists[state.Containers[i].ID.ID] = true
	}
	for _, sandbox := range state.Sandboxes {
		exists[string(sandbox.ID)] = true
	}
	maps.DeleteFunc(p.stops, func(id nodekit.ContainerID, _ containerStop) bool { return !exists[id.ID] })
	maps.DeleteFunc(p.stoppedSandboxes, func(id nodekit.SandboxID, _ bool) bool { return !exists[string(id)] })
	maps.DeleteFunc(p.retries, func(t task, _ retry) bool { return t.step.targetsID() && !exists[t.target] })
}

// earlier returns the earlier of two times, of which zero means never.
func earlier(a, b time.Time) time.Time {
	if a.IsZero() {
		return b
	}
	if b.IsZero() || a.Before(b) {
		return a
	}
	return b
}
