package lifecycle_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

const (
	always    = v1.RestartPolicyAlways
	onFailure = v1.RestartPolicyOnFailure
	never     = v1.RestartPolicyNever
)

func TestStartWaitsForNoTick(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.programs["i1"], r.programs["i2"] = program{runFor: 3 * second}, program{runFor: 4 * second}
		r.start()
		pod := r.create(withInit(newPod("p", always, container("a"), container("b")), container("i1"), container("s", sidecar), container("i2")))
		r.wantStatus(pod, "Pending i1=running s=PodInitializing i2=PodInitializing a=PodInitializing b=PodInitializing")
		r.advance(time.Minute)
		r.wantOrder("0s sandbox p", "0s start i1", "3s exit i1 0", "3s start s", "3s start i2", "7s exit i2 0", "7s start a", "7s start b")
		r.wantStatus(pod, "Running i1=exit0 s=ready i2=exit0 a=ready b=ready")
		r.wantEvent("p spec.initContainers{s} Started: Started container s")
		r.wantEvent("p spec.containers{b} Created: Created container: b")
	})
}

func TestSimplePodCostsFewCallsAndStatuses(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.start()
		pod := r.create(newPod("p", always, container("a")))
		r.advance(relistPeriod - second)
		// Before the sandbox, after it, and after the container.
		if observations, statuses := r.calls["observe"], len(r.history(pod)); observations != 3 || statuses != 1 {
			t.Errorf("%d observations and %d statuses, want 3 and 1", observations, statuses)
		}
	})
}

func TestSlowStartShowsAsPendingAfterASecond(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.before = func(ctx context.Context, call string, _ types.UID) error {
			if call == "run sandbox" {
				return pause(ctx, 5*second)
			}
			return nil
		}
		r.start()
		pod := r.create(newPod("p", always, container("a")))
		r.advance(second)
		r.wantStatus(pod, "Pending a=ContainerCreating")
		if age := time.Since(r.status(pod).StartTime.Time); age != second {
			t.Errorf("the start time is %v ago", age)
		}
	})
}

func TestRestartPolicies(t *testing.T) {
	rule := func(op v1.ContainerRestartRuleOnExitCodesOperator, codes ...int32) func(*v1.Container) {
		return func(c *v1.Container) {
			c.RestartPolicy = new(v1.ContainerRestartPolicyNever)
			c.RestartPolicyRules = []v1.ContainerRestartRule{{
				Action: v1.ContainerRestartRuleActionRestart, ExitCodes: &v1.ContainerRestartRuleOnExitCodes{Operator: op, Values: codes},
			}}
		}
	}
	own := func(p v1.ContainerRestartPolicy) func(*v1.Container) {
		return func(c *v1.Container) { c.RestartPolicy = &p }
	}
	for i, test := range []struct {
		policy v1.RestartPolicy
		c      v1.Container
		code   int32
		want   string
	}{
		{always, container("a"), 0, "Running a=ready#1"},
		{onFailure, container("a"), 0, "Succeeded a=exit0"},
		{onFailure, container("a"), 1, "Running a=ready#1"},
		{never, container("a"), 0, "Succeeded a=exit0"},
		{never, container("a"), 1, "Failed a=exit1"},
		{always, container("a", own(v1.ContainerRestartPolicyNever)), 1, "Failed a=exit1"},
		{never, container("a", own(v1.ContainerRestartPolicyOnFailure)), 1, "Running a=ready#1"},
		{never, container("a", rule(v1.ContainerRestartRuleOnExitCodesOpIn, 42)), 42, "Running a=ready#1"},
		{always, container("a", rule(v1.ContainerRestartRuleOnExitCodesOpIn, 42)), 1, "Failed a=exit1"},
		{never, container("a", rule(v1.ContainerRestartRuleOnExitCodesOpNotIn, 42)), 0, "Running a=ready#1"},
		{never, container("a", rule(v1.ContainerRestartRuleOnExitCodesOpNotIn, 42)), 42, "Failed a=exit42"},
	} {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			withRig(t, func(_ *testing.T, r *rig) {
				r.start()
				pod := r.create(newPod("p", test.policy, test.c))
				r.crash(pod, "a", test.code)
				r.advance(time.Minute)
				r.wantStatus(pod, test.want)
			})
		})
	}
}

