package cpumanager

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/cpuset"

	"github.com/nodekit/nodekit"
)

func sharer() *v1.Pod { return newPod("sharer", "app=500m") }

func TestSharersLeaveBeforeTheOwnerStarts(t *testing.T) {
	inRig(t, func(_ *testing.T, r *rig) {
		r.containers["stranger/app"] = nodekit.CgroupValues{}
		r.build(staticPolicy("0")) // Without Run, only the hooks can move anything.
		r.run(sharer(), newPod("owner", "app=2"))
		r.expect("owner/app 1,5 unlimited", "sharer/app 0,2-4,6-7", "stranger/app 0,2-4,6-7")
	})
}

func TestReleasedCPUsAreSharedAtOnce(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.start(staticPolicy("0"))
		r.run(sharer(), newPod("owner", "app=2"))
		check(t, r.end(r.m, "owner"))
		check(t, r.end(r.m, "never-seen"))
		r.expect("sharer/app 0-7")
		if saved := r.saved(); len(saved.pods) > 0 || saved.shared.String() != "0-7" {
			t.Errorf("saved %v", saved)
		}
	})
}

func TestSharerConfiguredBeforeAnAssignmentIsCorrected(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.build(staticPolicy("0"))
		late := sharer()
		check(t, admit(r.m, late))
		beforeStart := r.create(r.m, late, &late.Spec.Containers[0])
		configured := r.containers["sharer/app"]
		delete(r.containers, "sharer/app") // The runtime is slow to create it.
		r.run(newPod("owner", "app=2"))
		r.containers["sharer/app"] = configured
		check(t, beforeStart())
		r.expect("owner/app 1,5 unlimited", "sharer/app 0,2-4,6-7")
	})
}

func TestOwnerWaitsForASharerThatCannotMove(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.start(staticPolicy("0"))
		r.run(sharer())
		r.change(func() {
			r.beforeUpdate = func(ctx context.Context, id string) error {
				if id == "sharer/app" {
					<-ctx.Done()
				}
				return ctx.Err()
			}
		})
		owner := newPod("owner", "app=2")
		check(t, admit(r.m, owner))

		began := time.Now()
		r.run(newPod("other", "app=500m"))
		if waited := time.Since(began); waited > 0 {
			t.Errorf("a hung container held up a sharer for %v", waited)
		}
		beforeStart := r.create(r.m, owner, &owner.Spec.Containers[0])
		if err := beforeStart(); err == nil || !strings.Contains(err.Error(), "container app of pod sharer") {
			t.Errorf("the owner's start gave %v", err)
		}
		r.change(func() { r.beforeUpdate = nil })
		time.Sleep(time.Minute)
		r.expect("other/app 0,2-4,6-7", "owner/app 1,5 unlimited", "sharer/app 0,2-4,6-7")
		check(t, beforeStart())
	})
}

func TestOwnerWaitsForAnOlderUpdateInFlight(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.start(staticPolicy("0"))
		r.run(sharer(), newPod("first", "app=2"))
		synctest.Wait()
		r.beforeUpdate = func(context.Context, string) error { time.Sleep(time.Second); return nil }
		check(t, r.end(r.m, "first"))
		synctest.Wait() // The sharer is being given CPUs 1 and 5 back.
		r.run(newPod("second", "app=2"))
		for range 5 {
			r.expect("second/app 1,5 unlimited", "sharer/app 0,2-4,6-7")
			time.Sleep(time.Second / 2)
		}
	})
}

func TestOwnerWaitsUntilContainersCanBeListed(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.listErr = errors.New("runtime is away")
		r.start(staticPolicy("0"))
		r.run(sharer())
		if err := r.launch(r.m, newPod("owner", "app=2")); !errors.Is(err, r.listErr) {
			t.Errorf("the owner's start gave %v", err)
		}
	})
}

func TestQuietNodeMakesNoCallsOrWrites(t *testing.T) {
	for name, policy := range map[string]Policy{"none": none{}, "static": staticPolicy("0")} {
		t.Run(name, func(t *testing.T) {
			inRig(t, func(t *testing.T, r *rig) {
				r.start(policy)
				r.run(newPod("owner", "app=2"))
				synctest.Wait()
				r.calls = 0
				_ = os.Remove(r.file)
				r.run(sharer())
				check(t, r.end(r.m, "sharer"))
				time.Sleep(time.Hour)
				if _, err := os.Stat(r.file); r.calls > 0 || err == nil {
					t.Errorf("%d calls to the runtime, and the state file: %v", r.calls, err)
				}
			})
		})
	}
}

