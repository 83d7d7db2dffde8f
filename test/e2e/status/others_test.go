//go:build e2e

package status

import (
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestReadinessGate(t *testing.T) {
	t.Parallel()
	const gate = "example.com/registered"
	spec := testbed.NewPod("gated", testbed.Idle("main"))
	spec.Spec.ReadinessGates = []v1.PodReadinessGate{{ConditionType: gate}}
	pod := testbed.SharedNode(t).CreatePod(t, spec)

	got := pod.Wait(t, "ready but for its gate", func(p *v1.Pod) bool { return conditions(p)[v1.ContainersReady] == "True" })
	check.Equal(t, "Ready", conditions(got)[v1.PodReady], "False ReadinessGatesNotReady")
	check.Equal(t, "its message", testbed.Condition(got, v1.PodReady).Message, `corresponding condition of pod readiness gate "example.com/registered" does not exist.`)

	setCondition(t, pod, v1.PodCondition{Type: gate, Status: v1.ConditionTrue})
	pod.WaitReady(t)

	setCondition(t, pod, v1.PodCondition{Type: gate, Status: v1.ConditionFalse})
	got = pod.Wait(t, "unready", func(p *v1.Pod) bool { return !testbed.IsReady(p) })
	check.Equal(t, "message of Ready", testbed.Condition(got, v1.PodReady).Message, `the status of pod readiness gate "example.com/registered" is not "True", but False`)
}

func TestOthersConditionsSurvive(t *testing.T) {
	t.Parallel()
	spec := testbed.NewPod("marked", testbed.Shell("main", await("finish")))
	spec.Spec.RestartPolicy = v1.RestartPolicyNever
	cues := addCues(t, spec)
	pod := testbed.SharedNode(t).CreatePod(t, spec)
	pod.WaitReady(t)
	theirs := []v1.PodCondition{
		{Type: "example.com/audited", Status: v1.ConditionUnknown, Reason: "Queued", Message: "in line"},
		{Type: v1.DisruptionTarget, Status: v1.ConditionTrue, Reason: "PreemptionByScheduler"},
	}
	for _, condition := range theirs {
		setCondition(t, pod, condition)
	}

	cues.give(t, "finish")
	got := pod.WaitPhase(t, v1.PodSucceeded)
	for _, condition := range theirs {
		check.Equal(t, string(condition.Type), testbed.Condition(got, condition.Type), condition)
	}
}

// virtual-kubelet/virtual-kubelet#899
func TestOutsideEditIsRepaired(t *testing.T) {
	t.Parallel()
	pod := testbed.SharedNode(t).CreatePod(t, testbed.NewPod("healthy", testbed.Idle("main")))
	pod.WaitReady(t)
	for range 2 {
		setCondition(t, pod, v1.PodCondition{Type: v1.PodReady, Status: v1.ConditionFalse, Reason: "NodeNotReady"})
		check.Equal(t, "Ready", conditions(pod.WaitReady(t))[v1.PodReady], "True")
	}
}

func TestObservedGeneration(t *testing.T) {
	t.Parallel()
	pod := testbed.SharedNode(t).CreatePod(t, testbed.NewPod("edited", testbed.Idle("main")))
	check.Equal(t, "observed generation at first", pod.WaitReady(t).Status.ObservedGeneration, 1)

	pod.Update(t, func(p *v1.Pod) { p.Spec.ActiveDeadlineSeconds = new(int64(3600)) })
	got := pod.Wait(t, "at generation 2", func(p *v1.Pod) bool { return p.Status.ObservedGeneration == 2 })
	for _, condition := range got.Status.Conditions {
		check.Equal(t, "observed generation of "+string(condition.Type), condition.ObservedGeneration, 2)
	}
	checkHistory(t, pod)
}
