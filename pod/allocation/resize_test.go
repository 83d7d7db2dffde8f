package allocation_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
)

type update = *runtimeapi.UpdateContainerResourcesRequest

func (r *rig) stateFile() string { return filepath.Join(r.opts.RootDir, "nodekit", "allocations.json") }

func TestOrderOfWrites(t *testing.T) {
	withRig(t, func(r *rig) {
		r.create(newPod("p", "cpu=2 memory=100Mi", "cpu=1 memory=200Mi", "cpu=1m"))
		r.resize("p", "cpu=1 memory=300Mi", "cpu=2 memory=50Mi")
		if got, want := r.takeWrites(), "grow-memory b=50 a=300 shrink-memory grow-cpu a=1024 b=2048 shrink-cpu"; got != want {
			r.Errorf("wrote %q, want %q", got, want)
		}
		r.want("p", "Running 1/1/300Mi#0 2/2/50Mi#0 1m/1m/0#0")
		r.start()
		if got := r.takeWrites(); got != "" {
			r.Errorf("a restart wrote %q", got)
		}
	})
}

func TestRuntimeIsToldTheSandboxSize(t *testing.T) {
	for _, test := range []struct {
		answer       error
		policy       v1.ResourceResizeRestartPolicy
		writes, want string
	}{
		{nil, v1.NotRequired, "grow-memory a=300 shrink-memory grow-cpu a=1024 shrink-cpu sandbox=500+1", "#0"},
		{errors.New("broken"), v1.NotRequired, "grow-memory a=300 shrink-memory grow-cpu a=1024 shrink-cpu sandbox=500+1", "#0"},
		{nil, v1.RestartContainer, "grow-memory shrink-memory grow-cpu shrink-cpu sandbox=500+1", "#1"},
	} {
		withRig(t, func(r *rig) {
			critest.Before(r.cri, func(_ context.Context, u *runtimeapi.UpdatePodSandboxResourcesRequest) error {
				r.note("sandbox=%d+%d", u.Resources.MemoryLimitInBytes>>20, u.Overhead.MemoryLimitInBytes>>20)
				return test.answer
			})
			pod := newPod("p", "cpu=1 memory=100Mi", "cpu=1 memory=200Mi")
			pod.Spec.RestartPolicy = v1.RestartPolicyAlways
			pod.Spec.Containers[0].ResizePolicy = []v1.ContainerResizePolicy{{ResourceName: v1.ResourceMemory, RestartPolicy: test.policy}}
			r.create(pod)
			r.resize("p", "cpu=1 memory=300Mi")
			advance(time.Minute)
			if got := r.takeWrites(); got != test.writes {
				r.Errorf("%v, %s: wrote %q, want %q", test.answer, test.policy, got, test.writes)
			}
			r.want("p", "Running 1/1/300Mi"+test.want+" 1/1/200Mi#0")
		})
	}
}

func TestDeferredResizesGoInOrderWhenRoomAppears(t *testing.T) {
	withRig(t, func(r *rig) {
		urgent := newPod("urgent", "cpu=1")
		urgent.Spec.Priority = new(int32(1))
		r.create(newPod("early", "cpu=1"), urgent, newPod("late", "cpu=1"), newPod("leaving", "cpu=1"))
		for _, pod := range []*v1.Pod{newPod("early"), newPod("late"), urgent} {
			r.resize(pod.UID, "cpu=1500m")
			advance(time.Minute)
		}
		r.want("early", "Running Pending Deferred 1/1/0#0")
		before := r.pods.Get("late").Status
		r.start()
		if diff := cmp.Diff(before, r.pods.Get("late").Status); diff != "" {
			r.Errorf("a restart changed the status:\n%s", diff)
		}
		r.pods.Remove("leaving")
		advance(0)
		r.want("urgent", "Running 1500m/1500m/0#0")
		r.want("early", "Running 1500m/1500m/0#0")
		r.want("late", "Running Pending Deferred 1/1/0#0")
		r.resize("urgent", "cpu=1")
		r.want("late", "Running 1500m/1500m/0#0")
	})
}

func TestInfeasible(t *testing.T) {
	withRig(t, func(r *rig) {
		r.create(newPod("p", "cpu=1"))
		r.resize("p", "cpu=5")
		r.want("p", "Running Pending Infeasible 1/1/0#0")
		r.create(newPod("rest", "cpu=3"))
		r.want("rest", "Running 3/3/0#0")
		r.resize("p", "cpu=1")
		r.want("p", "Running 1/1/0#0")

		r.noResize = true
		r.start()
		r.resize("p", "cpu=500m")
		r.want("p", "Running Pending Infeasible 1/1/0#0")
		r.noResize = false
		r.start()
		r.want("p", "Running 500m/500m/0#0")
	})
}

