package lifecycle_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// restartsAllOn gives a container the rule, and the policy Never unless it is a sidecar.
func restartsAllOn(codes ...int32) func(*v1.Container) {
	return func(c *v1.Container) {
		if c.RestartPolicy == nil {
			c.RestartPolicy = new(v1.ContainerRestartPolicyNever)
		}
		c.RestartPolicyRules = append(c.RestartPolicyRules, v1.ContainerRestartRule{
			Action:    v1.ContainerRestartRuleActionRestartAllContainers,
			ExitCodes: &v1.ContainerRestartRuleOnExitCodes{Operator: v1.ContainerRestartRuleOnExitCodesOpIn, Values: codes},
		})
	}
}

// startTraining runs a job whose sidecar and whose container a each restart it all on exit code 88.
func (r *rig) startTraining() *v1.Pod {
	r.programs["setup"] = program{runFor: second}
	r.start()
	pod := r.create(withInit(
		newPod("p", never, container("a", restartsAllOn(88)), container("b", preStop(command("sleep", "1s")))),
		container("setup"), container("watcher", sidecar, restartsAllOn(88)),
	))
	r.advance(time.Minute)
	r.takeTimeline()
	return pod
}

func conditionOf(status *v1.PodStatus, kind v1.PodConditionType) string {
	i := slices.IndexFunc(status.Conditions, func(c v1.PodCondition) bool { return c.Type == kind })
	return string(status.Conditions[i].Status) + status.Conditions[i].Reason
}

func TestRestartAllContainers(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.programs["b"] = program{stopDelay: time.Hour}
		pod := r.startTraining()
		r.edit(pod, func(pod *v1.Pod) {
			pod.Spec.EphemeralContainers = []v1.EphemeralContainer{{EphemeralContainerCommon: v1.EphemeralContainerCommon(container("debug"))}}
		})
		r.takeTimeline()

		r.crash(pod, "a", 88)
		r.advance(second)
		r.wantStatus(pod, "Pending setup=RestartingAllContainers watcher=RestartingAllContainers a=RestartingAllContainers b=ready debug=running")
		check.Equal(t, "the condition", conditionOf(r.status(pod), v1.AllContainersRestarting), "TrueRestartAllContainersStarted")
		r.advance(time.Minute)
		r.wantTimeline("0s exit a 88", "0s signal watcher, grace 2s", "0s exit watcher 0", "0s signal b, grace 2s", "2s exit b 137",
			"2s start setup", "3s exit setup 0", "3s start watcher", "3s start a", "3s start b")
		r.wantStatus(pod, "Running setup=exit0#1 watcher=ready#1 a=ready#1 b=ready#1 debug=running")
		check.Equal(t, "the condition", conditionOf(r.status(pod), v1.AllContainersRestarting), "False")
		check.Equal(t, "the last exit", r.status(pod).ContainerStatuses[0].LastTerminationState.Terminated.ExitCode, 88)

		// A container that had finished runs again too, and other exits are as final as ever.
		r.crash(pod, "b", 0)
		r.advance(time.Minute)
		r.crash(pod, "watcher", 88)
		r.advance(time.Minute)
		r.wantStatus(pod, "Running setup=exit0#2 watcher=ready#2 a=ready#2 b=ready#2 debug=running")
		for _, status := range r.history(pod) {
			if status.ContainerStatuses[0].RestartCount > 0 {
				check.Equal(t, "Initialized", conditionOf(status, v1.PodInitialized), "True")
			}
		}
		r.crash(pod, "a", 1)
		r.crash(pod, "b", 0)
		r.advance(time.Minute)
		r.wantStatus(pod, "Failed setup=exit0#2 watcher=exit0#2 a=exit1#2 b=exit0#2 debug=exit0")
	})
}

func TestInitContainerThatKeepsRestartingAllBacksOff(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.programs["check"] = program{runFor: second}
		r.start()
		r.create(withInit(newPod("p", never, container("a")), container("check", restartsAllOn(0))))
		r.advance(time.Minute)
		check.Equal(t, "the waits, in seconds", restartGaps(t, r.takeTimeline()), []time.Duration{0, 10, 20})
		check.Equal(t, "runs of the app", r.runs["a"], 0)
	})
}

