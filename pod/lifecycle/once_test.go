package lifecycle_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

func (r *rig) wantRuns(name string, want int) {
	r.t.Helper()
	var got int
	r.locked(func() { got = r.runs[name] })
	if got != want {
		r.t.Fatalf("%s ran %d times, want %d", name, got, want)
	}
}

func (r *rig) truncateCheckpoints() {
	for _, path := range r.checkpointFiles() {
		if err := os.Truncate(path, 5); err != nil {
			r.t.Fatal(err)
		}
	}
}

// slowly has each call of a kind take that long before it has its effect.
func slowly(kind string, d time.Duration) func(context.Context, string, types.UID) error {
	return func(ctx context.Context, call string, _ types.UID) error {
		if call == kind {
			return pause(ctx, d)
		}
		return nil
	}
}

// In each case the container runs, and neither the runtime nor the API server can tell.
func TestJobThatLeftNoTraceIsNotRunAgain(t *testing.T) {
	for name, lose := range map[string]func(*rig, *v1.Pod){
		"the runtime shows it as created": func(r *rig, pod *v1.Pod) { r.loseExit(pod, "a") },
		"the container is removed":        func(r *rig, pod *v1.Pod) { r.vanish(pod, "a") },
		"the runtime loses everything":    func(r *rig, _ *v1.Pod) { r.locked(func() { clear(r.pods) }) },
		"the checkpoint is damaged too": func(r *rig, pod *v1.Pod) {
			r.loseExit(pod, "a")
			r.truncateCheckpoints()
		},
		"there are no checkpoints": func(r *rig, pod *v1.Pod) {
			r.loseExit(pod, "a")
			r.options.RootDir = ""
		},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(_ *testing.T, r *rig) {
				r.setAPIAway(true)
				r.start()
				pod := r.create(newPod("p", never, container("a")))
				r.kill()
				lose(r, pod)
				r.setAPIAway(false)
				r.start()
				r.advance(time.Minute)
				r.wantRuns("a", 1)
				r.wantStatus(pod, "Failed a=exit137")
				r.delete(pod, 0)
				r.wantGone(pod)
			})
		})
	}
}

func TestStartThatFailsUnderNeverIsNotRepeated(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.before = func(_ context.Context, call string, _ types.UID) error {
			if call == "start" {
				return context.DeadlineExceeded
			}
			return nil
		}
		r.start()
		pod := r.create(newPod("p", never, container("a")))
		r.advance(time.Minute)
		r.wantStatus(pod, "Failed a=exit137")
		if r.calls["create"] != 1 {
			t.Errorf("calls: %v", r.calls)
		}
	})
}

func TestJobThatWasOnlyCreatedRunsAfterAKill(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.options.Hooks = []nodekit.Hook{&spy{rig: r, fail: failing("before", errors.New("not yet"))}}
		r.before = func(_ context.Context, call string, _ types.UID) error {
			if call == "remove" {
				return errors.New("busy")
			}
			return nil
		}
		r.start()
		pod := r.create(newPod("p", never, container("a")))
		r.kill()
		r.options.Hooks, r.before = nil, slowly("", 0)
		r.start()
		r.advance(time.Minute)
		r.wantStatus(pod, "Running a=ready")
	})
}

func TestShutdownFailsNoJob(t *testing.T) {
	for _, call := range []string{"create", "start"} {
		for _, checkpoints := range []bool{true, false} {
			withRig(t, func(_ *testing.T, r *rig) {
				if !checkpoints {
					r.options.RootDir = ""
				}
				r.programs["a"] = program{runFor: second}
				r.before = slowly(call, map[string]time.Duration{"create": 2 * second, "start": 40 * second}[call])
				r.start()
				pod := r.create(newPod("p", never, container("a")))
				r.start()
				r.advance(time.Minute)
				r.wantRuns("a", 1)
				r.wantStatus(pod, "Succeeded a=exit0")
			})
		}
	}
}

func TestDrainWaitsForStartsAndAllowsNoMore(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.before = slowly("start", 20*second)
		r.start()
		r.create(newPod("p", never, container("a"), container("b")))
		began := time.Now()
		r.manager.Drain(t.Context())
		if took := time.Since(began); took != 20*second {
			t.Errorf("Drain took %v", took)
		}
		r.advance(time.Minute)
		r.wantRuns("a", 1)
		r.wantRuns("b", 0)
	})
}

