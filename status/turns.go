package status

import (
	"context"
	"slices"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podstatus"
)

// syncInTurn reads the pod only when its turn has come, so that it writes the newest status.
func (w *writer) syncInTurn(ctx context.Context) error {
	m := w.manager
	for hasTurn := false; !hasTurn && isOnlyStarting(m.opts.Store.Get(w.uid)); {
		select {
		case m.startingTurns <- struct{}{}:
			defer func() { <-m.startingTurns }()
			hasTurn = true
		case <-w.changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	select {
	case m.turns <- struct{}{}:
		defer func() { <-m.turns }()
		return w.sync(ctx)
	case <-ctx.Done():
		return ctx.Err()
	}
}

// isOnlyStarting reports whether a status is a step on a new pod's way to Ready, with nothing
// amiss. The next step is likely to outdate it.
func isOnlyStarting(snapshot *nodekit.PodSnapshot) bool {
	if snapshot == nil || snapshot.Status == nil || snapshot.APICopy == nil {
		return false
	}
	status := snapshot.Status
	if snapshot.APICopy.Status.Phase != v1.PodPending || isTerminal(status.Phase) {
		return false
	}
	if slices.ContainsFunc(status.ContainerStatuses, func(c v1.ContainerStatus) bool { return c.Ready }) {
		return false
	}
	for container := range podstatus.Containers(status) {
		if hasTrouble(container) {
			return false
		}
	}
	return true
}

func hasTrouble(c *v1.ContainerStatus) bool {
	switch {
	case c.RestartCount > 0:
		return true
	case c.State.Waiting != nil:
		return c.State.Waiting.Reason != reasonContainerCreating && c.State.Waiting.Reason != reasonPodInitializing
	default:
		return c.State.Terminated != nil && c.State.Terminated.ExitCode != 0
	}
}
