package lifecycle

import "github.com/nodekit/nodekit"

// keptInstances is how many instances of a container stay in the runtime: one
// for its state, and one for its last state and `kubectl logs --previous`.
const keptInstances = 2

// collectGarbage removes old instances, instances that were never started, and
// old sandboxes that hold nothing.
func (p *planner) collectGarbage() {
	garbage := Garbage{UID: p.pod.UID}
	newer := map[string]int{}
	inUse := map[nodekit.SandboxID]bool{}
	for i := range p.state.Containers {
		instance := &p.state.Containers[i]
		if recalled(instance) {
			continue
		}
		if p.keeps(instance, newer[instance.Name]) {
			inUse[instance.Sandbox] = true
		} else {
			garbage.Containers = append(garbage.Containers, instance.ID)
		}
		if instance.Phase != nodekit.ContainerCreated {
			newer[instance.Name]++
		}
	}
	for i, sandbox := range p.state.Sandboxes {
		isOld := i > 0
		if isOld && !inUse[sandbox.ID] && p.progress.stoppedSandboxes[sandbox.ID] {
			garbage.Sandboxes = append(garbage.Sandboxes, sandbox.ID)
		}
	}
	if len(garbage.Containers) > 0 || len(garbage.Sandboxes) > 0 {
		p.want(action{task: task{step: removeGarbage}, garbage: garbage})
	}
}

// keeps reports whether an instance stays, given how many newer ones have been started.
func (p *planner) keeps(instance *nodekit.ContainerState, newer int) bool {
	if instance.Phase == nodekit.ContainerCreated {
		return p.progress.busy(starting(instance.Name))
	}
	if live(instance) || p.progress.busy(task{stopContainer, instance.ID.ID}) {
		return true
	}
	return newer < keptInstances
}

// removeRemains removes what a pod that was cleaned up still has in the runtime.
func (p *planner) removeRemains() {
	if !p.removed {
		// The newest instances stay for their logs, and as the record of how the pod ended.
		p.collectGarbage()
		return
	}
	garbage := Garbage{UID: p.pod.UID, Final: true}
	for i := range p.state.Containers {
		if instance := &p.state.Containers[i]; !recalled(instance) {
			garbage.Containers = append(garbage.Containers, instance.ID)
		}
	}
	for _, sandbox := range p.state.Sandboxes {
		garbage.Sandboxes = append(garbage.Sandboxes, sandbox.ID)
	}
	p.want(action{task: task{step: purge}, garbage: garbage})
}
