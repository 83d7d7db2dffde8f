package podstate

import (
	"cmp"
	"slices"

	"github.com/nodekit/nodekit"
)

// NewestFirst returns a state, which may be nil, in the order that [nodekit.PodState]
// documents. It is the same state if that has the order already.
func NewestFirst(state *nodekit.PodState) *nodekit.PodState {
	if state == nil || isNewestFirst(state) {
		return state
	}
	sorted := *state
	sorted.Sandboxes = slices.SortedStableFunc(slices.Values(state.Sandboxes), newerSandboxFirst)
	sorted.Containers = slices.SortedStableFunc(slices.Values(state.Containers), func(a, b nodekit.ContainerState) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), newerFirst(&a, &b))
	})
	return &sorted
}

func isNewestFirst(state *nodekit.PodState) bool {
	previous := map[string]*nodekit.ContainerState{}
	for i := range state.Containers {
		instance := &state.Containers[i]
		if before := previous[instance.Name]; before != nil && newerFirst(before, instance) > 0 {
			return false
		}
		previous[instance.Name] = instance
	}
	return slices.IsSortedFunc(state.Sandboxes, newerSandboxFirst)
}

func newerSandboxFirst(a, b nodekit.SandboxState) int { return cmp.Compare(b.Attempt, a.Attempt) }

// newerFirst goes by restart counts and then by times, which a runtime may leave out.
func newerFirst(a, b *nodekit.ContainerState) int {
	if a.RestartCount != b.RestartCount {
		return cmp.Compare(b.RestartCount, a.RestartCount)
	}
	// One that runs is newer than one that has exited, whatever the clock has done.
	if a.Phase == nodekit.ContainerRunning && b.Phase == nodekit.ContainerExited {
		return -1
	}
	if a.Phase == nodekit.ContainerExited && b.Phase == nodekit.ContainerRunning {
		return 1
	}
	if a.StartedAt.IsZero() || b.StartedAt.IsZero() {
		return 0
	}
	return b.StartedAt.Compare(a.StartedAt)
}
