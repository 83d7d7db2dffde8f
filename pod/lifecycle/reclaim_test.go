package lifecycle_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/lifecycle"
)

// wantReclaimed removes containers, and checks the names of those that the runtime has left.
func (r *rig) wantReclaimed(remove func(context.Context, types.UID) (int, error), pod *v1.Pod, count int, left ...string) {
	r.t.Helper()
	if removed, err := remove(r.t.Context(), pod.UID); removed != count || err != nil {
		r.t.Fatalf("removed %d containers, %v; want %d", removed, err, count)
	}
	r.wantInstances(pod, left...)
}

func (r *rig) wantInstances(pod *v1.Pod, want ...string) {
	r.t.Helper()
	synctest.Wait()
	var got []string
	r.locked(func() {
		for _, c := range r.pods[pod.UID].containers {
			got = append(got, c.Name)
		}
	})
	if slices.Sort(got); !slices.Equal(got, want) {
		r.t.Fatalf("the runtime has %q, want %q", got, want)
	}
}

func TestReclaimedCrashLoopGoesOnUnchanged(t *testing.T) {
	for _, restart := range []bool{false, true} {
		withRig(t, func(t *testing.T, r *rig) {
			r.programs["setup"] = program{runFor: second}
			r.programs["a"] = program{runFor: second, code: 3}
			r.setAPIAway(true)
			r.start()
			pod := r.create(withInit(newPod("p", v1.RestartPolicyAlways, container("a")), container("setup")))
			r.advance(5 * second)
			r.wantStatus(pod, "Running setup=exit0 a=CrashLoopBackOff#1")
			before := containerStatuses(r.status(pod))
			r.takeTimeline()

			r.wantReclaimed(r.control.RemoveFinishedContainers, pod, 2, "a")
			r.wantReclaimed(r.control.RemoveExitedContainers, pod, 1)
			r.wantReclaimed(r.control.RemoveExitedContainers, pod, 0)
			if restart {
				r.kill()
				r.start()
			}
			if diff := cmp.Diff(before, containerStatuses(r.status(pod))); diff != "" {
				t.Errorf("the status changed:\n%s", diff)
			}
			r.advance(8500 * time.Millisecond)
			r.wantTimeline("8s start a")
			r.wantStatus(pod, "Running setup=exit0 a=ready#2")
			if last := r.status(pod).ContainerStatuses[0].LastTerminationState.Terminated; last == nil || last.ExitCode != 3 {
				t.Errorf("the last state is %+v", last)
			}
			r.advance(time.Hour)
			r.wantInstances(pod, "a", "a")
			r.delete(pod, 1)
			r.advance(time.Minute)
			r.wantGone(pod)
		})
	}
}

func TestReclaimedJobNeverRunsAgain(t *testing.T) {
	for _, policy := range []v1.RestartPolicy{v1.RestartPolicyNever, v1.RestartPolicyOnFailure} {
		withRig(t, func(t *testing.T, r *rig) {
			r.programs["setup"] = program{runFor: second}
			r.programs["a"] = program{runFor: second}
			r.programs["b"] = program{runFor: time.Minute}
			r.setAPIAway(true)
			r.start()
			pod := r.create(withInit(newPod("p", policy, container("a"), container("b")), container("setup")))
			r.advance(5 * second)
			r.wantReclaimed(r.control.RemoveFinishedContainers, pod, 2, "b")
			r.kill()
			r.start()
			r.advance(time.Minute)
			r.wantReclaimed(r.control.RemoveFinishedContainers, pod, 1)
			r.kill()
			r.start()
			r.advance(time.Hour)
			r.wantStatus(pod, "Succeeded setup=exit0 a=exit0 b=exit0")
			if diff := cmp.Diff(map[string]int{"setup": 1, "a": 1, "b": 1}, r.runs); diff != "" {
				t.Errorf("runs:\n%s", diff)
			}
		})
	}
}

func TestLastInstanceStaysUntilItsExitIsSafe(t *testing.T) {
	for _, hasRoot := range []bool{true, false} {
		withRig(t, func(t *testing.T, r *rig) {
			root := r.options.RootDir
			if !hasRoot {
				r.options.RootDir = ""
			}
			r.setAPIAway(true)
			r.start()
			pod := r.create(newPod("p", v1.RestartPolicyOnFailure, container("a")))
			// No checkpoint can be saved from now on.
			dir := filepath.Join(root, "nodekit")
			if err := errors.Join(os.RemoveAll(dir), os.WriteFile(dir, nil, 0o600)); err != nil {
				t.Fatal(err)
			}
			r.crash(pod, "a", 1)
			r.advance(second)
			r.crash(pod, "a", 0)
			r.advance(time.Minute)
			if removed, err := r.control.RemoveExitedContainers(t.Context(), pod.UID); removed != 1 || (err != nil) != hasRoot {
				t.Errorf("removed %d containers, %v", removed, err)
			}
			r.wantInstances(pod, "a")

			r.setAPIAway(false)
			r.SetStatus(pod, r.status(pod))
			r.wantReclaimed(r.control.RemoveFinishedContainers, pod, 1)
			r.wantStatus(pod, "Succeeded a=exit0#1")
		})
	}
}

type slowCleaner struct{}

func (slowCleaner) HookName() string { return "slow" }

func (slowCleaner) CleanUpPod(ctx context.Context, _ nodekit.EndArgs) error {
	return pause(ctx, time.Minute)
}

func TestReclaimWaitsForAnEndedPodsVolumes(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.options.Hooks = []nodekit.Hook{slowCleaner{}}
		r.start()
		pod := r.create(newPod("p", v1.RestartPolicyNever, container("a")))
		r.crash(pod, "a", 0)
		synctest.Wait()
		start := time.Now()
		r.wantReclaimed(r.control.RemoveFinishedContainers, pod, 1)
		if waited := time.Since(start); waited != time.Minute {
			t.Errorf("waited %v for a clean-up of a minute", waited)
		}
		r.stop()
		if _, err := r.control.RemoveFinishedContainers(t.Context(), pod.UID); !errors.Is(err, lifecycle.ErrStopped) {
			t.Errorf("after the manager has stopped, got %v", err)
		}
	})
}