func TestOnlyItsPolicyRestartsAContainer(t *testing.T) {
	withRig(t, func(r *rig) {
		pod := newPod("p", "cpu=1 memory=200Mi", "cpu=1 memory=200Mi")
		pod.Spec.RestartPolicy = v1.RestartPolicyOnFailure
		pod.Spec.Containers[0].ResizePolicy = []v1.ContainerResizePolicy{{ResourceName: v1.ResourceMemory, RestartPolicy: v1.RestartContainer}}
		r.create(pod)
		r.resize("p", "cpu=2 memory=200Mi")
		r.want("p", "Running 2/2/200Mi#0 1/1/200Mi#0")
		r.resize("p", "cpu=2 memory=100Mi", "cpu=1 memory=100Mi")
		r.want("p", "Running 2/2/100Mi#1 1/1/100Mi#0")
		r.must(os.Remove(r.stateFile()))
		r.start()
		r.want("p", "Running 2/2/100Mi#1 1/1/100Mi#0")
	})
}

func TestMemoryLimitWaitsForUsageToFall(t *testing.T) {
	withRig(t, func(r *rig) {
		r.create(newPod("p", "memory=200Mi"))
		r.usage.Store(100 << 20)
		r.resize("p", "memory=100Mi")
		advance(time.Minute)
		r.want("p", "Running InProgress Error 0/0/200Mi#0")
		r.usage.Store(99 << 20)
		advance(8 * time.Second)
		r.want("p", "Running 0/0/100Mi#0")
	})
}

func TestResizeEndsACrashBackOff(t *testing.T) {
	withRig(t, func(r *rig) {
		r.cri.SetBehavior(func(_ *runtimeapi.PodSandboxConfig, c *runtimeapi.ContainerConfig) critest.Behavior {
			if c.Linux.Resources.MemoryLimitInBytes < 200<<20 {
				return critest.Behavior{Exit: &critest.Exit{Code: 137, Reason: "OOMKilled"}}
			}
			return critest.Behavior{}
		})
		pod := newPod("p", "memory=100Mi")
		pod.Spec.RestartPolicy = v1.RestartPolicyAlways
		r.create(pod)
		r.resize("p", "memory=200Mi")
		r.want("p", "Running 0/0/200Mi#2")
	})
}

func TestResizeThatCannotBeSavedWaits(t *testing.T) {
	withRig(t, func(r *rig) {
		r.create(newPod("p", "cpu=1"))
		obstacle := filepath.Join(filepath.Dir(r.stateFile()), ".allocations.json.new")
		r.must(os.MkdirAll(obstacle, 0o700))
		r.resize("p", "cpu=2")
		r.want("p", "Running Pending Deferred 1/1/0#0")
		r.must(os.Remove(obstacle))
		advance(5 * time.Second)
		r.want("p", "Running 2/2/0#0")
	})
}

// Updates are slow, fail or lose their replies, and the agent restarts with or without its file.
func TestEndsAtTheLastDesired(t *testing.T) {
	for seed := range uint64(40) {
		withRig(t, func(r *rig) {
			dice := rand.New(rand.NewPCG(seed, 0))
			var fault atomic.Int32
			failsOn := func(n int32) func(context.Context, update) error {
				return func(context.Context, update) error {
					if time.Sleep(100 * time.Millisecond); fault.Load() == n {
						return errors.New("lost")
					}
					return nil
				}
			}
			critest.Before(r.cri, failsOn(1))
			critest.After(r.cri, failsOn(2))
			r.create(newPod("p", "cpu=1 memory=100Mi"))
			size := 1
			for range 6 {
				size = 1 + dice.IntN(2)
				fault.Store(dice.Int32N(4))
				restart := dice.IntN(4)
				if restart == 0 {
					r.stop()
				}
				r.resize("p", fmt.Sprintf("cpu=%d memory=%d00Mi", size, size))
				advance(time.Duration(dice.IntN(500)) * time.Millisecond)
				if restart <= 1 {
					if r.stop(); dice.IntN(3) == 0 {
						_ = os.Truncate(r.stateFile(), 9)
					}
					advance(time.Second)
					r.start()
				}
			}
			fault.Store(0)
			advance(time.Minute)
			r.want("p", fmt.Sprintf("Running %d/%d/%d00Mi#0", size, size, size))
			if got := r.cri.Containers()[0].Status.Resources.Linux; got.CpuShares != int64(size)*1024 || got.MemoryLimitInBytes != int64(size)*100<<20 {
				r.Errorf("seed %d: the runtime has %v, want size %d", seed, got, size)
			}
		})
	}
}

