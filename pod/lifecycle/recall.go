package lifecycle

import (
	"maps"
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/internal/podstate"
)

// The messages for instances whose exit nobody saw.
const (
	lostStartMessage = "The runtime lost track of the container after it was told to start it. It may have run, so it is not started again"
	lostStateMessage = "The runtime lost track of the container, so it was stopped"
)

// completeState adds to the last observation what the runtime has forgotten or can't
// know. The planner and the status judge only the result.
func (w *worker) completeState(hostIPs []netip.Addr) *nodekit.PodState {
	saved, _ := w.checkpoint.get()
	state := cloneState(w.observed.state)

	// The first record of an instance counts, so they come in order of how much they
	// know about its end: a reclaimed instance, a saved exit, the last status, and a
	// saved start.
	w.progress.recallReclaimed(state)
	for _, name := range slices.Sorted(maps.Keys(saved.Exits)) {
		recall(state, saved.Exits[name].instance(name))
	}
	state = podstate.Complete(w.pod, state, w.published.status, hostIPs)
	for _, name := range slices.Sorted(maps.Keys(w.observed.starts)) {
		start := w.observed.starts[name]
		lost := nodekit.ContainerState{ID: nodekit.ContainerID(start.Instance), Name: name, RestartCount: start.RestartCount}
		markLost(&lost, lostStartMessage)
		if podstate.Forgotten(state, &lost) {
			recall(state, lost)
		}
	}

	w.progress.fullRestart.markSuperseded(w.pod, state, w.published.status, saved.Starts)
	for i := range state.Containers {
		settleExit(w.pod, &state.Containers[i], w.progress)
	}
	return state
}

// recall adds an exited instance that the runtime has forgotten. If the runtime still
// has it, it only restores the termination message, whose file may be gone.
func recall(state *nodekit.PodState, exited nodekit.ContainerState) {
	if podstate.Forgotten(state, &exited) {
		state.Containers = slices.Insert(state.Containers, 0, exited)
		return
	}
	for i := range state.Containers {
		instance := &state.Containers[i]
		if instance.ID == exited.ID && len(exited.Message) > len(instance.Message) {
			instance.Message = exited.Message
		}
	}
}

// recalled reports whether only the pod's status or checkpoint knows of an instance.
func recalled(instance *nodekit.ContainerState) bool {
	return instance.Sandbox == "" && instance.Phase == nodekit.ContainerExited
}

func markLost(instance *nodekit.ContainerState, message string) {
	instance.Phase = nodekit.ContainerExited
	instance.ExitCode = podstate.LostExitCode
	instance.Reason = podstate.LostReason
	instance.Message = message
}

// settleExit corrects the end of an instance by what the node itself did to it.
func settleExit(pod *v1.Pod, instance *nodekit.ContainerState, progress *progress) {
	stop := progress.stops[instance.ID]
	if instance.Phase == nodekit.ContainerUnknown && stop.done {
		markLost(instance, lostStateMessage)
	}
	if instance.Phase != nodekit.ContainerExited {
		return
	}
	// A clean answer to the node's signal does not show that the work was done.
	if stop.cause == unknownState && !instance.Failed() {
		markLost(instance, lostStateMessage)
	}
	// A new image replaces a container that runs. It does not revive one that finished by itself.
	c, inSpec := podspec.Find(pod, instance.Name)
	if inSpec && stop.cause != specChanged && !c.Restarts(pod, instance) {
		instance.SpecHash = 0
	}
}
