package lifecycle

import (
	"context"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/internal/podstatus"
	"github.com/nodekit/nodekit/prober"
	"github.com/nodekit/nodekit/status"
)

// The kubelet's reasons for waiting containers.
const (
	reasonCrashLoopBackOff           = "CrashLoopBackOff"
	reasonRestartingAll              = "RestartingAllContainers"
	reasonCreateContainerConfigError = "CreateContainerConfigError"
	reasonCreateContainerError       = "CreateContainerError"
	reasonPreStartHookError          = "PreStartHookError"
	reasonRunContainerError          = "RunContainerError"
	reasonPostStartHookError         = "PostStartHookError"
)

// pendingStatusDelay is how long a Pending status waits for a start that is under way
// to outdate it. Most pods then cost the API server one write instead of three.
const pendingStatusDelay = time.Second

// publication is a pod's status, as far as its worker has published it.
type publication struct {
	// adopted is what an earlier agent published, or nil.
	adopted *v1.PodStatus
	// status is the newest, and waiting has the planner's reasons that went into it.
	status  *v1.PodStatus
	waiting map[string]v1.ContainerStateWaiting
	// delayedUntil is when status must go to the status writer. It is zero once it has.
	delayedUntil time.Time
}

// visibleState is the state that the prober and the status go by. It shows a container
// as created until its postStart handler has succeeded, so that it is neither probed
// nor ready.
func (w *worker) visibleState(f facts) *nodekit.PodState {
	visible := f.state
	for i := range f.state.Containers {
		instance := &f.state.Containers[i]
		c, inSpec := podspec.Find(f.pod, instance.Name)
		if !inSpec || !w.progress.awaitsPostStart(c, instance) {
			continue
		}
		if visible == f.state {
			visible = cloneState(f.state)
		}
		visible.Containers[i].Phase = nodekit.ContainerCreated
	}
	return visible
}

// probe tells the prober what runs, and returns its verdicts.
func (w *worker) probe(f facts) nodekit.Verdicts {
	if w.isOrphan() {
		return nil
	}
	// The only error is for a pod without a UID, and the store has none.
	_ = w.m.opts.Prober.Update(prober.Target{
		Pod:         w.pod,
		State:       w.visibleState(f),
		Published:   w.published.adopted,
		Terminating: w.progress.stage.isEnding(),
	})
	return w.m.opts.Prober.Verdicts(w.uid)
}

// publish computes the pod's status, and gives it to the status writer if it has changed.
func (w *worker) publish(ctx context.Context, f facts, waiting map[string]v1.ContainerStateWaiting) {
	if w.mustStaySilent(f) {
		return
	}
	p := &w.published
	w.recordBackOffs(f.pod, waiting)
	p.waiting = waiting

	computed := w.computeStatus(ctx, f, waiting)
	// An adopted status is published even if it is still true, so that the store has it.
	isFirst := p.status == p.adopted
	if isFirst || !equality.Semantic.DeepEqual(computed, p.status) {
		p.status = computed
		p.delayedUntil = earlier(p.delayedUntil, f.now.Add(pendingStatusDelay))
	}
	if p.delayedUntil.IsZero() {
		return
	}
	soonOutdated := computed.Phase == v1.PodPending && len(waiting) == 0 && w.progress.starting()
	if soonOutdated && f.now.Before(p.delayedUntil) {
		return
	}
	p.delayedUntil = time.Time{}
	w.m.statuses.SetStatus(f.pod, p.status)
}

// mustStaySilent reports whether the pod gets no new status for now.
func (w *worker) mustStaySilent(f facts) bool {
	if w.isOrphan() {
		return true
	}
	// The next agent would take a pod with a status for one that was admitted.
	stage := w.progress.stage
	awaitsAdmission := !stage.holdsResources() && !stage.isReleased()
	if awaitsAdmission && len(f.state.Containers) == 0 {
		return true
	}
	// A release is usually instant, and the terminal status follows it.
	return w.progress.busyWith(release) && w.published.showsEveryExit()
}

// showsEveryExit reports whether the status writer has a status in which no container runs.
func (p *publication) showsEveryExit() bool {
	if p.status == nil || !p.delayedUntil.IsZero() {
		return false
	}
	for container := range podstatus.Containers(p.status) {
		if container.State.Running != nil {
			return false
		}
	}
	return true
}

func (w *worker) computeStatus(ctx context.Context, f facts, waiting map[string]v1.ContainerStateWaiting) *v1.PodStatus {
	input := status.Input{
		Pod:           f.pod,
		Previous:      f.status,
		State:         w.visibleState(f),
		Verdicts:      f.verdicts,
		Waiting:       waiting,
		HostIPs:       f.hostIPs,
		Ending:        w.progress.stage.isEnding(),
		RestartingAll: w.progress.fullRestart.stopping,
		Failure:       w.progress.termination.failure,
		Held:          !w.progress.stage.isReleased(),
		Now:           f.now,
	}
	computed := status.Compute(input)
	amended := w.amend(ctx, input, computed)
	if len(amended) > 0 && len(f.pod.Spec.ReadinessGates) > 0 {
		// A hook's condition may be a readiness gate, so Ready is worked out again.
		input.Pod = new(*f.pod)
		input.Pod.Status.Conditions = lastOfEachType(slices.Concat(f.pod.Status.Conditions, amended))
		computed = status.Compute(input)
		w.amend(ctx, input, computed)
	}
	return computed
}

// amend has the hooks add to a status, and returns the conditions that they have set.
func (w *worker) amend(ctx context.Context, input status.Input, computed *v1.PodStatus) []v1.PodCondition {
	before := slices.Clone(computed.Conditions)
	w.m.hooks.statusAmenders.notify(ctx, "AmendStatus", func(_ context.Context, h nodekit.StatusAmender) {
		h.AmendStatus(nodekit.StatusArgs{Pod: input.Pod, State: input.State, Status: computed})
	})
	amended := amendedConditions(before, computed.Conditions)
	if len(amended) == 0 {
		return nil
	}
	computed.Conditions = lastOfEachType(computed.Conditions)
	if owner, ok := w.m.statuses.(ConditionOwner); ok {
		for _, condition := range amended {
			owner.OwnCondition(w.uid, condition.Type)
		}
	}
	return amended
}

// cloneState returns a state whose containers may be changed.
func cloneState(state *nodekit.PodState) *nodekit.PodState {
	clone := *state
	clone.Containers = slices.Clone(state.Containers)
	return &clone
}
