package heartbeat

import (
	"errors"
	"fmt"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/trouble"
)

// Troubles returns the Node's bad conditions, and what keeps the API server from knowing them.
func (h *Heartbeat) Troubles() []nodekit.Trouble {
	troubles := trouble.Of(&h.nodeTrouble, &h.leaseTrouble)
	h.mu.Lock()
	view, deleted := h.view.Load(), h.deleted
	h.mu.Unlock()
	switch {
	case deleted:
		troubles = append(troubles, nodekit.Trouble{What: "The Node has been deleted, and is not registered again until the agent restarts"})
	case h.nodes != nil && !view.registered:
		troubles = append(troubles, nodekit.Trouble{What: "The Node has not been seen in the API server"})
	}
	for _, condition := range view.node.Status.Conditions {
		if isBad(condition) {
			troubles = append(troubles, nodekit.Trouble{
				What:  fmt.Sprintf("The Node's condition %s is %s", condition.Type, condition.Status),
				Since: condition.LastTransitionTime.Time,
				Err:   errors.New(condition.Message),
			})
		}
	}
	return troubles
}

// isBad judges only Kubernetes' own conditions, because others may mean well when True.
func isBad(condition v1.NodeCondition) bool {
	switch condition.Type {
	case v1.NodeReady:
		return condition.Status != v1.ConditionTrue
	case v1.NodeMemoryPressure, v1.NodeDiskPressure, v1.NodePIDPressure, v1.NodeNetworkUnavailable:
		return condition.Status == v1.ConditionTrue
	default:
		return false
	}
}