func TestJobWaitsWhileItsStartCannotBeRecorded(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.start()
		obstacle := filepath.Join(r.options.RootDir, "nodekit")
		if err := os.WriteFile(obstacle, nil, 0o600); err != nil {
			t.Fatal(err)
		}
		job := r.create(newPod("job", never, container("a")))
		service := r.create(newPod("service", always, container("b", postStart(command("sleep", "1s")))))
		r.advance(time.Minute)
		r.wantRuns("a", 0)
		r.wantStatus(service, "Running b=ready")
		if err := os.Remove(obstacle); err != nil {
			t.Fatal(err)
		}
		r.advance(time.Minute)
		r.wantStatus(job, "Running a=ready")
	})
}

func TestRemovedInitContainerIsNotRunAgain(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		var pulled atomic.Bool
		r.options.Hooks = []nodekit.Hook{&spy{rig: r, fail: func(ctx context.Context, step string) error {
			if pulled.Load() {
				return nil
			}
			return failing("container a ", errors.New("no image"))(ctx, step)
		}}}
		r.programs["i"] = program{runFor: second}
		r.start()
		pod := r.create(withInit(newPod("p", never, container("a")), container("i")))
		r.advance(5 * second)
		r.vanish(pod, "i")
		r.advance(time.Minute)
		pulled.Store(true)
		r.advance(time.Minute)
		r.wantRuns("i", 1)
		r.wantStatus(pod, "Running i=exit0 a=ready")
	})
}

func TestNewSandboxDoesNotRepeatAnInitContainerUnderNever(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.programs["i"] = program{runFor: second}
		r.start()
		restarts := func(c *v1.Container) { c.RestartPolicy = new(v1.ContainerRestartPolicyOnFailure) }
		pod := r.create(withInit(newPod("p", never, container("a", restarts)), container("i")))
		r.advance(5 * second)
		r.killSandbox(pod)
		r.advance(time.Minute)
		r.wantRuns("i", 1)
	})
}

func TestNewImageDoesNotReviveAJobThatFinishedUnseen(t *testing.T) {
	for _, policy := range []v1.RestartPolicy{never, onFailure} {
		withRig(t, func(_ *testing.T, r *rig) {
			r.start()
			pod := r.create(newPod("p", policy, container("a")))
			r.kill()
			r.crash(pod, "a", 0)
			r.edit(pod, func(pod *v1.Pod) { pod.Spec.Containers[0].Image = "next" })
			r.start()
			r.advance(time.Minute)
			r.wantStatus(pod, "Succeeded a=exit0")
		})
	}
}

// TestNoJobRunsTwice has the runtime fail, lose exits and forget containers, while
// the API server misses statuses and the agent is killed.
func TestNoJobRunsTwice(t *testing.T) {
	for seed := range *seeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				d := &dice{source: rand.New(rand.NewPCG(seed, 1))}
				misbehave(r, d)
				r.start()
				pod := randomPod(r, d)
				pod.Spec.RestartPolicy = never
				r.setAPIAway(d.roll(2) == 0)
				r.create(pod)
				for range d.roll(20) {
					r.advance(d.upTo(pick(d, second, second, 10*second)))
					disturbJob(r, d, pod)
				}
				r.setAPIAway(false)
				r.start()
				r.advance(10 * time.Minute)
				for c := range podspec.All(pod) {
					r.locked(func() {
						if runs := r.runs[c.Name]; runs > 1 && c.Kind != podspec.Sidecar {
							t.Errorf("%s ran %d times", c.Name, runs)
						}
					})
				}
				if phase := r.status(pod).Phase; phase == v1.PodPending {
					t.Errorf("the pod is stuck: %s", summary(r.status(pod)))
				}
			})
		})
	}
}

func disturbJob(r *rig, d *dice, pod *v1.Pod) {
	victim := pick(d, slices.Collect(podspec.All(pod))...).Name
	agentDies := d.roll(2) == 0
	if agentDies {
		r.kill()
	}
	switch d.roll(8) {
	case 0:
		r.loseExit(pod, victim)
	case 1:
		// A runtime forgets only what has stopped for good.
		r.tamperWith(pod, victim, func(p *simPod, c *nodekit.ContainerState) {
			if c.Phase == nodekit.ContainerExited {
				p.containers = slices.DeleteFunc(p.containers, func(c nodekit.ContainerState) bool { return c.Name == victim })
			}
		})
	case 2:
		r.crash(pod, victim, int32(d.roll(2)))
	case 3:
		r.tamperWith(pod, victim, func(_ *simPod, c *nodekit.ContainerState) {
			if c.Phase == nodekit.ContainerRunning {
				c.Phase = nodekit.ContainerUnknown
			}
		})
	case 4:
		if d.roll(3) == 0 {
			r.killSandbox(pod)
		}
	}
	if agentDies {
		r.start()
	}
}
