// Package podspec answers questions about a pod's containers that several
// packages must answer alike.
package podspec

import (
	"iter"
	"slices"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
)

// Kind is the part that a container plays in its pod.
type Kind uint8

// The kinds of container.
const (
	Init Kind = iota // runs to completion before the app containers
	Sidecar
	App
	Ephemeral
)

// Field is the name of the spec's list that holds containers of this kind.
func (k Kind) Field() string {
	switch k {
	case App:
		return "containers"
	case Ephemeral:
		return "ephemeralContainers"
	default:
		return "initContainers"
	}
}

// Container is a container's spec, and where in the pod it stands.
type Container struct {
	*v1.Container
	Kind  Kind
	Index int // within the list that Kind.Field names
}

// All yields the init, app and ephemeral containers, in that order.
func All(pod *v1.Pod) iter.Seq[Container] {
	return func(yield func(Container) bool) {
		for i := range pod.Spec.InitContainers {
			c := Container{&pod.Spec.InitContainers[i], Init, i}
			if nodekit.IsSidecar(c.Container) {
				c.Kind = Sidecar
			}
			if !yield(c) {
				return
			}
		}
		for i := range pod.Spec.Containers {
			if !yield(Container{&pod.Spec.Containers[i], App, i}) {
				return
			}
		}
		for i := range pod.Spec.EphemeralContainers {
			common := &pod.Spec.EphemeralContainers[i].EphemeralContainerCommon
			if !yield(Container{(*v1.Container)(common), Ephemeral, i}) {
				return
			}
		}
	}
}

// Find returns the container of that name.
func Find(pod *v1.Pod, name string) (Container, bool) {
	for c := range All(pod) {
		if c.Name == name {
			return c, true
		}
	}
	return Container{}, false
}

// Outdated reports whether an instance was made from another spec than c.
func (c Container) Outdated(instance *nodekit.ContainerState) bool {
	return instance.SpecHash != 0 && instance.SpecHash != nodekit.ContainerHash(c.Container)
}

// Restarts reports whether c runs again after an instance has exited, in a pod
// that is not ending. The first matching rule decides, else the container's
// policy, else the pod's.
func (c Container) Restarts(pod *v1.Pod, exited *nodekit.ContainerState) bool {
	if c.Kind == Ephemeral {
		return false
	}
	action := c.ActionFor(exited)
	if exited.Superseded || action == v1.ContainerRestartRuleActionRestartAllContainers {
		return true
	}
	if c.Kind == Init && !exited.Failed() {
		return false
	}
	if action == v1.ContainerRestartRuleActionRestart {
		return true
	}
	switch c.Policy(pod) {
	case v1.RestartPolicyNever:
		return false
	case v1.RestartPolicyOnFailure:
		return exited.Failed()
	default:
		return true
	}
}

// ActionFor returns the action of the first restart rule that matches an exit, or "".
func (c Container) ActionFor(exited *nodekit.ContainerState) v1.ContainerRestartRuleAction {
	for _, rule := range c.RestartPolicyRules {
		codes := rule.ExitCodes
		if codes == nil {
			continue
		}
		isListed := slices.Contains(codes.Values, exited.ExitCode)
		if isListed == (codes.Operator == v1.ContainerRestartRuleOnExitCodesOpIn) {
			return rule.Action
		}
	}
	return ""
}

// MayRestartAll reports whether some rule of the pod has the action RestartAllContainers.
func MayRestartAll(pod *v1.Pod) bool {
	for c := range All(pod) {
		for _, rule := range c.RestartPolicyRules {
			if rule.Action == v1.ContainerRestartRuleActionRestartAllContainers {
				return true
			}
		}
	}
	return false
}

// IsKnownAction reports whether [Container.Restarts] heeds a rule with that action.
func IsKnownAction(action v1.ContainerRestartRuleAction) bool {
	return action == v1.ContainerRestartRuleActionRestart || action == v1.ContainerRestartRuleActionRestartAllContainers
}

// Policy is the container's own restart policy, or else the pod's.
func (c Container) Policy(pod *v1.Pod) v1.RestartPolicy {
	if c.RestartPolicy != nil {
		return v1.RestartPolicy(*c.RestartPolicy)
	}
	return pod.Spec.RestartPolicy
}
