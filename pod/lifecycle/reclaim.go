package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

// RemoveFinishedContainers frees disk space. It removes a pod's exited instances,
// with their logs, except those that are waiting for a restart. It returns how many
// it removed, with an error too. If the pod has ended, it also waits until its
// volumes are cleaned up.
//
// The pod goes on as if the instances were still there: nothing runs again, and
// its status stays the same. For that, their exits are first saved in the pod's
// checkpoint. If that fails, or there is no [Options.RootDir], a container's last
// instance stays until the API server knows that the pod has ended.
//
// Like [Control.EndPod], it may return ctx's error or [ErrStopped].
func (c *Control) RemoveFinishedContainers(ctx context.Context, uid types.UID) (removed int, err error) {
	return c.reclaim(ctx, uid, finishedInstances)
}

// RemoveExitedContainers is like [Control.RemoveFinishedContainers], but also removes
// the instances that are waiting for a restart, whose logs tell why they crashed.
func (c *Control) RemoveExitedContainers(ctx context.Context, uid types.UID) (removed int, err error) {
	return c.reclaim(ctx, uid, exitedInstances)
}

// reclaimScope says which instances a request is for.
type reclaimScope int

const (
	finishedInstances reclaimScope = iota
	exitedInstances
)

// reclaimRequest asks a worker to remove dead instances.
type reclaimRequest struct {
	scope reclaimScope
	// abandoned is closed once nobody waits for the reply.
	abandoned <-chan struct{}
	// reply has room for the one reply.
	reply chan reclaimReply
}

type reclaimReply struct {
	removed int
	err     error
	// podEnded means that nothing of the pod runs, or ever will.
	podEnded bool
}

// reclamation is what a worker does about a request.
type reclamation struct {
	reclaimRequest
	podEnded bool
	// expendable instances can go at once. The others are the only record of how
	// their containers ended, until the checkpoint is saved.
	expendable, onceSaved []nodekit.ContainerID
}