// Each pass looks at every container, so one for each pod's news would be quadratic.
func TestPodsThatChangeNothingCauseNoPass(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		pods := []*v1.Pod{sharer(), newPod("owner", "app=2")}
		r.start(staticPolicy("0"))
		r.run(pods...)
		r.start(staticPolicy("0"))
		r.looks = 0
		for _, pod := range pods {
			r.m.RestorePod(t.Context(), nodekit.RestoreArgs{Pod: pod})
			check(t, r.m.UpdatePod(t.Context(), nodekit.PodArgs{Pod: pod}))
		}
		if synctest.Wait(); r.looks > 0 {
			t.Errorf("there were %d passes", r.looks)
		}
	})
}

func TestCrashLoopLeavesNoPileOfInstances(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.start(staticPolicy("0"))
		pod := sharer()
		r.run(pod)
		for i := range 4 * spareInstances {
			id := nodekit.ContainerID{ID: fmt.Sprint("exits-at-once-", i)}
			check(t, r.m.BeforeContainerStart(t.Context(), nodekit.StartArgs{Pod: pod, Container: &pod.Spec.Containers[0], ID: id}))
			time.Sleep(time.Second)
		}
		r.calls = 0
		r.stop() // Or its list might spare the owner the updates.
		r.run(newPod("owner", "app=2"))
		if r.calls > 2*spareInstances {
			t.Errorf("an owner's start made %d calls to move one container", r.calls)
		}
	})
}

func TestNonePolicyConfinesNothing(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.start(must(NewPolicy(PolicyConfig{})))
		pod := newPod("owner", "app=2")
		r.run(pod)
		r.expect("owner/app")
		if r.m.HasExclusiveCPUs(pod) || !r.m.AllocatableCPUs().IsEmpty() {
			t.Error("the policy none has exclusive CPUs")
		}
	})
}

func TestRefusals(t *testing.T) {
	for _, c := range []struct {
		policy     Policy
		containers []string
		want       string
	}{
		{staticPolicy("0"), []string{"a=4", "b=4"},
			"UnexpectedAdmissionError: spec.containers[1] (b) asks for 4 CPUs of its own, but too few are free. Free: 3 CPUs (3-4,7)"},
		{staticPolicy("0", optionStrict), []string{"a=7"},
			"UnexpectedAdmissionError: spec.containers[0] (a) asks for 7 CPUs of its own, but that would leave no CPU for the containers that share. Free: 7 CPUs (1-7)"},
		{staticPolicy("0", optionWholeCores), []string{"init=1", "a=2"},
			"SMTAlignmentError: spec.initContainers[0] (init) asks for 1 CPU of its own, but full-pcpus-only is set, and no choice of wholly free cores has exactly 1 CPU. Free: 2 CPUs (1,5)"},
		{staticPolicy("0-1", optionWholeCores), []string{"a=6"},
			"SMTAlignmentError: spec.containers[0] (a) asks for 6 CPUs of its own, but full-pcpus-only is set, and no choice of wholly free cores has exactly 6 CPUs. Free: 6 CPUs (2-7)"},
		{greedy{staticPolicy("0")}, []string{"a=1"},
			`UnexpectedAdmissionError: spec.containers[0] (a) asks for 1 CPU of its own, but the policy "static" wrongly picked 1 CPU (0). Free: 7 CPUs (1-7)`},
	} {
		inRig(t, func(t *testing.T, r *rig) {
			r.start(c.policy)
			pod := newPod("p", c.containers...)
			refusal, ok := errors.AsType[*nodekit.RefusalError](admit(r.m, pod))
			if !ok || refusal.Reason+": "+refusal.Message != c.want {
				t.Errorf("got %#v\nwant %s", refusal, c.want)
			}
			if r.m.HasExclusiveCPUs(pod) {
				t.Error("a refused pod holds CPUs")
			}
		})
	}
}

// greedy picks a reserved CPU.
type greedy struct{ Policy }

func (greedy) Pick(Request) (cpuset.CPUSet, error) { return set("0"), nil }

func TestInitContainersBorrow(t *testing.T) {
	for containers, want := range map[string]string{
		"init=1 app=2":               "1 1,5",
		"init=4 app=2":               "1-2,5-6 1,5",
		"init1=2 init2=2 app=500m":   "1,5 1,5 ",
		"sidecar=2 init=2 app=2":     "1,5 2,6 2,6",
		"init=4 sidecar=2 app=2":     "1-2,5-6 1,5 2,6",
		"sidecar=2 init=2 app=1500m": "1,5 2,6 ",
	} {
		m := must(New(staticPolicy("0,4"), newHost(nil), Options{Topology: newHost(machine(1, 1, 1, 4, 2)).currentTopology}))
		pod := newPod("p", strings.Fields(containers)...)
		check(t, admit(m, pod))
		var got []string
		for _, c := range append(pod.Spec.InitContainers, pod.Spec.Containers...) {
			got = append(got, m.ExclusiveCPUs(pod, &c).String())
		}
		if strings.Join(got, " ") != want {
			t.Errorf("%s got %q, want %q", containers, got, want)
		}
	}
}

