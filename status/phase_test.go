package status_test

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/status"
)

const (
	always    = v1.RestartPolicyAlways
	onFailure = v1.RestartPolicyOnFailure
	never     = v1.RestartPolicyNever
)

func waiting(name, reason string) map[string]v1.ContainerStateWaiting {
	return map[string]v1.ContainerStateWaiting{name: {Reason: reason}}
}

func edited(pod *v1.Pod, edit func(*v1.Pod)) *v1.Pod {
	pod = pod.DeepCopy()
	edit(pod)
	return pod
}

// Each story is a pod and successive observations of it, each with the status
// that it must give. Every status is the Previous of the next.
func TestStories(t *testing.T) {
	type in = status.Input
	type step struct {
		in   in
		want string
	}
	evicted := &status.Failure{Reason: "Evicted", Message: "low on memory", Disruption: true}
	inS1 := func(i *instance) { i.Sandbox = "s1" }
	outdated := func(i *instance) { i.SpecHash = 1 }

	for name, story := range map[string]struct {
		pod   *v1.Pod
		steps []step
	}{
		"job with an init container": {newPod(never, "init", "app"), []step{
			{in{}, "Pending uninitialized: init=PodInitializing app=PodInitializing"},
			{in{State: sandboxed(running("init", 0))}, "Pending uninitialized: init=running app=PodInitializing"},
			{in{State: sandboxed(exited("init", 0, 0))}, "Pending: init=exit0 app=PodInitializing"},
			{in{State: sandboxed(exited("init", 0, 0), running("app", 0))}, "Running Ready: init=exit0 app=running"},
			{in{State: sandboxed(exited("init", 0, 0), exited("app", 0, 0))}, "Succeeded: init=exit0 app=exit0"},
			{in{}, "Succeeded: init=exit0 app=exit0"},
		}},
		"crash loop": {newPod(always, "app"), []step{
			{in{State: sandboxed(newInstance("app", 0, nodekit.ContainerCreated))}, "Pending: app=ContainerCreating"},
			{in{State: sandboxed(exited("app", 0, 1))}, "Running: app=exit1"},
			{in{State: sandboxed(exited("app", 0, 1)), Waiting: waiting("app", "CrashLoopBackOff")}, "Running: app=CrashLoopBackOff(last exit1)"},
			{in{State: sandboxed(exited("app", 0, 1))}, "Running: app=CrashLoopBackOff(last exit1)"},
			{in{State: sandboxed(newInstance("app", 1, nodekit.ContainerCreated))}, "Running: app=ContainerCreating(last exit1)"},
			{in{State: sandboxed(running("app", 1))}, "Running Ready: app=running(last exit1)"},
			{in{State: sandboxed(exited("app", 1, 0))}, "Running: app=exit0(last exit1)"},
		}},
		"OnFailure restarts only failures": {newPod(onFailure, "a", "b"), []step{
			{in{State: sandboxed(exited("a", 0, 0), exited("b", 0, 2))}, "Running: a=exit0 b=exit2"},
			{in{State: sandboxed(exited("a", 0, 0), exited("b", 1, 0), exited("b", 0, 2))}, "Succeeded: a=exit0 b=exit0(last exit2)"},
		}},
		"one failure fails the pod, once all have ended": {newPod(never, "b", "a"), []step{
			{in{State: sandboxed(exited("b", 0, 3))}, "Pending: a=ContainerCreating b=exit3"},
			{in{State: sandboxed(exited("b", 0, 3), running("a", 0))}, "Running: a=running b=exit3"},
			{in{State: sandboxed(exited("b", 0, 3), exited("a", 0, 0))}, "Failed: a=exit0 b=exit3"},
		}},
		"init container fails for good": {newPod(never, "sidecar", "init1", "init2", "app"), []step{
			{in{State: sandboxed(running("sidecar", 0), exited("init1", 0, 1))}, "Pending uninitialized: sidecar=running init1=exit1 init2=PodInitializing app=PodInitializing"},
			{in{State: sandboxed(exited("sidecar", 0, 0), exited("init1", 0, 1))}, "Failed uninitialized: sidecar=exit0 init1=exit1 init2=PodInitializing app=PodInitializing"},
		}},
		"init container is retried": {newPod(always, "init", "app"), []step{
			{in{State: sandboxed(exited("init", 0, 1))}, "Pending uninitialized: init=exit1 app=PodInitializing"},
		}},
		"killed for memory with code 0": {newPod(never, "init", "app"), []step{
			{in{State: sandboxed(with(exited("init", 0, 0), func(i *instance) { i.Reason = "OOMKilled" }))}, "Failed uninitialized: init=exit0 app=PodInitializing"},
		}},
		"a sidecar delays the end but doesn't decide it": {newPod(never, "sidecar", "app"), []step{
			{in{State: sandboxed(running("sidecar", 0), running("app", 0))}, "Running Ready: sidecar=running app=running"},
			{in{State: sandboxed(exited("sidecar", 0, 1), running("app", 0))}, "Running: sidecar=exit1 app=running"},
			{in{State: sandboxed(running("sidecar", 1), exited("app", 0, 0))}, "Running: sidecar=running(last exit1) app=exit0"},
			{in{State: sandboxed(exited("sidecar", 1, 137), exited("app", 0, 0))}, "Succeeded: sidecar=exit137(last exit1) app=exit0"},
		}},
		"a sidecar must have started": {edited(newPod(always, "sidecar", "app"), func(p *v1.Pod) { p.Spec.InitContainers[0].StartupProbe = &v1.Probe{} }), []step{
			{in{State: sandboxed(running("sidecar", 0))}, "Pending uninitialized: sidecar=running app=PodInitializing"},
			{in{State: sandboxed(running("sidecar", 0)), Verdicts: nodekit.Verdicts{running("sidecar", 0).ID: {Startup: nodekit.Passing}}}, "Pending: sidecar=running app=PodInitializing"},
		}},
		"ephemeral containers don't count": {newPod(always, "app", "debug"), []step{
			{in{State: sandboxed(running("app", 0))}, "Running Ready: app=running debug=ContainerCreating"},
			{in{State: sandboxed(running("app", 0), exited("debug", 0, 1))}, "Running Ready: app=running debug=exit1"},
		}},
		"a restart rule overrides Never": {edited(newPod(never, "app"), func(p *v1.Pod) {
			p.Spec.Containers[0].RestartPolicyRules = []v1.ContainerRestartRule{{
				Action:    v1.ContainerRestartRuleActionRestart,
				ExitCodes: &v1.ContainerRestartRuleOnExitCodes{Operator: v1.ContainerRestartRuleOnExitCodesOpIn, Values: []int32{42}},
			}}
		}), []step{
			{in{State: sandboxed(exited("app", 0, 42))}, "Running: app=exit42"},
			{in{State: sandboxed(exited("app", 1, 1))}, "Failed: app=exit1(last exit42)"},
		}},
		"a new image restarts under Never, so the exit is not shown as final": {newPod(never, "app"), []step{
			{in{State: sandboxed(with(exited("app", 0, 0), outdated))}, "Running: app=ContainerCreating(last exit0)"},
			{in{State: sandboxed(running("app", 1))}, "Running Ready: app=running(last exit0)"},
		}},
		"the caller restarts what the policy would not": {newPod(onFailure, "app"), []step{
			{in{State: sandboxed(exited("app", 0, 0)), Waiting: waiting("app", "")}, "Running: app=ContainerCreating(last exit0)"},
		}},
		"the runtime forgets a running container": {newPod(never, "app"), []step{
			{in{State: sandboxed(running("app", 0))}, "Running Ready: app=running"},
			{in{State: sandboxed()}, "Failed: app=exit137"},
		}},
		"the runtime loses track of a container": {newPod(never, "app"), []step{
			{in{State: sandboxed(newInstance("app", 0, nodekit.ContainerUnknown))}, "Running: app=ContainerCreating"},
		}},
		"what comes later proves that a forgotten init container succeeded": {newPod(never, "init1", "init2", "app"), []step{
			{in{State: sandboxed(running("init2", 0))}, "Pending uninitialized: init1=exit0 init2=running app=PodInitializing"},
			{in{State: sandboxed(running("app", 0))}, "Running Ready: init1=exit0 init2=exit0 app=running"},
		}},
		"init containers run again in a new sandbox": {newPod(always, "init", "app"), []step{
			{in{State: sandboxed(exited("init", 0, 0), running("app", 0))}, "Running Ready: init=exit0 app=running"},
			{in{State: resandboxed(exited("init", 0, 0), exited("app", 0, 137))}, "Pending: init=exit0 app=exit137"},
			{in{State: resandboxed(with(running("init", 1), inS1), exited("app", 0, 137))}, "Pending: init=running(last exit0) app=exit137"},
			{in{State: resandboxed(with(exited("init", 1, 0), inS1), exited("app", 0, 137))}, "Running: init=exit0(last exit0) app=exit137"},
		}},
		"but under OnFailure the API server won't hear of it": {newPod(onFailure, "init", "app"), []step{
			{in{State: sandboxed(exited("init", 0, 0), running("app", 0))}, "Running Ready: init=exit0 app=running"},
			{in{State: resandboxed(with(running("init", 1), inS1), exited("app", 0, 137))}, "Pending: init=exit0 app=exit137"},
		}},
		"kubernetes#106896: each exit shows when it happens": {edited(newPod(always, "quick", "slow"), func(p *v1.Pod) { p.DeletionTimestamp = &metav1.Time{} }), []step{
			{in{State: sandboxed(exited("quick", 0, 0), running("slow", 0))}, "Running: quick=exit0 slow=running"},
			{in{State: sandboxed(exited("quick", 0, 0), exited("slow", 0, 0))}, "Succeeded: quick=exit0 slow=exit0"},
		}},
		"kubernetes#106884: no terminal phase while resources are held": {newPod(never, "app"), []step{
			{in{State: sandboxed(running("app", 0)), Held: true}, "Running Ready: app=running"},
			{in{State: sandboxed(exited("app", 0, 0)), Held: true}, "Running: app=exit0"},
			{in{State: sandboxed(exited("app", 0, 0))}, "Succeeded: app=exit0"},
			{in{State: sandboxed(exited("app", 0, 0)), Held: true}, "Succeeded: app=exit0"},
		}},
		"deleted in a crash loop": {newPod(always, "app"), []step{
			{in{State: sandboxed(exited("app", 0, 1)), Waiting: waiting("app", "CrashLoopBackOff")}, "Running: app=CrashLoopBackOff(last exit1)"},
			{in{State: sandboxed(exited("app", 0, 1)), Waiting: waiting("app", "CrashLoopBackOff"), Ending: true}, "Failed: app=exit1"},
		}},
		"deleted before it ran": {newPod(always, "app"), []step{
			{in{Waiting: waiting("app", "ErrImagePull")}, "Pending: app=ErrImagePull"},
			{in{Ending: true, Held: true}, "Pending: app=ErrImagePull"},
			{in{Ending: true}, "Failed: app=exit137"},
		}},
		"deleted before it was initialized": {newPod(always, "init1", "init2", "app"), []step{
			{in{Ending: true}, "Failed uninitialized: init1=exit137 init2=PodInitializing app=PodInitializing"},
		}},
		"evicted": {newPod(always, "app"), []step{
			{in{State: sandboxed(running("app", 0))}, "Running Ready: app=running"},
			{in{State: sandboxed(running("app", 0)), Failure: evicted}, "Running: app=running"},
			{in{State: sandboxed(exited("app", 0, 0)), Failure: evicted}, "Failed/Evicted: app=exit0"},
			{in{}, "Failed/Evicted: app=exit0"},
		}},
		"refused": {newPod(always, "app"), []step{
			{in{Failure: &status.Failure{Reason: "OutOfcpu"}, Held: true}, "Pending:"},
			{in{Failure: &status.Failure{Reason: "OutOfcpu"}}, "Failed/OutOfcpu:"},
			{in{}, "Failed/OutOfcpu:"},
		}},
		"ended by someone else": {edited(newPod(always, "app"), func(p *v1.Pod) { p.Status.Phase = v1.PodFailed }), []step{
			{in{State: sandboxed(running("app", 0))}, "Failed: app=running"},
		}},
		"no sandboxes": {newPod(always, "init", "app"), []step{
			{in{State: &nodekit.PodState{Containers: []instance{exited("init", 0, 0)}}}, "Pending: init=exit0 app=PodInitializing"},
			{in{State: &nodekit.PodState{Containers: []instance{running("app", 0)}}}, "Running Ready: init=exit0 app=running"},
		}},
		"kubernetes#141473: a new instance inherits no readiness": {edited(newPod(always, "app"), func(p *v1.Pod) { p.Spec.Containers[0].ReadinessProbe = &v1.Probe{} }), []step{
			{in{State: sandboxed(running("app", 0)), Verdicts: nodekit.Verdicts{running("app", 0).ID: {Readiness: nodekit.Passing}}}, "Running Ready: app=running"},
			{in{State: sandboxed(running("app", 1)), Verdicts: nodekit.Verdicts{running("app", 0).ID: {Readiness: nodekit.Passing}}}, "Running: app=running"},
		}},
	} {
		t.Run(name, func(t *testing.T) {
			var previous *v1.PodStatus
			for i, step := range story.steps {
				step.in.Pod, step.in.Previous, step.in.Now = story.pod, previous, epoch
				previous = status.Compute(step.in)
				if got := summary(previous); got != step.want {
					t.Fatalf("step %d:\n got %s\nwant %s", i, got, step.want)
				}
			}
		})
	}
}