func TestDeferredResizeGetsWhatPreemptionLeaves(t *testing.T) {
	withRig(t, func(r *rig) {
		r.create(newPod("small", "cpu=1"), newPod("large", "cpu=3"))
		r.resize("small", "cpu=2")
		r.pods.Put(nodekit.SourceFile, newPod("critical", "cpu=2"))
		advance(time.Minute)
		r.want("critical", "Running 2/2/0#0")
		r.want("small", "Running 2/2/0#0")
	})
}

func TestRoomIsKeptForACriticalPodOnlyWhileItWaits(t *testing.T) {
	for withdrawn, want := range map[bool]string{false: "Running Pending Deferred 1/1/0#0", true: "Running 2/2/0#0"} {
		withRig(t, func(r *rig) {
			r.cri.SetBehavior(func(*runtimeapi.PodSandboxConfig, *runtimeapi.ContainerConfig) critest.Behavior {
				return critest.Behavior{StopDelay: 20 * time.Second}
			})
			r.create(newPod("small", "cpu=1"), newPod("large", "cpu=3"))
			r.resize("small", "cpu=2")
			r.pods.Put(nodekit.SourceFile, newPod("critical", "cpu=3"))
			if advance(time.Second); withdrawn {
				r.pods.Remove("critical")
			}
			advance(time.Minute)
			r.want("small", want)
		})
	}
}

func TestResizeThatTradesOneResourceForAnotherMakesRoom(t *testing.T) {
	withRig(t, func(r *rig) {
		r.create(newPod("early", "cpu=1 memory=1Gi"), newPod("trader", "cpu=1 memory=3Gi"))
		r.resize("early", "cpu=1 memory=2Gi")
		advance(time.Minute)
		r.resize("trader", "cpu=2 memory=2Gi")
		r.want("early", "Running 1/1/2Gi#0")
	})
}

func TestGivingUpAHalfDoneResizeKillsNothing(t *testing.T) {
	withRig(t, func(r *rig) {
		r.create(newPod("p", "cpu=1 memory=100Mi"))
		critest.Before(r.cri, func(_ context.Context, u update) error {
			if u.Linux.CpuShares == 2048 {
				return errors.New("refused")
			}
			return nil
		})
		r.resize("p", "cpu=2 memory=300Mi")
		r.usage.Store(250 << 20)
		r.resize("p", "cpu=1 memory=100Mi")
		advance(time.Minute)
		r.want("p", "Running InProgress Error 1/1/300Mi#0")
		r.usage.Store(90 << 20)
		advance(time.Minute)
		r.want("p", "Running 1/1/100Mi#0")

		r.usage.Store(100 << 20) // A full page cache is no reason to keep its CPU from changing.
		r.resize("p", "cpu=3 memory=100Mi")
		r.want("p", "Running 3/3/100Mi#0")
	})
}

func TestResizeBeforeTheFirstStatusIsApplied(t *testing.T) {
	withRig(t, func(r *rig) {
		r.create(newPod("p", "cpu=1"))
		r.stop()
		r.pods.SetStatus("p", &v1.PodStatus{Phase: v1.PodPending})
		r.resize("p", "cpu=2")
		r.start()
		r.want("p", "Running 2/2/0#0")
	})
}

// setShares changes the first container behind the agent's back, and lets the status show it.
func (r *rig) setShares(shares int64) {
	_, err := r.cri.Client().RuntimeService().UpdateContainerResources(r.Context(), &runtimeapi.UpdateContainerResourcesRequest{
		ContainerId: r.cri.Containers()[0].Status.Id, Linux: &runtimeapi.LinuxContainerResources{CpuShares: shares},
	})
	r.must(err)
	r.start()
}

func TestWhatAPluginChangedIsNoResize(t *testing.T) {
	withRig(t, func(r *rig) {
		pod := newPod("p", "cpu=1")
		pod.Spec.Containers[0].ResizePolicy = []v1.ContainerResizePolicy{{ResourceName: v1.ResourceCPU, RestartPolicy: v1.RestartContainer}}
		r.create(pod)
		r.setShares(512)
		r.stop()
		r.resize("p") // A new generation, as a toleration would make.
		r.start()
		r.want("p", "Running 1/500m/0#0")
	})
}
