package status

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/internal/podstate"
	"github.com/nodekit/nodekit/internal/podstatus"
)

const (
	reasonCompleted = "PodCompleted"
	reasonFailed    = "PodFailed"
)

// nodeOwns reports whether conditions of this type are the node's alone to write.
func nodeOwns(conditionType v1.PodConditionType) bool {
	switch conditionType {
	case v1.PodScheduled, v1.PodReadyToStartContainers, v1.PodInitialized, v1.ContainersReady, v1.PodReady,
		v1.PodResizePending, v1.PodResizeInProgress, v1.AllContainersRestarting:
		return true
	default:
		return false
	}
}

// setConditions speaks of the outcome even while the phase is held back, so that
// a pod that is bound to end stops getting traffic.
func (p *podView) setConditions(status *v1.PodStatus, end outcome) {
	status.Conditions = make([]v1.PodCondition, 0, len(p.Pod.Status.Conditions)+5)
	for _, condition := range p.Pod.Status.Conditions {
		if !nodeOwns(condition.Type) {
			status.Conditions = append(status.Conditions, condition)
		}
	}
	set := func(conditionType v1.PodConditionType, condition v1.PodCondition) {
		condition.Type, condition.ObservedGeneration = conditionType, status.ObservedGeneration
		condition.LastTransitionTime = seconds(p.Now)
		before := cmp.Or(podstatus.Condition(p.Previous, conditionType), podstatus.Condition(&p.Pod.Status, conditionType))
		if before != nil && before.Status == condition.Status && !before.LastTransitionTime.IsZero() {
			condition.LastTransitionTime = before.LastTransitionTime
		}
		setCondition(status, condition)
	}

	if before := podstatus.Condition(p.Previous, v1.DisruptionTarget); before != nil && before.Reason == v1.PodReasonTerminationByKubelet {
		setCondition(status, *before)
	} else if end.Disruption && isTerminal(status.Phase) {
		set(v1.DisruptionTarget, v1.PodCondition{Status: v1.ConditionTrue, Reason: v1.PodReasonTerminationByKubelet, Message: end.Message})
	}
	containersReady := p.containersReady(end)
	set(v1.PodReadyToStartContainers, p.readyToStartContainers(end))
	set(v1.PodInitialized, p.initializedCondition(end))
	set(v1.PodReady, containersReady)
	set(v1.ContainersReady, containersReady)
	set(v1.PodScheduled, met())
	if podspec.MayRestartAll(p.Pod) {
		set(v1.AllContainersRestarting, p.restartingAll())
	}
	if closed := closedGates(p.Pod, status); containersReady.Status == v1.ConditionTrue && closed != "" {
		set(v1.PodReady, unmet("ReadinessGatesNotReady", closed))
	}
}

func (p *podView) restartingAll() v1.PodCondition {
	if !p.RestartingAll || p.Ending {
		return unmet("", "")
	}
	return v1.PodCondition{Status: v1.ConditionTrue, Reason: "RestartAllContainersStarted", Message: "container exited with restart policy rule"}
}

func (p *podView) readyToStartContainers(end outcome) v1.PodCondition {
	ready := p.State.ReadySandbox() != nil
	if len(p.State.Sandboxes) == 0 && end.phase == "" {
		// Where there are no sandboxes, a container is the only proof.
		ready = slices.ContainsFunc(p.State.Containers, func(c nodekit.ContainerState) bool { return c.Reason != podstate.LostReason })
	}
	if ready {
		return met()
	}
	return unmet("", "")
}

func (p *podView) initializedCondition(end outcome) v1.PodCondition {
	if end.phase == v1.PodSucceeded {
		return v1.PodCondition{Status: v1.ConditionTrue, Reason: reasonCompleted}
	}
	if awaited := p.awaitedInitContainers(); len(awaited) > 0 {
		return unmet("ContainersNotInitialized", fmt.Sprintf("containers with incomplete status: %s", awaited))
	}
	return met()
}

func (p *podView) containersReady(end outcome) v1.PodCondition {
	if end.phase != "" {
		return notReadyAtEnd(end.phase)
	}
	unready := p.names(func(c *containerView) bool { return !c.ready && (c.Kind == podspec.App || c.Kind == podspec.Sidecar) })
	if len(unready) > 0 {
		return unmet("ContainersNotReady", fmt.Sprintf("containers with unready status: %s", unready))
	}
	return met()
}

func notReadyAtEnd(phase v1.PodPhase) v1.PodCondition {
	if phase == v1.PodSucceeded {
		return unmet(reasonCompleted, "")
	}
	return unmet(reasonFailed, "")
}

// closedGates describes the readiness gates that are not True, or returns "".
func closedGates(pod *v1.Pod, status *v1.PodStatus) string {
	var closed []string
	for _, gate := range pod.Spec.ReadinessGates {
		switch condition := podstatus.Condition(status, gate.ConditionType); {
		case condition == nil:
			closed = append(closed, fmt.Sprintf("corresponding condition of pod readiness gate %q does not exist.", gate.ConditionType))
		case condition.Status != v1.ConditionTrue:
			closed = append(closed, fmt.Sprintf(`the status of pod readiness gate %q is not "True", but %s`, gate.ConditionType, condition.Status))
		}
	}
	return strings.Join(closed, ", ")
}

func met() v1.PodCondition { return v1.PodCondition{Status: v1.ConditionTrue} }

func unmet(reason, message string) v1.PodCondition {
	return v1.PodCondition{Status: v1.ConditionFalse, Reason: reason, Message: message}
}

func setCondition(status *v1.PodStatus, condition v1.PodCondition) {
	if existing := podstatus.Condition(status, condition.Type); existing != nil {
		*existing = condition
	} else {
		status.Conditions = append(status.Conditions, condition)
	}
}