func (c *Control) reclaim(ctx context.Context, uid types.UID, scope reclaimScope) (int, error) {
	w := c.worker(uid)
	if w == nil {
		return 0, c.errIfUnmanaged(uid)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	request := reclaimRequest{scope: scope, abandoned: ctx.Done(), reply: make(chan reclaimReply, 1)}
	w.inbox.addReclaim(request)

	var reply reclaimReply
	select {
	case reply = <-request.reply:
	case <-w.exited:
		return 0, c.errIfUnmanaged(uid)
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	if reply.err != nil || !reply.podEnded {
		return reply.removed, reply.err
	}
	return reply.removed, w.awaitCleanUp(ctx)
}

func (r reclaimRequest) isAbandoned() bool {
	select {
	case <-r.abandoned:
		return true
	default:
		return false
	}
}

// planReclaim answers the waiting requests in turn, up to one that takes an action.
// It adds that to the plan, and records the instances that will go.
func (w *worker) planReclaim(f facts, p *plan) {
	// The runtime must not get two calls for one instance.
	removes := func(a action) bool { return a.step == removeGarbage || a.step == purge }
	if w.progress.busyWith(removeGarbage) || w.progress.busyWith(purge) || slices.ContainsFunc(p.actions, removes) {
		return
	}
	for len(w.reclaims) > 0 {
		request := w.reclaims[0]
		w.reclaims = w.reclaims[1:]

		planner := newPlanner(f, w.progress)
		r := &reclamation{reclaimRequest: request, podEnded: w.progress.stage.isEnding() && !planner.anyLive()}
		for _, instance := range planner.deadInstances(w.observed.state, request.scope) {
			switch {
			case planner.isExpendable(instance):
				r.expendable = append(r.expendable, instance.ID)
			case w.checkpoint.isDurable():
				r.onceSaved = append(r.onceSaved, instance.ID)
			default:
				continue
			}
			w.progress.recordReclaimed(*instance)
		}
		if len(r.expendable)+len(r.onceSaved) > 0 {
			p.actions = append(p.actions, action{task: task{step: removeGarbage}, reclamation: r})
			return
		}
		request.reply <- reclaimReply{podEnded: r.podEnded}
	}
}

// deadInstances returns the instances in scope that the runtime still has, and
// shows as exited.
func (p *planner) deadInstances(observed *nodekit.PodState, scope reclaimScope) []*nodekit.ContainerState {
	exited := map[nodekit.ContainerID]bool{}
	for i := range observed.Containers {
		exited[observed.Containers[i].ID] = observed.Containers[i].Phase == nodekit.ContainerExited
	}
	var dead []*nodekit.ContainerState
	for i := range p.state.Containers {
		instance := &p.state.Containers[i]
		if !exited[instance.ID] || p.progress.busy(task{stopContainer, instance.ID.ID}) {
			continue
		}
		if p.state.Newest(instance.Name) == instance {
			if p.progress.busy(starting(instance.Name)) {
				continue // The call that started it may not have returned.
			}
			if scope == finishedInstances && p.awaitsRestart(instance) {
				continue
			}
		}
		dead = append(dead, instance)
	}
	return dead
}

func (p *planner) awaitsRestart(last *nodekit.ContainerState) bool {
	c, inSpec := p.specOf(last)
	return inSpec && !p.progress.stage.isEnding() && p.runsAgain(c, last)
}

// isExpendable reports whether an exited instance may go even if the disk is too
// full for a checkpoint.
func (p *planner) isExpendable(instance *nodekit.ContainerState) bool {
	if p.removed || isTerminal(&p.pod.Status) {
		return true
	}
	if successors(p.state, instance) > 0 {
		return true
	}
	// An evicted server's files must go whatever the API server knows. It has no
	// work that could be done twice.
	c, _ := p.specOf(instance)
	evicted := p.progress.termination.failure != nil
	return evicted && c.Policy(p.pod) == v1.RestartPolicyAlways
}

// successors counts the later instances of the same container that have been started.
func successors(state *nodekit.PodState, instance *nodekit.ContainerState) int {
	count := 0
	for i := range state.Containers {
		other := &state.Containers[i]
		if other.Name == instance.Name && other.RestartCount > instance.RestartCount && other.Phase != nodekit.ContainerCreated {
			count++
		}
	}
	return count
}

// performReclaim removes the instances, and replies to the request.
func (w *worker) performReclaim(ctx context.Context, r *reclamation) error {
	garbage := Garbage{UID: w.uid, Containers: r.expendable}
	var saveErr error
	if len(r.onceSaved) == 0 {
		w.tryToSaveCheckpoint()
	} else if saveErr = w.checkpoint.save(); saveErr == nil {
		garbage.Containers = slices.Concat(r.expendable, r.onceSaved)
	}
	removeErr := w.m.runtime.RemoveGarbage(ctx, garbage)

	reply := reclaimReply{err: errors.Join(saveErr, removeErr), podEnded: r.podEnded}
	if removeErr == nil {
		reply.removed = len(garbage.Containers)
	}
	r.reply <- reply
	return reply.err
}

// recordReclaimed keeps an instance that is about to be removed.
func (p *progress) recordReclaimed(instance nodekit.ContainerState) {
	p.reclaimed = slices.DeleteFunc(p.reclaimed, func(other nodekit.ContainerState) bool { return other.ID == instance.ID })
	p.reclaimed = append(p.reclaimed, instance)
	slices.SortStableFunc(p.reclaimed, func(a, b nodekit.ContainerState) int { return cmp.Compare(b.RestartCount, a.RestartCount) })
}

// recallReclaimed puts the reclaimed instances back into a state. It forgets those
// that would have been collected as garbage by now.
func (p *progress) recallReclaimed(state *nodekit.PodState) {
	var kept []nodekit.ContainerState
	for _, instance := range p.reclaimed {
		if successors(state, &instance) >= keptInstances {
			continue
		}
		kept = append(kept, instance)
		// If its removal was cut short, the runtime has it without its termination message.
		state.Containers = slices.DeleteFunc(state.Containers, func(other nodekit.ContainerState) bool { return other.ID == instance.ID })
		place := slices.IndexFunc(state.Containers, func(other nodekit.ContainerState) bool {
			return other.Name == instance.Name && other.RestartCount < instance.RestartCount
		})
		if place < 0 {
			place = len(state.Containers)
		}
		state.Containers = slices.Insert(state.Containers, place, instance)
	}
	p.reclaimed = kept
}

// reclaimedRecord is all that is known of a reclaimed instance, in a checkpoint.
type reclaimedRecord struct {
	Container string                   `json:"container"`
	Sandbox   nodekit.SandboxID        `json:"sandbox"`
	SpecHash  uint32                   `json:"specHash,omitempty"`
	User      *v1.ContainerUser        `json:"user,omitempty"`
	Resources *v1.ResourceRequirements `json:"resources,omitempty"`
	Exit      exitRecord               `json:"exit"`
}

func reclaimedRecordOf(instance *nodekit.ContainerState) reclaimedRecord {
	return reclaimedRecord{
		Container: instance.Name,
		Sandbox:   instance.Sandbox,
		SpecHash:  instance.SpecHash,
		User:      instance.User,
		Resources: instance.Resources,
		Exit:      exitRecordOf(instance),
	}
}

func (r reclaimedRecord) instance() nodekit.ContainerState {
	instance := r.Exit.instance(r.Container)
	instance.Sandbox = r.Sandbox
	instance.SpecHash = r.SpecHash
	instance.User = r.User
	instance.Resources = r.Resources
	return instance
}
