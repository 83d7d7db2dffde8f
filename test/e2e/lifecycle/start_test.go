//go:build e2e

package lifecycle

import (
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed"
)

func TestStartAndStopOrder(t *testing.T) {
	onBoth(t, func(t *testing.T, node *testbed.Node) {
		sidecar := func(name, onSignal string) v1.Container {
			c := testbed.Sidecar(testbed.Shell(name, untilSignal(name, onSignal)))
			c.Lifecycle = &v1.Lifecycle{PostStart: run(await(name))}
			return c
		}
		app := testbed.Shell("app", untilSignal("app", "sleep 0.5; "))
		app.Lifecycle = &v1.Lifecycle{PostStart: run(await("app") + note("postStart")), PreStop: run("sleep 0.5; " + note("preStop"))}
		spec := testbed.NewPod("order", app)
		spec.Spec.InitContainers = []v1.Container{sidecar("first", ""), testbed.Shell("init", "sleep 0.5; "+note("init")), sidecar("second", "sleep 0.5; ")}
		spec.Spec.TerminationGracePeriodSeconds = new(int64(100))
		j := newJournal(t, spec)
		pod := node.CreatePod(t, spec)
		pod.WaitReady(t)
		j.want("first init second app postStart")

		pod.Delete(t)
		if last := pod.WaitGone(t); last.Status.Phase != v1.PodSucceeded {
			t.Errorf("it went as %s", testbed.Summary(last))
		}
		j.want("first init second app postStart preStop app-stopped second-stopped first-stopped")
	})
}

func TestRestartPolicies(t *testing.T) {
	onBoth(t, func(t *testing.T, node *testbed.Node) {
		failsOnce := testbed.Shell("main", "[ -e /j/failed ] && exit 0; touch /j/failed; exit 7")
		retried := withPolicy(v1.RestartPolicyOnFailure, testbed.NewPod("retried", failsOnce))
		retried.Spec.InitContainers = []v1.Container{testbed.Sidecar(testbed.Idle("sidecar"))}
		newJournal(t, retried)
		fatal := withPolicy(v1.RestartPolicyNever, testbed.NewPod("fatal", testbed.Idle("main")))
		fatal.Spec.InitContainers = []v1.Container{testbed.Shell("init", "printf sorry > /dev/termination-log; exit 3")}
		looping := testbed.NewPod("looping", testbed.Shell("main", "echo last words; exit 1"))
		looping.Spec.Containers[0].TerminationMessagePolicy = v1.TerminationMessageFallbackToLogsOnError
		retriedPod, fatalPod, loopingPod := node.CreatePod(t, retried), node.CreatePod(t, fatal), node.CreatePod(t, looping)

		s := testbed.ContainerStatus(retriedPod.WaitPhase(t, v1.PodSucceeded), "main")
		if s.RestartCount != 1 || s.ImageID == "" || s.State.Terminated.StartedAt.IsZero() {
			t.Errorf("the retried container: %v", s)
		}
		failed := fatalPod.WaitPhase(t, v1.PodFailed)
		if end := testbed.ContainerStatus(failed, "init").State.Terminated; end.ExitCode != 3 || end.Message != "sorry" || testbed.ContainerStatus(failed, "main").State.Waiting == nil {
			t.Errorf("the failed pod: %v", failed.Status)
		}
		s = loopingPod.WaitContainer(t, "main", "backing off", func(s v1.ContainerStatus) bool {
			return s.State.Waiting != nil && s.State.Waiting.Reason == "CrashLoopBackOff"
		})
		if !strings.Contains(s.State.Waiting.Message, "restarting failed container=main") || s.LastTerminationState.Terminated.Message != "last words\n" || s.ImageID == "" {
			t.Errorf("the looping container: %v", s)
		}
		if about := loopingPod.WaitEvent(t, "BackOff").InvolvedObject; about.UID != loopingPod.UID || about.FieldPath != "spec.containers{main}" {
			t.Errorf("the event is about %v", about)
		}
		waitNothingRuns(t, node, retriedPod)
	})
}

