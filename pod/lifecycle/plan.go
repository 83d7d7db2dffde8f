package lifecycle

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// facts are all that is known of a pod at one moment, apart from its memory.
type facts struct {
	// pod has the resources that were allocated, and resize says what they still take.
	pod    *v1.Pod
	resize nodekit.Allocation
	// removed means that the pod has left its source.
	removed bool
	// state has been completed by package podstate.
	state    *nodekit.PodState
	verdicts nodekit.Verdicts
	// status is the last one published, or nil.
	status  *v1.PodStatus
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
	// next is when to plan again if nothing else happens. Zero is never.
	next time.Time
}

// planner builds one plan. It changes neither the facts nor the memory.
type planner struct {
	facts
	mem *memory
	plan
	// sandbox is the one that containers may run in, or nil.
	sandbox *nodekit.SandboxState
	// startUnderWay is set once a container earlier in the spec is being started.
	startUnderWay bool
}

func newPlanner(f facts, mem *memory) *planner {
	p := &planner{facts: f, mem: mem}
	if s, host := f.state.ReadySandbox(), f.pod.Spec.HostNetwork; s != nil && s.HostNetwork == host && (host || len(f.state.IPs) > 0) {
		p.sandbox = s
	}
	return p
}

// makePlan decides what to do for a pod. It does no I/O and reads no clock. The
// state must be no older than the end of any action that memory shows finished.
func makePlan(f facts, mem *memory) plan {
	p := newPlanner(f, mem)
	switch {
	case mem.ending != nil:
		p.tearDown()
	case !mem.admitted:
		p.want(action{task: task{verb: admit}})
	default:
		p.keepAlive()
	}
	return p.plan
}

// want plans an action unless it is under way or backing off, and reports whether it did.
func (p *planner) want(a action) bool {
	if p.mem.busy(a.task) {
		return false
	}
	if at := p.mem.retries[a.task].at; p.now.Before(at) {
		p.wakeAt(at)
		return false
	}
	p.actions = append(p.actions, a)
	return true
}

func (p *planner) wakeAt(t time.Time) { p.next = earlier(p.next, t) }

func (p *planner) cancelAll(verbs ...verb) {
	for t := range p.mem.running {
		if slices.Contains(verbs, t.verb) {
			p.cancel = append(p.cancel, t)
		}
	}
}

func (p *planner) keepAlive() {
	p.wakeAt(p.activeDeadline())
	p.expectSuccessors()
	p.keepHooksCurrent()
	if p.mem.prepared && p.resize.Pending {
		p.want(action{task: task{verb: resize}})
	}
	if p.mem.busyWith(runSandbox) {
		return // A sandbox that is being made looks like one that died.
	}
	if p.sandbox == nil {
		p.replaceSandbox()
		return
	}
	p.stopSandboxes(p.sandbox.ID)
	p.collectGarbage()
	if p.mem.prepared { // Until then, a container that is stopped could have no successor.
		p.stopUnwanted()
		p.startContainers()
	}
}

// keepHooksCurrent has the hooks prepare the pod, and then tells them of its changes.
func (p *planner) keepHooksCurrent() {
	if !p.mem.prepared {
		p.want(action{task: task{verb: prepare}})
	} else if p.mem.podChanged {
		p.want(action{task: task{verb: update}})
	}
}

// replaceSandbox stops what is left of earlier sandboxes, and then runs a new one.
func (p *planner) replaceSandbox() {
	p.cancelAll(startContainer)
	if !p.stopAll(sandboxLost, p.now.Add(specGrace(p.pod))) || !p.stopSandboxes("") {
		return
	}
	p.collectGarbage() // A sandbox that fails again and again must not pile up.
	if !p.mem.prepared {
		return
	}
	next := action{task: task{verb: runSandbox}}
	if len(p.state.Sandboxes) > 0 {
		next.sandbox.Attempt = p.state.Sandboxes[0].Attempt + 1
	}
	p.want(next)
}

