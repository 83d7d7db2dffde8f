package lifecycle

import (
	"net/netip"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// facts are all that is known of a pod at one moment, apart from its progress.
type facts struct {
	// pod has the resources that were allocated to it, and allocation says what it
	// still takes to apply them.
	pod        *v1.Pod
	allocation nodekit.Allocation
	// removed means that the pod has left its source.
	removed bool
	// state is what the runtime has, and what it has forgotten. See [worker.completeState].
	state    *nodekit.PodState
	verdicts nodekit.Verdicts
	// status is the last one published, or nil.
	status  *v1.PodStatus
	hostIPs []netip.Addr
	backOff CrashBackOff
	now     time.Time
}

// plan is what to do next.
type plan struct {
	actions []action
	// cancel are tasks under way that are no longer wanted.
	cancel []task
	// waiting says, by container name, why an instance that is due does not run.
	waiting map[string]v1.ContainerStateWaiting
	// waits are what holds the pod up, besides the actions that are planned or under way.
	waits []nodekit.Wait
	// next is when to plan again if nothing else happens. Zero is never.
	next time.Time
}

// planner builds one plan. It changes neither the facts nor the progress.
type planner struct {
	facts
	progress *progress
	plan
	// sandbox is the one that containers may run in, or nil.
	sandbox *nodekit.SandboxState
	// startUnderWay is set once a container earlier in the spec is being started.
	startUnderWay bool
}

func newPlanner(f facts, progress *progress) *planner {
	return &planner{facts: f, progress: progress, sandbox: usableSandbox(f.pod, f.state)}
}

// usableSandbox returns the newest sandbox if it is ready and has the network that
// the pod asks for, or else nil.
func usableSandbox(pod *v1.Pod, state *nodekit.PodState) *nodekit.SandboxState {
	sandbox := state.ReadySandbox()
	if sandbox == nil || sandbox.HostNetwork != pod.Spec.HostNetwork {
		return nil
	}
	if !sandbox.HostNetwork && len(state.IPs) == 0 {
		return nil
	}
	return sandbox
}

// makePlan decides what to do for a pod. It is the kubelet's computePodActions, but
// does no I/O and reads no clock. The state must be no older than the end of any
// action that the progress shows as finished.
func makePlan(f facts, progress *progress) plan {
	p := newPlanner(f, progress)
	switch progress.stage {
	case stageAdmitting:
		p.want(podAction(admit))
	case stagePreparing, stageRunning:
		p.keepAlive()
	default:
		p.tearDown()
	}
	return p.plan
}

// keepAlive gives an admitted pod its sandbox and its containers.
func (p *planner) keepAlive() {
	isPrepared := p.progress.stage.isPrepared()
	p.wakeAt(p.activeDeadline())
	p.expectSuccessors()
	p.keepHooksCurrent()
	if isPrepared && p.allocation.Pending {
		p.want(podAction(resize))
	}
	if p.progress.busyWith(runSandbox) {
		return // A sandbox that is being made looks like one that died.
	}
	if p.progress.fullRestart.stopping {
		p.stopForFullRestart()
		return
	}
	if p.sandbox == nil {
		p.replaceSandbox()
		return
	}
	p.stopOtherSandboxes(p.sandbox.ID)
	p.collectGarbage()
	// Until the pod is prepared, a container that is stopped could have no successor.
	if isPrepared {
		p.stopUnwanted()
		p.startContainers()
	}
}

// keepHooksCurrent has the hooks prepare the pod, and then tells them of its changes.
func (p *planner) keepHooksCurrent() {
	if !p.progress.stage.isPrepared() {
		p.want(podAction(prepare))
	} else if p.progress.hooksOutdated {
		p.want(podAction(update))
	}
}

// replaceSandbox stops what is left of earlier sandboxes, and then runs a new one.
func (p *planner) replaceSandbox() {
	p.cancelAll(startContainer)
	if done := p.stopContainers(sandboxLost, p.now.Add(specGrace(p.pod))); !done {
		return
	}
	if done := p.stopSandboxes(); !done {
		return
	}
	p.collectGarbage() // Sandboxes that fail again and again must not pile up.
	if !p.progress.stage.isPrepared() {
		return
	}
	next := podAction(runSandbox)
	if len(p.state.Sandboxes) > 0 {
		next.sandbox.Attempt = p.state.Sandboxes[0].Attempt + 1
	}
	p.want(next)
}

// tearDown takes an ending pod through its last steps, each after the one before.
func (p *planner) tearDown() {
	p.cancelAll(admit, resize, runSandbox, startContainer)
	// A container needs its tokens and files for as long as it runs, however long its grace period.
	holdsResources := p.progress.stage.holdsResources() && !p.progress.busyWith(release)
	if holdsResources && p.anyLive() {
		p.keepHooksCurrent()
	} else {
		p.cancelAll(prepare, update)
	}

	if done := p.stopContainers(podEnding, p.progress.termination.deadline); !done {
		return
	}
	if p.progress.busyWith(runSandbox) {
		return // It may yet leave a sandbox to stop.
	}
	if done := p.stopSandboxes(); !done {
		return
	}
	if len(p.progress.running) > 0 {
		return // Hooks are promised that their other calls for the pod have returned.
	}

	switch p.progress.stage {
	case stageReleased:
		p.want(podAction(cleanUp))
	case stageCleanedUp:
		p.removeRemains()
	default:
		p.want(podAction(release))
	}
}

// want plans an action unless it is under way or backing off, and reports whether it did.
func (p *planner) want(a action) bool {
	if p.progress.busy(a.task) {
		return false
	}
	if last := p.progress.retries[a.task]; p.now.Before(last.at) {
		p.wakeAt(last.at)
		p.explain(a.wait(last))
		return false
	}
	p.actions = append(p.actions, a)
	return true
}

func (p *planner) explain(wait nodekit.Wait) { p.waits = append(p.waits, wait) }

// wakeAt keeps times on the monotonic clock, on which they compare rightly after a jump.
func (p *planner) wakeAt(t time.Time) {
	if !t.IsZero() {
		p.next = earlier(p.next, p.now.Add(t.Sub(p.now)))
	}
}

func (p *planner) cancelAll(steps ...step) {
	for t := range p.progress.running {
		if slices.Contains(steps, t.step) {
			p.cancel = append(p.cancel, t)
		}
	}
}

// specOf returns the spec of an instance. If the pod has none, it returns false and
// a spec with only the name.
func (p *planner) specOf(instance *nodekit.ContainerState) (podspec.Container, bool) {
	c, ok := podspec.Find(p.pod, instance.Name)
	if !ok {
		c = podspec.Container{Container: &v1.Container{Name: instance.Name}, Kind: podspec.App}
	}
	return c, ok
}