func TestResize(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.start(staticPolicy("0,4"))
		r.run(sharer(), newPod("owner", "a=2", "b=2"))
		resize := func(containers ...string) {
			check(t, r.m.UpdatePod(t.Context(), nodekit.PodArgs{Pod: newPod("owner", containers...)}))
		}
		resize("a=2", "b=2")
		r.expectEvents()
		resize("a=4", "b=2")
		r.expect("owner/a 1,3,5,7 unlimited", "owner/b 2,6 unlimited", "sharer/app 0,4")
		resize("a=1500m", "b=2")
		r.expect("owner/a 0-1,3-5,7 150ms", "owner/b 2,6 unlimited", "sharer/app 0-1,3-5,7")
		resize("a=1500m", "b=5m") // The kernel refuses a quota below 1 ms.
		r.expect("owner/a 0-7 150ms", "owner/b 0-7 1ms", "sharer/app 0-7")
	})
}

func TestUnsavedAssignmentIsNotGiven(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.start(staticPolicy("0"))
		r.run(newPod("first", "app=2"))
		synctest.Wait()
		obstacle := filepath.Join(filepath.Dir(r.file), ".cpu_manager_state.new")
		check(t, os.Mkdir(obstacle, 0o700))

		second := newPod("second", "app=2")
		err := admit(r.m, second)
		if _, refused := errors.AsType[*nodekit.RefusalError](err); err == nil || refused || r.m.HasExclusiveCPUs(second) {
			t.Errorf("admission gave %v", err)
		}
		// Neither pods that share nor those that end need the disk.
		check(t, r.end(r.m, "first"))
		r.run(sharer())
		r.expect("sharer/app 0-7")

		check(t, os.Remove(obstacle))
		time.Sleep(time.Minute)
		if saved := r.saved(); len(saved.pods) > 0 {
			t.Errorf("saved %v", saved)
		}
	})
}

func TestTopologyWithoutCPUsIsAnError(t *testing.T) {
	for _, topology := range []*Topology{nil, {}} {
		h := newHost(machine(1, 1, 1, 4, 2))
		m := must(New(staticPolicy("0"), h, Options{Topology: h.currentTopology}))
		h.topology = topology
		_, err := New(staticPolicy("0"), h, Options{Topology: h.currentTopology})
		for _, err := range []error{err, admit(m, newPod("p", "app=1"))} {
			if err == nil || !strings.Contains(err.Error(), "Options.Topology") {
				t.Errorf("got %v", err)
			}
		}
	}
}

// BenchmarkQuietPass is the periodic cost of 1,100 pods that share 512 CPUs.
func BenchmarkQuietPass(b *testing.B) {
	h := newHost(machine(4, 16, 32, 256, 2))
	m := must(New(staticPolicy("0"), h, Options{Topology: h.currentTopology}))
	for i := range 1100 {
		check(b, h.launch(m, newPod(fmt.Sprint(i), "app=100m")))
	}
	for b.Loop() {
		_, err := m.reconcile(b.Context())
		check(b, err)
	}
}

func TestDeadPodOfTheStateFileHoldsUpNoOther(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.start(staticPolicy("0"))
		r.run(newPod("dead", "app=7"))
		r.change(func() { clear(r.containers) })
		r.start(staticPolicy("0"))
		r.run(newPod("heir", "app=7"))
		r.expect("heir/app 1-7 unlimited")
	})
}

func TestLimitsStandInForRequests(t *testing.T) {
	inRig(t, func(_ *testing.T, r *rig) {
		pod := newPod("owner", "app=2")
		pod.Spec.Containers[0].Resources.Requests = nil
		r.start(staticPolicy("0"))
		r.run(pod)
		r.expect("owner/app 1,5 unlimited")
	})
}

func TestUsage(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.start(staticPolicy("0"))
		r.run(sharer(), newPod("owner", "app=2"))
		shared, exclusive, pinned := r.m.Usage()
		// Of the eight CPUs, one is reserved.
		if shared != 5 || exclusive[0] != 2 || pinned != 1 || r.m.PinnedInOneCache() != 1 {
			t.Errorf("%d shared, %v exclusive, %d pinned and %d in one cache", shared, exclusive, pinned, r.m.PinnedInOneCache())
		}
	})
}
