package lifecycle

import (
	"maps"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/status"
)

const (
	firstRetryDelay = 250 * time.Millisecond
	maxRetryDelay   = 8 * time.Second
	// repeatDelay keeps an action that succeeds to no effect from spinning.
	repeatDelay = time.Second
)

// memory is what the planner knows of a pod beyond its spec and state: what has
// been done, and what is being done. Part of it goes into the pod's checkpoint.
// Losing the rest in a restart only repeats work that is safe to repeat.
type memory struct {
	admitted, prepared, released, cleaned, purged bool
	// podChanged is set while the PodUpdater hooks have not seen the newest pod.
	podChanged bool
	// ending is set once nothing of the pod is to run again.
	ending *ending

	running          map[task]action
	retries          map[task]retry
	stops            map[nodekit.ContainerID]stop
	stoppedSandboxes map[nodekit.SandboxID]bool
	// crashDelays is how long after its exit each instance's successor must wait.
	crashDelays map[instanceKey]time.Duration
	// postStarts has, by container name, the instance whose postStart handler has
	// succeeded. It is the zero ID from when a new instance is begun until then.
	postStarts map[string]nodekit.ContainerID
	// reclaimed are the instances that were removed early to free disk space, newest first.
	reclaimed []nodekit.ContainerState
}

type ending struct {
	// grace is how long the containers were given, and deadline when that is over.
	grace    time.Duration
	deadline time.Time
	failure  *status.Failure // nil if the containers' exit codes decide the phase
	// finished means that the pod had run its course, so no later failure is its own.
	finished bool
}

func endWithin(grace time.Duration, now time.Time, failure *status.Failure) ending {
	return ending{grace: grace, deadline: now.Add(grace), failure: failure}
}

// retry is when a task may run again.
type retry struct {
	at    time.Time
	delay time.Duration // the last back-off; 0 after a success
	// waiting is what the container's status shows meanwhile.
	waiting v1.ContainerStateWaiting
}

// stop is the progress in stopping an instance.
type stop struct {
	cause       stopCause
	deadline    time.Time
	preStopDone bool
	done        bool
}

type instanceKey struct {
	name         string
	restartCount int32
}

// outcome is how an action ended.
type outcome struct {
	err error
	// cancelled means that the plan withdrew the action, so err is no fault.
	cancelled bool
	// These describe err, as in nodekit.WaitError.
	reason     string
	retryAfter time.Duration
	quiet      bool
	// started is the instance that startContainer started, even if its handler then failed.
	started nodekit.ContainerID
}

func newMemory() *memory {
	return &memory{
		running:          map[task]action{},
		retries:          map[task]retry{},
		stops:            map[nodekit.ContainerID]stop{},
		stoppedSandboxes: map[nodekit.SandboxID]bool{},
		crashDelays:      map[instanceKey]time.Duration{},
		postStarts:       map[string]nodekit.ContainerID{},
	}
}

// end records that the pod ends. A deadline can only come closer, and the first
// failure stands.
func (m *memory) end(e ending) {
	if m.ending == nil {
		m.ending = &e
		return
	}
	m.ending.grace = min(m.ending.grace, e.grace)
	m.ending.deadline = earlier(m.ending.deadline, e.deadline)
	if m.ending.failure == nil && !m.ending.finished && !m.released {
		m.ending.failure = e.failure
	}
}

func (m *memory) busy(t task) bool {
	_, ok := m.running[t]
	return ok
}

func (m *memory) busyWith(v verb) bool {
	for t := range m.running {
		if t.verb == v {
			return true
		}
	}
	return false
}

// starting reports whether a step towards running a container is under way, and still wanted.
func (m *memory) starting() bool {
	return m.ending == nil && (m.busyWith(prepare) || m.busyWith(runSandbox) || m.busyWith(startContainer))
}

// begin records that an action has started.
func (m *memory) begin(a action) {
	m.running[a.task] = a
	switch a.verb {
	case prepare, update:
		m.podChanged = false
	case startContainer:
		m.beginStart(a)
	case preStop, stopContainer:
		s := m.stops[a.instance]
		s.cause, s.deadline = a.cause, a.deadline
		s.preStopDone = true // It is tried once, whatever comes of it.
		m.stops[a.instance] = s
	default:
	}
}

