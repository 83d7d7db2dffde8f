package memorymanager

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/statefile"
)

// expectFree compares the [sizes] that the state file gives as free on each node.
func (r *rig) expectFree(want ...string) {
	r.t.Helper()
	var file checkpoint
	check(r.t, json.Unmarshal([]byte(r.saved()), &file))
	var got []string
	for id := range len(file.MachineState) {
		tables := file.MachineState[id].MemoryMap
		got = append(got, strings.TrimSuffix(fmt.Sprintf("%d+%d", tables["memory"].Free>>30, tables[hugePages].Free>>30), "+0"))
	}
	if !slices.Equal(got, want) {
		r.t.Errorf("free: got %q, want %q", got, want)
	}
}

func TestNewRejects(t *testing.T) {
	reserving := func(list ...v1beta1.MemoryReservation) Config { return Config{Policy: Static, ReservedMemory: list} }
	keepingBack := func(memory, pages string) Config {
		config := static
		config.NodeReserved = v1.ResourceList{"cpu": resource.MustParse("1"), "memory": resource.MustParse(memory), hugePages: resource.MustParse(pages)}
		return config
	}
	one := reservation(0, "memory", "1Gi")
	for want, config := range map[string]Config{
		`memoryManagerPolicy: "static" is neither`:                                           {Policy: "static"},
		"needs some memory to be reserved":                                                   reserving(reservation(0, hugePages, "1Gi")),
		"reservedMemory[1].numaNode is 2, but the machine's nodes are 0-1":                   reserving(one, reservation(2, "memory", "1Gi")),
		"reservedMemory[0].numaNode is -1":                                                   reserving(reservation(-1, "memory", "1Gi")),
		`"cpu" is neither memory nor huge pages`:                                             reserving(reservation(0, "cpu", "1")),
		"memory must be above zero":                                                          reserving(reservation(0, "memory", "0")),
		"memory is reserved twice on node 0":                                                 reserving(one, one),
		"memory adds up to 1Gi, but kubeReserved, systemReserved and evictionHard to 1124Mi": keepingBack("1124Mi", "0"),
		"hugepages-1Gi adds up to 0,":                                                        keepingBack("1Gi", "1Gi"),
	} {
		if _, err := New(config, Options{Sysfs: sysfsOf("4", "4")}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
	if _, err := New(keepingBack("1Gi", "0"), Options{Sysfs: sysfsOf("4")}); err != nil {
		t.Errorf("sums that agree: %v", err)
	}
	if _, err := New(static, Options{Sysfs: fstest.MapFS{"devices/system/node/node0/meminfo": {}}}); err == nil || !strings.Contains(err.Error(), "no MemTotal") {
		t.Errorf("got %v, want an error about meminfo", err)
	}
}

func TestGroups(t *testing.T) {
	inRig(t, sysfsOf("4", "4", "4"), func(t *testing.T, r *rig) {
		empty := r.saved()
		r.run(newPod("alone", "app=1"), newPod("wide", "app=5"), newPod("fills", "app=3"))
		r.expectFree("0", "0", "3")
		// Node 2 has room, but serves only with node 1.
		r.run(newPod("joins", "app=1"))
		r.expect("alone/app=0", "fills/app=0", "joins/app=1-2", "wide/app=1-2")
		r.release("fills")
		r.refuse(newPod("late", "app=4"), "Free: 3Gi of memory on node 0 (in use), 2Gi of memory on node 1-2 (in use)")

		r.release("wide")
		r.release("joins")
		r.run(newPod("late", "app=4"))
		r.expect("alone/app=0", "late/app=1")
		r.release("alone")
		r.release("late")
		if got := r.saved(); got != empty {
			t.Errorf("after all releases the state is %s, want %s", got, empty)
		}
	})
}

func TestHugePages(t *testing.T) {
	inRig(t, sysfsOf("4", "4+2"), func(t *testing.T, r *rig) {
		pod := newPod("pod", "app=1+2")
		r.run(pod)
		r.expect("pod/app=1")
		r.refuse(newPod("more", "a=1", "b=1+1"), "spec.containers[1] (b) asks for 1Gi of hugepages-1Gi and 1Gi of memory")
		if got := fmt.Sprint(r.m.PinnedMemory(pod, &pod.Spec.Containers[0])); got != "[{hugepages-1Gi 2147483648 1} {memory 1073741824 1}]" {
			t.Errorf("pinned: %s", got)
		}
		if got := fmt.Sprint(r.m.AllocatableMemory()); got != "[{memory 4294967296 0} {hugepages-1Gi 2147483648 1} {memory 4294967296 1}]" {
			t.Errorf("allocatable: %s", got)
		}
		for _, want := range []string{
			`"1":{"numberOfAssignments":2,`,
			`"memory":{"total":6442450944,"systemReserved":0,"allocatable":4294967296,"reserved":1073741824,"free":3221225472}},"cells":[1]}`,
			`"entries":{"pod":{"app":[{"numaAffinity":[1],"type":"hugepages-1Gi","size":2147483648},`,
		} {
			if !strings.Contains(r.saved(), want) {
				t.Errorf("the state file lacks %s: %s", want, r.saved())
			}
		}
	})
}

func TestAffinity(t *testing.T) {
	inRig(t, sysfsOf("4", "4", "4"), func(_ *testing.T, r *rig) {
		r.affinity = nodekit.NUMAAffinity{Nodes: 0b010, Preferred: true}
		r.run(newPod("near", "app=1"))
		r.affinity.Nodes = 0b100
		r.run(newPod("widened", "app=5"))
		r.expect("near/app=1", "widened/app=0,2")
		r.refuse(newPod("small", "app=1"), "span more NUMA nodes than its size calls for")
		r.affinity.Preferred = false
		r.run(newPod("small", "app=1"))
		r.expect("near/app=1", "small/app=0,2", "widened/app=0,2")
	})
}

func TestInitContainersLendAndSidecarsDoNot(t *testing.T) {
	inRig(t, sysfsOf("6"), func(_ *testing.T, r *rig) {
		r.refuse(newPod("big", "sidecar=2", "init=5", "app=1"), "(init)")
		r.refuse(newPod("big", "init=1", "sidecar=2", "app=5"), "(app)")
		pod := newPod("pod", "sidecar=1", "init1=5", "init2=3", "app=2")
		pod.Spec.EphemeralContainers = []v1.EphemeralContainer{{EphemeralContainerCommon: v1.EphemeralContainerCommon{Name: "debug"}}}
		check(r.t, admit(r.m, pod))
		for _, step := range [][2]string{{"sidecar", "0"}, {"init1", "0"}, {"debug", "0"}, {"init2", "0"}, {"app", "3"}, {"init1", "3"}} {
			r.start(pod, step[0])
			r.expectFree(step[1])
		}
		r.expect("pod/app=0", "pod/debug=0", "pod/init1=0", "pod/init2=0", "pod/sidecar=0")
		r.restart(static, pod)
		r.expectFree("3")
	})
}

func TestPodsThatAreNotPinned(t *testing.T) {
	inRig(t, sysfsOf("4"), func(t *testing.T, r *rig) {
		burstable, podLevel := newPod("burstable", "app=9"), newPod("podLevel", "app=9")
		burstable.Spec.Containers[0].Resources.Limits = nil
		podLevel.Spec.Resources = podLevel.Spec.Containers[0].Resources.DeepCopy()
		r.run(burstable, podLevel)
		r.expect("burstable/app=", "podLevel/app=")
		r.expectFree("4")
	})
}

func TestProposalReservesNothing(t *testing.T) {
	inRig(t, sysfsOf("4"), func(t *testing.T, r *rig) {
		r.run(newPod("old", "app=3"))
		pod, leaving := newPod("new", "app=3"), sets.New[types.UID]("old")
		for i, test := range []struct {
			args nodekit.ProposeArgs
			fits bool
		}{
			{nodekit.ProposeArgs{Pod: pod, Leaving: leaving}, true},
			{nodekit.ProposeArgs{Pod: pod}, false},
			{nodekit.ProposeArgs{Pod: pod, Leaving: leaving, Arriving: []*v1.Pod{newPod("critical", "app=2")}}, false},
		} {
			if err := r.m.ProposePod(t.Context(), test.args); isRefusal(err) == test.fits {
				t.Errorf("proposal %d: got %v, want it to fit: %t", i, err, test.fits)
			}
		}
		r.run(newPod("last", "app=1"))
		if got := r.m.PinnedContainers(); got != 2 {
			t.Errorf("%d containers count as pinned, want 2", got)
		}
	})
}

func TestHints(t *testing.T) {
	inRig(t, sysfsOf("4+1", "4+1"), func(t *testing.T, r *rig) {
		pod := newPod("pod", "init=3", "a=1+1", "b=1")
		expect := func(container *v1.Container, placed map[string]nodekit.NUMAAffinity, want string) {
			t.Helper()
			var got []string
			for _, h := range must(r.m.NUMAHints(t.Context(), nodekit.NUMAArgs{ProposeArgs: nodekit.ProposeArgs{Pod: pod}, Container: container, Placed: placed})) {
				got = append(got, fmt.Sprintf("%d %s, excluded [%s], groups %s", h.Needs[0].Amount>>30, h.Resource, h.Excluded, h.Groups))
			}
			if got := strings.Join(got, "; "); got != want {
				t.Errorf("got %q, want %q", got, want)
			}
		}
		expect(nil, nil, "1 hugepages-1Gi, excluded [], groups []; 3 memory, excluded [], groups []")
		// Node 1 is full but for what the init container lends.
		b := &pod.Spec.Containers[1]
		expect(b, map[string]nodekit.NUMAAffinity{"init": {Nodes: 0b10}, "a": {Nodes: 0b10}}, "1 memory, excluded [1], groups [1]")
		expect(&newPod("pod", "huge=9").Spec.Containers[0], nil, "")
		r.run(pod)
		expect(b, nil, "1 memory, excluded [0-1], groups [0]")
	})
}

func TestFailedSaveAdmitsNothing(t *testing.T) {
	inRig(t, sysfsOf("4"), func(t *testing.T, r *rig) {
		obstacle := filepath.Join(filepath.Dir(r.file), ".memory_manager_state.new")
		check(t, os.Mkdir(obstacle, 0o700))
		if err := admit(r.m, newPod("first", "app=4")); err == nil || isRefusal(err) {
			t.Errorf("got %v, want an error that lets the pod try again", err)
		}
		check(t, os.Remove(obstacle))
		r.run(newPod("second", "app=4"))
	})
}

func TestRestartHoldsMemoryUntilPodsAreAccountedFor(t *testing.T) {
	inRig(t, sysfsOf("4", "4"), func(t *testing.T, r *rig) {
		kept, late := newPod("kept", "app=4"), newPod("late", "app=4")
		r.run(newPod("gone", "app=4"), kept)
		r.restart(static, kept)
		if got := must(r.m.ListLeftovers(t.Context())); !slices.Equal(got, []types.UID{"gone"}) {
			t.Errorf("leftovers: %q", got)
		}
		if err := admit(r.m, late); err == nil || isRefusal(err) {
			t.Errorf("got %v, want the pod to wait", err)
		}
		r.release("gone")
		r.run(late)
		r.expect("kept/app=1", "late/app=0")
		r.refuse(newPod("more", "app=1"), "asks for 1Gi")
	})
}

func TestChangedPolicy(t *testing.T) {
	inRig(t, sysfsOf("4", "4", "0"), func(t *testing.T, r *rig) {
		pod := newPod("pod", "app=1")
		r.run(pod)
		// The old file must outlast a restart before the containers have been moved.
		r.failUpdates(errors.New("the runtime is away"))
		r.restart(Config{}, pod)
		r.restart(Config{}, pod)
		r.failUpdates(nil)
		time.Sleep(time.Minute)
		r.expect("pod/app=0-1")
		if got := r.saved(); !strings.HasPrefix(got, `{"policyName":"None","machineState":{},"checksum":`) {
			t.Errorf("state: %s", got)
		}
		r.restart(static, pod)
		r.expect("pod/app=0")
		r.expectFree("3", "4", "0")
	})
}

func TestDamagedFile(t *testing.T) {
	for name, damage := range map[string]func(string) string{
		"empty":     func(string) string { return "" },
		"cut short": func(s string) string { return s[:len(s)/2] },
		"no policy": func(string) string { return "{}" },
		"edited":    func(s string) string { return strings.Replace(s, `"numaAffinity":[1]`, `"numaAffinity":[2]`, 1) },
	} {
		t.Run(name, func(t *testing.T) {
			inRig(t, sysfsOf("4", "4", "4"), func(t *testing.T, r *rig) {
				pod := newPod("pod", "init=4", "app=1")
				r.affinity.Nodes = 0b010
				r.run(pod)
				pod.Status.Conditions = []v1.PodCondition{{Type: v1.PodInitialized, Status: v1.ConditionTrue}}
				damaged := damage(r.saved())
				check(t, os.WriteFile(r.file, []byte(damaged), 0o600))
				r.affinity.Nodes = 0
				r.restart(static, pod)
				r.expect("pod/app=0")
				r.expectFree("3", "4", "4")
				if got := string(must(os.ReadFile(r.file + ".damaged"))); got != damaged {
					t.Errorf("set aside: %s", got)
				}
			})
		})
	}
}

func TestLaterKubeletsFileIsLeftAlone(t *testing.T) {
	inRig(t, sysfsOf("4"), func(t *testing.T, r *rig) {
		const later = `{"policyName":"Static","podEntries":{"pod":{}}}`
		r.build(static)
		check(t, os.WriteFile(r.file, []byte(later), 0o600))
		if err := r.m.Run(t.Context()); !errors.Is(err, statefile.ErrNewer) || r.saved() != later {
			t.Errorf("got %v and the file %s", err, r.saved())
		}
	})
}

func TestMachineThatChanged(t *testing.T) {
	for name, test := range map[string]struct {
		nodes, containers, free, events []string
	}{
		"all still fits": {
			nodes: []string{"5", "6+1", "3"}, containers: []string{"a/app=0", "b/app=1", "c/app=1"}, free: []string{"1", "2", "3"},
		},
		"a node shrank": {
			nodes: []string{"4", "3+1", "4"}, containers: []string{"a/app=0", "b/app=2", "c/app=1"}, free: []string{"0", "1", "2"},
		},
		"the huge pages moved": {
			nodes: []string{"4", "4", "4+1"}, containers: []string{"a/app=0", "b/app=1", "c/app=2"}, free: []string{"0", "2", "2"},
		},
		"a node has gone": {
			nodes: []string{"8+1"}, containers: []string{"a/app=0", "b/app=0", "c/app=0"}, free: []string{"0"},
		},
		"one fits nowhere": {
			nodes: []string{"4", "2+1"}, containers: []string{"a/app=0", "b/app=1", "c/app=1"}, free: []string{"0", "0"}, events: []string{"b MemoryNotPinned"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			inRig(t, sysfsOf("4", "4+1", "4"), func(t *testing.T, r *rig) {
				pods := []*v1.Pod{newPod("a", "app=4"), newPod("b", "app=2"), newPod("c", "app=2+1")}
				r.run(pods...)
				r.sysfs = sysfsOf(test.nodes...)
				r.restart(static, pods...)
				r.expect(test.containers...)
				r.expectFree(test.free...)
				if !slices.Equal(r.events, test.events) {
					t.Errorf("events: got %q, want %q", r.events, test.events)
				}
			})
		})
	}
}