func TestContainerRestartRules(t *testing.T) {
	t.Parallel()
	main := testbed.Shell("main", note("ran")+"[ -e /j/again ] && exit 1; touch /j/again; exit 42")
	main.RestartPolicy = new(v1.ContainerRestartPolicyNever)
	main.RestartPolicyRules = []v1.ContainerRestartRule{{
		Action:    v1.ContainerRestartRuleActionRestart,
		ExitCodes: &v1.ContainerRestartRuleOnExitCodes{Operator: v1.ContainerRestartRuleOnExitCodesOpIn, Values: []int32{42}},
	}}
	spec := testbed.NewPod("rules", main)
	j := newJournal(t, spec)
	testbed.SharedNode(t).CreatePod(t, spec).WaitPhase(t, v1.PodFailed)
	j.want("ran ran")
}

func TestProgramThatCannotRun(t *testing.T) {
	onBoth(t, func(t *testing.T, node *testbed.Node) {
		missing, unhandled := testbed.Idle("missing"), testbed.Idle("unhandled")
		missing.Command = []string{"/no/such/program"}
		unhandled.Lifecycle = &v1.Lifecycle{PostStart: run("exit 1")}
		pod := node.CreatePod(t, withPolicy(v1.RestartPolicyNever, testbed.NewPod("broken", missing, unhandled)))
		if end := testbed.ContainerStatus(pod.WaitPhase(t, v1.PodFailed), "missing").State.Terminated; end.Reason != "StartError" || end.ExitCode != 128 {
			t.Errorf("it ended with %v", end)
		}
		pod.WaitEvent(t, "FailedPostStartHook")
	})
}

func TestImageChangeAndEphemeralContainer(t *testing.T) {
	onBoth(t, func(t *testing.T, node *testbed.Node) {
		spec := withPolicy(v1.RestartPolicyOnFailure, testbed.NewPod("changing", testbed.Shell("main", "cat /etc/image >> /j/log; echo >> /j/log; "+testbed.IdleScript), testbed.Idle("other")))
		j := newJournal(t, spec)
		pod := node.CreatePod(t, spec)
		pod.WaitReady(t)
		j.want("1")
		pod.Update(t, func(pod *v1.Pod) { pod.Spec.Containers[0].Image = testbed.OtherBusyboxImage })
		j.want("1 2")
		pod.WaitContainer(t, "main", "replaced", runningAfter(1))

		pod.Update(t, func(pod *v1.Pod) {
			debugger := v1.EphemeralContainerCommon(testbed.Shell("debugger", "grep -q /etc/image /proc/1/cmdline"))
			pod.Spec.EphemeralContainers = []v1.EphemeralContainer{{EphemeralContainerCommon: debugger, TargetContainerName: "main"}}
		}, "ephemeralcontainers")
		s := pod.WaitContainer(t, "debugger", "done", func(s v1.ContainerStatus) bool { return s.State.Terminated != nil })
		if s.State.Terminated.ExitCode != 0 || testbed.ContainerStatus(pod.Get(t), "other").RestartCount != 0 {
			t.Errorf("the debugger did not see its target, or the other container restarted: %s", testbed.Summary(pod.Get(t)))
		}
	})
}

func TestSandboxLoss(t *testing.T) {
	onBoth(t, func(t *testing.T, node *testbed.Node) {
		spec := testbed.NewPod("lost", testbed.Shell("main", note("main")+testbed.IdleScript))
		spec.Spec.InitContainers = []v1.Container{testbed.Shell("init", note("init"))}
		j := newJournal(t, spec)
		pod, once := node.CreatePod(t, spec), node.CreatePod(t, withPolicy(v1.RestartPolicyNever, testbed.NewPod("once", testbed.Idle("main"))))
		before := pod.WaitReady(t)
		once.WaitReady(t)
		j.want("init main")

		killSandbox(t, node, pod)
		stopSandbox(t, node, once)
		j.want("init main init main")
		pod.Wait(t, "ready at a new address", func(pod *v1.Pod) bool { return testbed.IsReady(pod) && pod.Status.PodIP != before.Status.PodIP })
		once.WaitPhase(t, v1.PodFailed)
	})
}