// tearDown takes an ending pod through its last steps, each after the one before.
func (p *planner) tearDown() {
	p.cancelAll(admit, resize, runSandbox, startContainer)
	// A container needs its tokens and files for as long as it runs, however long its grace period.
	if p.mem.admitted && p.anyLive() {
		p.keepHooksCurrent()
	} else {
		p.cancelAll(prepare, update)
	}
	if !p.stopAll(podEnding, p.mem.ending.deadline) || p.mem.busyWith(runSandbox) || !p.stopSandboxes("") {
		return
	}
	switch {
	case len(p.mem.running) > 0:
	case !p.mem.released:
		p.want(action{task: task{verb: release}})
	case !p.mem.cleaned:
		p.want(action{task: task{verb: cleanUp}})
	case !p.removed:
		// The newest instances stay for their logs, and as the record of how the pod ended.
		p.collectGarbage()
	case !p.mem.purged:
		p.want(action{task: task{verb: purge}, garbage: everything(p.pod.UID, p.state)})
	}
}

// stopSandboxes stops each sandbox but keep as soon as nothing runs in it, and
// reports whether all are stopped. One that died still holds its network.
func (p *planner) stopSandboxes(keep nodekit.SandboxID) bool {
	occupied := map[nodekit.SandboxID]bool{}
	for instance := range p.liveInstances() {
		occupied[instance.Sandbox] = true
	}
	stopped := true
	for _, s := range p.state.Sandboxes {
		if s.ID == keep || p.mem.stoppedSandboxes[s.ID] {
			continue
		}
		stopped = false
		if !occupied[s.ID] {
			p.want(action{task: task{stopSandbox, string(s.ID)}, sandbox: s})
		}
	}
	return stopped
}

// keptInstances is how many instances of a container stay in the runtime: one
// for its state, and one for its last state and `kubectl logs --previous`.
const keptInstances = 2

// collectGarbage removes old instances, instances whose start was abandoned, and
// old sandboxes that hold nothing.
func (p *planner) collectGarbage() {
	garbage := Garbage{UID: p.pod.UID}
	seen := map[string]int{}
	inUse := map[nodekit.SandboxID]bool{}
	for i := range p.state.Containers {
		instance := &p.state.Containers[i]
		if recalled(instance) {
			continue
		}
		keep := p.mem.busy(starting(instance.Name))
		if instance.Phase != nodekit.ContainerCreated {
			seen[instance.Name]++
			keep = seen[instance.Name] <= keptInstances || live(instance) || p.beingStopped(instance)
		}
		if keep {
			inUse[instance.Sandbox] = true
		} else {
			garbage.Containers = append(garbage.Containers, instance.ID)
		}
	}
	for i, s := range p.state.Sandboxes {
		if i > 0 && !inUse[s.ID] && p.mem.stoppedSandboxes[s.ID] {
			garbage.Sandboxes = append(garbage.Sandboxes, s.ID)
		}
	}
	if len(garbage.Containers)+len(garbage.Sandboxes) > 0 {
		p.want(action{task: task{verb: removeGarbage}, garbage: garbage})
	}
}

func everything(uid types.UID, state *nodekit.PodState) Garbage {
	garbage := Garbage{UID: uid, Final: true}
	for i := range state.Containers {
		if instance := &state.Containers[i]; !recalled(instance) {
			garbage.Containers = append(garbage.Containers, instance.ID)
		}
	}
	for _, s := range state.Sandboxes {
		garbage.Sandboxes = append(garbage.Sandboxes, s.ID)
	}
	return garbage
}

// specOf returns the spec of an instance, or one with only its name.
func (p *planner) specOf(instance *nodekit.ContainerState) (podspec.Container, bool) {
	c, ok := podspec.Find(p.pod, instance.Name)
	if !ok {
		c = podspec.Container{Container: &v1.Container{Name: instance.Name}, Kind: podspec.App}
	}
	return c, ok
}