func (m *memory) beginStart(a action) {
	if a.instance != (nodekit.ContainerID{}) {
		return
	}
	name := a.container.Name
	if hasPostStart(a.container) {
		m.postStarts[name] = nodekit.ContainerID{}
	}
	// The last instance's delay stays, for this start may come to nothing.
	maps.DeleteFunc(m.crashDelays, func(key instanceKey, _ time.Duration) bool {
		return key.name == name && key.restartCount != a.restartCount-1
	})
	if a.crashDelay > 0 {
		m.crashDelays[instanceKey{name, a.restartCount}] = a.crashDelay
	}
}

// awaitsPostStart reports whether an instance runs although its postStart handler
// has not succeeded.
func (m *memory) awaitsPostStart(c podspec.Container, instance *nodekit.ContainerState) bool {
	return hasPostStart(c) && instance.Phase == nodekit.ContainerRunning && m.postStarts[c.Name] != instance.ID
}

func hasPostStart(c podspec.Container) bool {
	return c.Lifecycle != nil && c.Lifecycle.PostStart != nil
}

// finish records how an action ended. Jitter, in [0, 1), spreads retries out.
func (m *memory) finish(t task, o outcome, now time.Time, jitter float64) {
	a := m.running[t]
	delete(m.running, t)
	if t.verb == startContainer && hasPostStart(a.container) && o.err == nil {
		m.postStarts[t.target] = o.started
	}
	if o.reason == reasonPostStartHookError && !o.cancelled {
		m.stops[o.started] = stop{cause: postStartFailed}
	}
	if o.err == nil {
		m.succeed(a, now)
		return
	}
	m.podChanged = m.podChanged || t.verb == update
	if o.cancelled {
		return
	}
	r := retry{
		delay:   min(max(2*m.retries[t].delay, firstRetryDelay), maxRetryDelay),
		waiting: v1.ContainerStateWaiting{Reason: o.reason, Message: o.err.Error()},
	}
	r.at = now.Add(r.delay - time.Duration(jitter*float64(r.delay)/4))
	if o.retryAfter > 0 {
		r.at = now.Add(o.retryAfter)
	}
	m.retries[t] = r
}

func (m *memory) succeed(a action, now time.Time) {
	delete(m.retries, a.task)
	switch a.verb {
	case admit:
		m.admitted = true
	case prepare:
		m.prepared = true
	case stopContainer:
		s := m.stops[a.instance]
		s.done = true
		m.stops[a.instance] = s
		m.retries[a.task] = retry{at: now.Add(repeatDelay)}
	case runSandbox, removeGarbage:
		m.retries[a.task] = retry{at: now.Add(repeatDelay)}
	case stopSandbox:
		m.stoppedSandboxes[a.sandbox.ID] = true
	case release:
		m.released = true
	case cleanUp:
		m.cleaned = true
	case purge:
		m.purged = true
	default:
	}
}

// retryNow lets every failed action run again at once.
func (m *memory) retryNow() {
	for t, r := range m.retries {
		if r.delay > 0 {
			r.at = time.Time{}
			m.retries[t] = r
		}
	}
}

// trim drops what is known of instances and sandboxes that are gone.
func (m *memory) trim(state *nodekit.PodState) {
	if len(m.stops) == 0 && len(m.stoppedSandboxes) == 0 {
		return
	}
	exists := map[string]bool{}
	for i := range state.Containers {
		exists[state.Containers[i].ID.ID] = true
	}
	for _, s := range state.Sandboxes {
		exists[string(s.ID)] = true
	}
	maps.DeleteFunc(m.stops, func(id nodekit.ContainerID, _ stop) bool { return !exists[id.ID] })
	maps.DeleteFunc(m.stoppedSandboxes, func(id nodekit.SandboxID, _ bool) bool { return !exists[string(id)] })
	maps.DeleteFunc(m.retries, func(t task, _ retry) bool {
		return (t.verb == preStop || t.verb == stopContainer || t.verb == stopSandbox) && !exists[t.target]
	})
}

// earlier returns the earlier of two times, of which zero means never.
func earlier(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}