// restartGaps are the waits between each exit in the timeline and the next start.
func restartGaps(t *testing.T, timeline []string) (gaps []time.Duration) {
	var exited time.Duration
	for _, line := range timeline {
		words := strings.Fields(line)
		at, err := time.ParseDuration(words[0])
		if err != nil {
			t.Fatal(err)
		}
		if words[1] == "exit" {
			exited = at
		} else if words[1] == "start" && exited > 0 {
			gaps = append(gaps, (at-exited)/second)
		}
	}
	return gaps
}

func TestCrashBackOff(t *testing.T) {
	for name, test := range map[string]struct {
		runFor, limit time.Duration
		want          []time.Duration // in seconds
	}{
		"doubles up to 5 minutes": {second, 0, []time.Duration{0, 10, 20, 40, 80, 160, 300, 300}},
		"a low cap":               {second, 4 * second, []time.Duration{0, 4, 4, 4}},
		"a long run resets it":    {11 * time.Minute, 0, []time.Duration{0, 0, 0}},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				r.programs["a"] = program{runFor: test.runFor, code: 1}
				r.options.CrashBackOff.Max = test.limit
				r.start()
				pod := r.create(newPod("p", always, container("a")))
				r.advance(time.Hour)
				if got := restartGaps(t, r.takeTimeline()); !slices.Equal(got[:len(test.want)], test.want) {
					t.Errorf("gaps are %d, want %d first", got, test.want)
				}
				if kept := len(r.pods[pod.UID].containers); kept != 2 {
					t.Errorf("the runtime keeps %d instances, want 2", kept)
				}
			})
		})
	}
}

func TestNewImageEndsBackOff(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.programs["a"] = program{runFor: second, code: 1}
		r.start()
		pod := r.create(newPod("p", always, container("a")))
		r.advance(3 * second)
		r.wantStatus(pod, "Running a=CrashLoopBackOff#1")
		if got, want := r.status(pod).ContainerStatuses[0].State.Waiting.Message, "back-off 10s restarting failed container=a pod=p_ns(p)"; got != want {
			t.Errorf("message is %q, want %q", got, want)
		}
		r.wantEvent("p spec.containers{a} BackOff: Back-off restarting failed container a in pod p_ns(p)")
		r.edit(pod, func(pod *v1.Pod) { pod.Spec.Containers[0].Image = "fixed" })
		r.wantStatus(pod, "Running a=ready#2")
	})
}

func TestNewImageReplacesContainerUnderAnyPolicy(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.start()
		pod := r.create(newPod("p", never, container("a", preStop(command("sleep", "1s"))), container("b")))
		r.takeTimeline()
		r.edit(pod, func(pod *v1.Pod) { pod.Spec.Containers[0].Image = "next" })
		r.advance(time.Minute)
		r.wantOrder("0s exec sleep 1s", "1s signal a, grace 29s", "1s exit a 0", "1s start a")
		r.wantStatus(pod, "Running a=ready#1 b=ready")
		r.wantEvent("p spec.containers{a} Killing: Container a definition changed, will be restarted")
	})
}

func TestFailedInitContainer(t *testing.T) {
	for policy, want := range map[v1.RestartPolicy]string{
		never:  "Failed s=exit0 i=exit3 a=PodInitializing",
		always: "Pending s=ready i=CrashLoopBackOff#1 a=PodInitializing",
	} {
		withRig(t, func(_ *testing.T, r *rig) {
			r.programs["i"] = program{runFor: second, code: 3}
			r.start()
			pod := r.create(withInit(newPod("p", policy, container("a")), container("s", sidecar), container("i")))
			r.advance(5 * second)
			r.wantStatus(pod, want)
		})
	}
}

