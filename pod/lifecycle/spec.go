package lifecycle

import (
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// minStopGrace is the least time between the signal and the kill, even when a
// preStop handler has used up the grace period.
const minStopGrace = 2 * time.Second

// seconds converts a period of the API. It is at least a second, and is capped
// where it would overflow.
func seconds(n int64) time.Duration {
	const century = 100 * 365 * 24 * 60 * 60
	return time.Duration(min(max(n, 1), century)) * time.Second
}

func specGrace(pod *v1.Pod) time.Duration {
	if grace := pod.Spec.TerminationGracePeriodSeconds; grace != nil {
		return seconds(*grace)
	}
	return seconds(v1.DefaultTerminationGracePeriodSeconds)
}

// containerGrace is the pod's grace period, unless the probe that failed has its own.
func containerGrace(pod *v1.Pod, c podspec.Container, cause stopCause) time.Duration {
	var probe *v1.Probe
	switch cause {
	case livenessFailed:
		probe = c.LivenessProbe
	case startupFailed:
		probe = c.StartupProbe
	default:
	}
	if probe != nil && probe.TerminationGracePeriodSeconds != nil {
		return seconds(*probe.TerminationGracePeriodSeconds)
	}
	return specGrace(pod)
}

func hasPostStart(c podspec.Container) bool {
	return c.Lifecycle != nil && c.Lifecycle.PostStart != nil
}

func hasPreStop(c podspec.Container) bool {
	return c.Lifecycle != nil && c.Lifecycle.PreStop != nil
}

// runsOnce reports whether a container must not be run again unless it is certain
// that it has not run.
func runsOnce(pod *v1.Pod, c podspec.Container) bool {
	return c.Kind == podspec.Ephemeral || c.Policy(pod) == v1.RestartPolicyNever
}

// runsToCompletion reports whether a container must not be run again once it has succeeded.
func runsToCompletion(pod *v1.Pod, c podspec.Container) bool {
	return runsOnce(pod, c) || c.Policy(pod) == v1.RestartPolicyOnFailure
}

// isTerminal reports whether a status, which may be nil, has a phase that is final.
func isTerminal(status *v1.PodStatus) bool {
	if status == nil {
		return false
	}
	return status.Phase == v1.PodSucceeded || status.Phase == v1.PodFailed
}

// checkRestartRules refuses a pod with a rule that the planner would ignore.
func checkRestartRules(pod *v1.Pod) error {
	for c := range podspec.All(pod) {
		for i, rule := range c.RestartPolicyRules {
			if !podspec.IsKnownAction(rule.Action) {
				field := fmt.Sprintf("spec.%s[%d].restartPolicyRules[%d].action", c.Kind.Field(), c.Index, i)
				return &nodekit.RefusalError{Reason: "Unsupported", Message: fmt.Sprintf("%s: this node has no %s action", field, rule.Action)}
			}
		}
	}
	return nil
}