func TestFirstMatchingRuleDecides(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		a := container("a", restartsAllOn(1), restartsAllOn(1, 2))
		a.RestartPolicyRules[0].Action = v1.ContainerRestartRuleActionRestart
		r.start()
		pod := r.create(newPod("p", never, a, container("b")))
		r.crash(pod, "a", 1)
		r.advance(time.Minute)
		r.wantStatus(pod, "Running a=ready#1 b=ready")
		r.crash(pod, "a", 2)
		r.advance(time.Minute)
		r.wantStatus(pod, "Running a=ready#2 b=ready#1")
	})
}

func TestSidecarsEndRestartsNoFinishedJob(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		pod := r.startTraining()
		r.kill()
		r.crash(pod, "a", 0)
		r.crash(pod, "b", 0)
		r.crash(pod, "watcher", 88)
		r.start()
		r.advance(time.Minute)
		r.wantStatus(pod, "Succeeded setup=exit0 watcher=exit88 a=exit0 b=exit0")
	})
}

func TestFullRestartOutlivesItsSandbox(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.programs["b"] = program{stopDelay: time.Hour}
		pod := r.startTraining()
		r.crash(pod, "a", 88)
		r.advance(second)
		r.killSandbox(pod)
		r.advance(time.Minute)
		r.wantStatus(pod, "Running setup=exit0#1 watcher=ready#1 a=ready#1 b=ready#1")
	})
}

// failsOnce keeps each container's second instance from starting.
type failsOnce struct{ starts sync.Map }

func (*failsOnce) HookName() string { return "fails" }

func (f *failsOnce) BeforeContainerStart(_ context.Context, args nodekit.StartArgs) error {
	starts, _ := f.starts.LoadOrStore(args.Container.Name, new(atomic.Int32))
	if starts.(*atomic.Int32).Add(1) == 2 {
		time.Sleep(2 * second)
		return errors.New("not now")
	}
	return nil
}

func TestInstanceThatNeverStartedIsNoSecondExit(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.options.Hooks = []nodekit.Hook{new(failsOnce)}
		r.delays = func() []time.Duration { return []time.Duration{0, 3 * second / 2} }
		pod := r.startTraining()
		r.crash(pod, "a", 88)
		r.advance(10 * time.Minute)
		check.Equal(t, "runs", r.runs, map[string]int{"setup": 2, "watcher": 2, "a": 2, "b": 2})
		check.Equal(t, "the phase", r.status(pod).Phase, v1.PodRunning)
	})
}

func TestEachContainerRunsOnceMoreWheneverTheAgentDies(t *testing.T) {
	for seed := range uint64(60) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				dice := rand.New(rand.NewPCG(seed, 0))
				r.programs["b"] = program{stopDelay: time.Hour}
				r.before = func(ctx context.Context, _ string, _ types.UID) error { return pause(ctx, 100*time.Millisecond) }
				pod := r.startTraining()
				r.setAPIAway(seed%2 == 0)
				r.crash(pod, "a", 88)
				for range 2 {
					r.advance(time.Duration(dice.Int64N(int64(4 * second))))
					r.start()
				}
				r.advance(10 * time.Minute)
				check.Equal(t, "runs", r.runs, map[string]int{"setup": 2, "watcher": 2, "a": 2, "b": 2})
				check.Equal(t, "Ready", conditionOf(r.status(pod), v1.PodReady), "True")
			})
		})
	}
}

func TestPodDeletedInAFullRestartHasNotSucceeded(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.programs["setup"] = program{runFor: 10 * second}
		r.start()
		pod := r.create(withInit(newPod("p", never, container("a")), container("setup"), container("watcher", sidecar, restartsAllOn(88))))
		r.advance(time.Minute)
		r.crash(pod, "watcher", 88)
		r.advance(second)
		r.delete(pod, 30)
		r.advance(time.Minute)
		history := r.history(pod)
		check.Equal(t, "the last phase", history[len(history)-1].Phase, v1.PodFailed)
	})
}

func TestNewImageRestartsOnlyItsContainer(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.start()
		pod := r.create(newPod("p", always, container("a", restartsAllOn(0)), container("b")))
		r.edit(pod, func(pod *v1.Pod) { pod.Spec.Containers[0].Image = "other" })
		r.advance(time.Minute)
		r.wantStatus(pod, "Running a=ready#1 b=ready")
	})
}