func TestSidecarMustStartButNeedNotBeReady(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.programs["i"] = program{runFor: time.Minute}
		r.setUnwell("started", true)
		r.setUnwell("ready", true)
		r.start()
		pod := r.create(withInit(newPod("p", never, container("a")), container("s", sidecar, func(c *v1.Container) {
			c.StartupProbe, c.ReadinessProbe = probe("started", 100), probe("ready", 1)
		}), container("i")))
		r.advance(10 * second)
		r.wantStatus(pod, "Pending s=running i=PodInitializing a=PodInitializing")
		r.setUnwell("started", false)
		r.advance(2 * second)
		r.wantStatus(pod, "Pending s=running i=running a=PodInitializing")

		// It restarts whatever the pod's policy, and runs no init container again.
		r.takeTimeline()
		r.crash(pod, "s", 0)
		r.wantOrder("0s exit s 0", "0s start s")
	})
}

func TestPostStartHoldsBackTheRest(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.start()
		pod := r.create(newPod("p", always, container("a"), container("b", postStart(command("sleep", "50s"))), container("c")))
		r.advance(40 * second)
		r.wantStatus(pod, "Pending a=ready b=ContainerCreating c=ContainerCreating")
		r.crash(pod, "a", 1) // A restart does not wait.
		r.advance(time.Minute)
		r.wantOrder("0s sandbox p", "0s start a", "0s start b", "0s exec sleep 50s", "40s exit a 1", "40s start a", "50s start c")
		r.wantStatus(pod, "Running a=ready#1 b=ready c=ready")
	})
}

func TestFailedPostStartStopsContainer(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.programs["a"] = program{stopDelay: time.Hour}
		r.setUnwell("hook", true)
		r.start()
		pod := r.create(newPod("p", never, container("a", postStart(command("check", "hook")))))
		r.advance(time.Minute)
		r.wantOrder("0s sandbox p", "0s start a", "0s signal a, grace 30s", "30s exit a 137", "30s unsandbox p")
		r.wantStatus(pod, "Failed a=exit137")
		r.wantEvent("p spec.containers{a} FailedPostStartHook: PostStartHook failed")
		for _, s := range r.history(pod) {
			if s.ContainerStatuses[0].Ready {
				t.Errorf("it was ready: %s", summary(s))
			}
		}
	})
}

func TestProgramThatCannotRun(t *testing.T) {
	for policy, want := range map[v1.RestartPolicy]string{never: "Failed a=exit128", always: "Running a=CrashLoopBackOff#1"} {
		withRig(t, func(_ *testing.T, r *rig) {
			r.programs["a"] = program{startError: true}
			r.start()
			pod := r.create(newPod("p", policy, container("a")))
			r.advance(5 * second)
			r.wantStatus(pod, want)
			r.wantEvent("p spec.containers{a} Failed: Error: no such file")
		})
	}
}

func TestFailedStartIsReportedThoughItsExitIsSeenFirst(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.programs["a"] = program{startError: true}
		r.after = func(call string) error {
			if call == "start" {
				time.Sleep(time.Second)
			}
			return nil
		}
		r.start()
		pod := r.create(newPod("p", never, container("a")))
		r.advance(time.Minute)
		r.wantStatus(pod, "Failed a=exit128")
		r.wantEvent("p spec.containers{a} Failed: Error: no such file")
	})
}

// kubernetes#123087
func TestPassBetweenCreateAndStartMakesNoSecondContainer(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.before = func(ctx context.Context, call string, _ types.UID) error {
			if call == "start" {
				return pause(ctx, 5*second)
			}
			return nil
		}
		r.start()
		pod := r.create(newPod("p", never, container("a")))
		r.tamper(pod, func(*simPod) {})
		r.advance(time.Minute)
		r.wantStatus(pod, "Running a=ready")
		if r.calls["create"] != 1 || r.calls["remove"] != 0 {
			t.Errorf("calls: %v", r.calls)
		}
	})
}

func TestAbandonedStartCountsAsNoRestart(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		var failures atomic.Int32
		r.before = func(_ context.Context, call string, _ types.UID) error {
			if call == "start" && failures.Add(1) == 1 {
				return errors.New("the runtime is away")
			}
			return nil
		}
		r.start()
		pod := r.create(newPod("p", onFailure, container("a")))
		r.advance(second)
		r.wantStatus(pod, "Running a=ready")
		if r.calls["create"] != 2 || len(r.pods[pod.UID].containers) != 1 {
			t.Errorf("calls %v left %v", r.calls, r.pods[pod.UID].containers)
		}
	})
}

func TestEphemeralContainerRunsOnce(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.programs["debug"] = program{runFor: second, code: 1}
		r.start()
		pod := r.create(withInit(newPod("p", always, container("a")), container("stuck")))
		r.takeTimeline()
		r.edit(pod, func(pod *v1.Pod) {
			pod.Spec.EphemeralContainers = []v1.EphemeralContainer{{
				EphemeralContainerCommon: v1.EphemeralContainerCommon(container("debug")), TargetContainerName: "stuck",
			}}
		})
		r.advance(time.Minute)
		r.wantOrder("0s target stuck", "0s start debug", "1s exit debug 1")
		r.wantStatus(pod, "Pending stuck=running a=PodInitializing debug=exit1")
		r.wantEvent("p spec.ephemeralContainers{debug} Started: Started container debug")
	})
}

func TestSandboxLoss(t *testing.T) {
	newLostPod := func(r *rig, policy v1.RestartPolicy) *v1.Pod {
		r.programs["i"], r.programs["done"] = program{runFor: second}, program{runFor: second}
		r.start()
		pod := r.create(withInit(newPod("p", policy, container("a"), container("done")), container("s", sidecar), container("i")))
		r.advance(5 * second)
		r.takeTimeline()
		r.killSandbox(pod)
		r.advance(5 * second)
		return pod
	}
	stopping := []string{"0s signal a, grace 30s", "0s exit a 0", "0s signal s, grace 30s", "0s exit s 0", "0s unsandbox p"}
	withRig(t, func(_ *testing.T, r *rig) {
		pod := newLostPod(r, onFailure)
		r.wantOrder(append(stopping, "0s sandbox p", "0s start s", "0s start i", "1s exit i 0", "1s start a")...)
		r.wantStatus(pod, "Running s=ready#1 i=exit0#1 a=ready#1 done=exit0")
		r.wantEvent("p  SandboxChanged: Pod sandbox changed, it will be killed and re-created.")
	})
	withRig(t, func(_ *testing.T, r *rig) {
		pod := newLostPod(r, never)
		r.wantOrder(stopping...)
		r.wantStatus(pod, "Succeeded s=exit0 i=exit0 a=exit0 done=exit0")
	})
}

func TestContainerInUnknownStateIsStopped(t *testing.T) {
	for policy, want := range map[v1.RestartPolicy]string{onFailure: "Running a=ready#1", never: "Failed a=exit137"} {
		withRig(t, func(_ *testing.T, r *rig) {
			r.start()
			pod := r.create(newPod("p", policy, container("a")))
			r.tamperWith(pod, "a", func(_ *simPod, c *nodekit.ContainerState) { c.Phase = nodekit.ContainerUnknown })
			r.advance(second)
			r.wantStatus(pod, want)
		})
	}
}

func TestVanishedContainers(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.programs["i"], r.programs["done"] = program{runFor: second}, program{runFor: second}
		r.start()
		pod := r.create(withInit(newPod("p", onFailure, container("a"), container("b"), container("done")), container("i")))
		r.advance(5 * second)
		r.takeTimeline()
		r.vanish(pod, "i")
		r.vanish(pod, "done")
		r.advance(second)
		r.vanish(pod, "a")
		r.advance(time.Minute)
		r.wantOrder("1s exit a 137", "1s start a")
		r.wantStatus(pod, "Running i=exit0 a=ready#1 b=ready done=exit0")
	})
}

func TestImageChangeWhereNothingRestarts(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.programs["done"] = program{runFor: second}
		r.start()
		pod := r.create(newPod("p", never, container("a"), container("done")))
		r.advance(5 * second)
		r.edit(pod, func(pod *v1.Pod) { pod.Spec.Containers[0].Image, pod.Spec.Containers[1].Image = "new", "new" })
		r.advance(time.Minute)
		r.wantStatus(pod, "Running a=ready#1 done=exit0")
		r.crash(pod, "a", 0)
		r.advance(time.Minute)
		r.wantStatus(pod, "Succeeded a=exit0#1 done=exit0")
	})
}

func TestFailedLivenessRestartsEvenACleanExit(t *testing.T) {
	for policy, want := range map[v1.RestartPolicy]string{onFailure: "Running a=ready#1", never: "Succeeded a=exit0"} {
		withRig(t, func(t *testing.T, r *rig) {
			r.programs["a"] = program{stopDelay: 4 * second}
			r.start()
			pod := r.create(newPod("p", policy, container("a", func(c *v1.Container) {
				c.LivenessProbe = probe("alive", 1)
				c.LivenessProbe.TerminationGracePeriodSeconds = new(int64(7))
			})))
			r.setUnwell("alive", true)
			r.advance(3 * second)
			r.setUnwell("alive", false)
			r.advance(time.Minute)
			r.wantStatus(pod, want)
			r.wantEvent("p spec.containers{a} Killing: Container a failed liveness probe, will be restarted")
			if timeline := strings.Join(r.takeTimeline(), "\n"); !strings.Contains(timeline, "signal a, grace 7s") {
				t.Errorf("the probe's grace period was not used:\n%s", timeline)
			}
		})
	}
}

func TestOnlyHostNetworkPodsStartWithoutNetwork(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		var ready atomic.Bool
		r.options.NetworkReady = func() error {
			if !ready.Load() {
				return errors.New("no CNI")
			}
			return nil
		}
		r.start()
		host := newPod("host", always, container("h"))
		host.Spec.HostNetwork = true
		r.create(host)
		r.create(newPod("p", always, container("a")))
		r.advance(time.Minute)
		r.wantEvent("p  NetworkNotReady: network is not ready: no CNI")
		ready.Store(true)
		r.control.WakeAll()
		r.wantOrder("0s sandbox host", "0s start h", "1m0s sandbox p", "1m0s start a")
	})
}

// kubernetes#94829
func TestHungPodHoldsUpNoOther(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.before = func(ctx context.Context, _ string, uid types.UID) error {
			if uid == "hung" {
				<-ctx.Done()
			}
			return nil
		}
		r.start()
		r.create(newPod("hung", always, container("h")))
		r.wantStatus(r.create(newPod("p", always, container("a"))), "Running a=ready")
	})
}

func TestLostReadinessDoesNotWaitForAStart(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.programs["i"] = program{runFor: second}
		r.start()
		pod := r.create(withInit(newPod("p", always, container("a")), container("i")))
		r.advance(5 * second)
		r.wantStatus(pod, "Running i=exit0 a=ready")

		// The node reboots, and the pod's volumes take their time.
		r.stop()
		r.locked(func() { delete(r.pods, pod.UID) })
		r.options.Hooks = []nodekit.Hook{&spy{rig: r, fail: func(ctx context.Context, step string) error {
			if strings.HasPrefix(step, "prepare") {
				return pause(ctx, 5*second)
			}
			return nil
		}}}
		r.start()
		r.wantStatus(pod, "Running i=exit0 a=exit137")
	})
}
