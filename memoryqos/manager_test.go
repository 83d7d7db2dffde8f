package memoryqos

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	"pgregory.net/rapid"

	"github.com/nodekit/nodekit"
)

// The -rapid.seed flag overrides this.
func init() { _ = flag.Set("rapid.seed", "1") }

// node is a kernel and a runtime, which outlast a manager. A container's ID is "pod/name".
type node struct {
	Files  // for the paths
	t      *testing.T
	m      *Manager
	kernel Cgroups
	stop   func()

	mu         sync.Mutex
	cgroups    map[string]qos // containers too
	containers []nodekit.LiveContainer
	writes     int
	// before may block or fail a write to a cgroup or container.
	before func(name string) error
}

func onNode(t *testing.T, test func(*testing.T, *node)) {
	synctest.Test(t, func(t *testing.T) {
		n := &node{t: t, cgroups: map[string]qos{}, stop: func() {}, before: func(string) error { return nil }}
		n.kernel = &inspected{node: n}
		defer func() { n.stop() }()
		test(t, n)
	})
}

func (*node) IsV2() bool { return true }

func (n *node) SetMemoryQoS(_ context.Context, path string, values nodekit.MemoryQoS) error {
	if err := n.before(path); err != nil {
		return err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.cgroups[path] = values
	n.writes++
	return nil
}

func (n *node) LiveContainers(context.Context) ([]nodekit.LiveContainer, error) {
	n.mu.Lock()
	live := slices.Clone(n.containers)
	n.mu.Unlock()
	return live, n.before("list")
}

func (n *node) UpdateContainer(_ context.Context, id nodekit.ContainerID, values nodekit.CgroupValues) error {
	if err := n.before(id.ID); err != nil {
		return err
	}
	n.merge(id.ID, values.Unified)
	return nil
}

// merge keeps the files that are not named, as containerd does.
func (n *node) merge(id string, files map[string]string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	v := n.cgroups[id]
	for name, content := range files {
		*map[string]*int64{minFile: &v.Min, lowFile: &v.Low, highFile: &v.High}[name], _ = strconv.ParseInt(content, 10, 64)
		n.writes++
	}
	n.cgroups[id] = v
}

func (n *node) check(err error) {
	n.t.Helper()
	if err != nil {
		n.t.Fatal(err)
	}
}

// start replaces the manager.
func (n *node) start(policy Policy, running ...*v1.Pod) {
	n.stop()
	m, err := New(policy, n.kernel, Options{Containers: n, Reserved: map[string]int64{"/system": 9 * mi}})
	n.check(err)
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- m.Run(ctx) }()
	n.m, n.stop = m, sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			n.t.Error(err)
		}
	})
	synctest.Wait()
	n.restore(running...)
}

func (n *node) restore(pods ...*v1.Pod) {
	for _, pod := range pods {
		n.m.RestorePod(n.t.Context(), nodekit.RestoreArgs{Pod: pod})
		n.check(n.m.PreparePod(n.t.Context(), nodekit.PodArgs{Pod: pod}))
	}
}

func (n *node) run(pods ...*v1.Pod) {
	for _, pod := range pods {
		n.check(n.m.PreparePod(n.t.Context(), nodekit.PodArgs{Pod: pod}))
		n.configure(pod)
		n.mu.Lock()
		n.containers = append(n.containers, nodekit.LiveContainer{PodUID: pod.UID, Name: "app", ID: nodekit.ContainerID{ID: string(pod.UID) + "/app"}})
		n.mu.Unlock()
	}
}

func (n *node) resize(pod *v1.Pod) {
	n.check(n.m.UpdatePod(n.t.Context(), nodekit.PodArgs{Pod: pod}))
	n.configure(pod)
}

func (n *node) configure(pod *v1.Pod) {
	values := nodekit.CgroupValues{Unified: map[string]string{}}
	n.check(n.m.ConfigureCgroup(n.t.Context(), nodekit.CgroupArgs{Pod: pod, Container: &pod.Spec.Containers[0], Values: &values}))
	n.merge(string(pod.UID)+"/app", values.Unified)
}

func (n *node) end(uid types.UID) {
	synctest.Wait()
	n.mu.Lock()
	n.containers = slices.DeleteFunc(n.containers, func(c nodekit.LiveContainer) bool { return c.PodUID == uid })
	maps.DeleteFunc(n.cgroups, func(name string, _ qos) bool {
		return name == string(uid)+"/app" || strings.HasSuffix(name, "/pod"+string(uid))
	})
	n.mu.Unlock()
	n.check(n.m.ReleasePod(n.t.Context(), nodekit.EndArgs{UID: uid}))
}

// diff waits for the manager to rest, and compares whatever is not neutral.
func (n *node) diff(want map[string]qos) string {
	synctest.Wait()
	got, neutral := maps.Clone(n.cgroups), func(_ string, v qos) bool { return v == qos{} }
	maps.DeleteFunc(got, neutral)
	maps.DeleteFunc(want, neutral)
	return cmp.Diff(want, got)
}

func (n *node) expect(want map[string]qos) {
	n.t.Helper()
	if diff := n.diff(want); diff != "" {
		n.t.Errorf("cgroups (-want +got):\n%s", diff)
	}
}

var (
	guaranteed = newPod("g", "app=100Mi/100Mi")
	burstable  = newPod("b", "app=20Mi/40Mi")
	bestEffort = newPod("e", "app=")
)

func allThree() map[string]qos {
	return map[string]qos{
		"/system":                  {Min: 9 * mi},
		"/kubepods":                {Min: 120 * mi, Low: 20 * mi},
		"/kubepods/podg":           {Min: 100 * mi},
		"g/app":                    {Min: 100 * mi},
		"/kubepods/burstable":      {Low: 20 * mi},
		"/kubepods/burstable/podb": {Low: 20 * mi},
		"b/app":                    {Low: 20 * mi, High: 30 * mi},
		"e/app":                    {High: 500 * mi},
	}
}

func TestEveryLevelIsSwitchedOnAndOff(t *testing.T) {
	onNode(t, func(_ *testing.T, n *node) {
		n.start(both)
		n.run(guaranteed, burstable, bestEffort)
		n.expect(allThree())

		n.start(Policy{}) // Containers and ancestors need no spec for this.
		n.expect(map[string]qos{"/kubepods/podg": {Min: 100 * mi}, "/kubepods/burstable/podb": {Low: 20 * mi}})
		n.restore(guaranteed, burstable, bestEffort)
		n.expect(map[string]qos{})

		n.start(both, guaranteed, burstable, bestEffort)
		n.expect(allThree())
	})
}

// inspected is a node whose cgroups can be read.
type inspected struct {
	*node
	mark string
}

func (*inspected) ContainerPath(_ *v1.Pod, id nodekit.ContainerID) (string, error) { return id.ID, nil }

func (i *inspected) MemoryQoS(path string) (nodekit.MemoryQoS, error) {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.cgroups[path], nil
}

func (i *inspected) MemoryQoSMark() (string, error) { return i.mark, nil }

func (i *inspected) SetMemoryQoSMark(mark string) error {
	i.mark = mark
	return nil
}

func TestRestartWritesOnlyWhatDiffers(t *testing.T) {
	for _, policy := range []Policy{{}, tiered, both} {
		onNode(t, func(t *testing.T, n *node) {
			n.start(policy)
			n.run(guaranteed, burstable, bestEffort)
			synctest.Wait()
			n.writes = 0
			n.start(policy, guaranteed, burstable, bestEffort)
			if synctest.Wait(); n.writes > 0 {
				t.Errorf("%+v: %d writes", policy, n.writes)
			}
		})
	}
}

func TestOthersValuesStay(t *testing.T) {
	onNode(t, func(_ *testing.T, n *node) {
		n.start(tiered)
		n.run(burstable)
		synctest.Wait()
		n.merge("b/app", map[string]string{highFile: "31457280"})
		n.start(Policy{}, burstable)
		n.expect(map[string]qos{"b/app": {High: 30 * mi}})

		// With its own values gone, it has no claim on any file.
		theirs := map[string]qos{"b/app": {Low: mi}, "/kubepods": {Min: mi}, "/kubepods/burstable/podb": {Low: mi}, "/system": {Min: mi}}
		maps.Copy(n.cgroups, theirs)
		n.start(Policy{}, burstable)
		n.expect(theirs)
	})
}

func TestZeroValuesAndLimitsOnly(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		n.start(tiered)
		pod := guaranteed.DeepCopy()
		pod.Status.QOSClass = ""
		pod.Spec.Containers[0].Resources = v1.ResourceRequirements{Limits: v1.ResourceList{"cpu": resource.MustParse("1"), "memory": resource.MustParse("4Ki")}}
		var values nodekit.CgroupValues
		n.check(n.m.ConfigureCgroup(t.Context(), nodekit.CgroupArgs{Pod: pod, Container: &pod.Spec.Containers[0], Values: &values}))
		if got := values.Unified[minFile]; got != "4096" {
			t.Errorf("memory.min is %q", got)
		}
	})
}

func TestSumsWaitForEveryRunningPod(t *testing.T) {
	onNode(t, func(_ *testing.T, n *node) {
		n.start(both)
		n.run(guaranteed, burstable, bestEffort)
		n.start(both, burstable, bestEffort)
		n.expect(allThree())

		n.end("g") // It was deleted while the agent was down.
		want := allThree()
		want["/kubepods"], want["/kubepods/podg"], want["g/app"] = qos{Min: 20 * mi, Low: 20 * mi}, qos{}, qos{}
		n.expect(want)
	})
}

func TestPodThatEndsDuringTheListIsNotAwaited(t *testing.T) {
	onNode(t, func(_ *testing.T, n *node) {
		n.start(tiered)
		n.run(guaranteed)
		n.stop()
		n.before = func(name string) error {
			if name == "list" {
				time.Sleep(time.Second)
			}
			return nil
		}
		n.start(tiered)
		n.end("g")
		time.Sleep(time.Minute)
		n.expect(map[string]qos{"/system": {Min: 9 * mi}})
	})
}

func TestSlowUpdateDoesNotUndoAResize(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		n.start(Policy{})
		n.run(burstable)
		n.stop()
		n.before = func(name string) error {
			if name == "b/app" {
				time.Sleep(time.Second)
			}
			return nil
		}
		n.start(both, burstable)
		synctest.Wait()
		n.resize(newPod("b", "app=40Mi/80Mi"))
		time.Sleep(time.Minute)
		synctest.Wait()
		if got := n.cgroups["b/app"]; got != (qos{Low: 40 * mi, High: 60 * mi}) {
			t.Errorf("the container has %+v", got)
		}
	})
}

func TestFailuresAreRetried(t *testing.T) {
	for _, failing := range []string{"list", "/kubepods", "/system", "b/app"} {
		onNode(t, func(_ *testing.T, n *node) {
			n.start(Policy{})
			n.run(guaranteed, burstable, bestEffort)
			n.stop()
			healed := time.Now().Add(time.Minute)
			n.before = func(name string) error {
				if name == failing && time.Now().Before(healed) {
					return errors.New("busy")
				}
				return nil
			}
			n.start(both, guaranteed, burstable, bestEffort)
			time.Sleep(2 * time.Minute)
			n.expect(allThree())
		})
	}
}

func TestHungContainerHoldsUpNoOther(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		n.start(both)
		n.run(guaranteed, burstable, bestEffort)
		n.stop()
		var hung atomic.Bool
		n.before = func(name string) error {
			if strings.HasSuffix(name, "/app") && !hung.Swap(true) {
				time.Sleep(updateTimeout)
			}
			return nil
		}
		n.start(Policy{})
		n.mu.Lock()
		defer n.mu.Unlock()
		maps.DeleteFunc(n.cgroups, func(name string, v qos) bool { return !strings.HasSuffix(name, "/app") || v == qos{} })
		if len(n.cgroups) != 1 {
			t.Errorf("one container hangs, but these are not neutral: %v", n.cgroups)
		}
	})
}

// Each restored pod causes a pass, so work for those still unknown would be quadratic.
func TestUnknownPodsCostAPassNothing(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		for i := range 1100 {
			n.containers = append(n.containers, nodekit.LiveContainer{PodUID: types.UID(strconv.Itoa(i))})
		}
		n.start(both)
		if allocations := testing.AllocsPerRun(1, func() { n.check(n.m.updateInherited(t.Context())) }); allocations > 100 {
			t.Errorf("a pass made %v allocations", allocations)
		}
	})
}

func TestNegativeReservation(t *testing.T) {
	_, err := New(tiered, &node{}, Options{Reserved: map[string]int64{"/system": -1}})
	if err == nil || !strings.Contains(err.Error(), `Reserved["/system"]`) {
		t.Errorf("got %v", err)
	}
}

func TestPodWaitsForItsOwnValues(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		busy := errors.New("busy")
		n.start(tiered)
		n.before = func(string) error { return busy }
		for range 2 {
			if err := n.m.PreparePod(t.Context(), nodekit.PodArgs{Pod: guaranteed}); !errors.Is(err, busy) {
				t.Errorf("got %v", err)
			}
		}
	})
}

func TestOffCostsNewPodsNothing(t *testing.T) {
	onNode(t, func(t *testing.T, n *node) {
		n.start(Policy{Reservation: None})
		n.writes = 0
		n.run(guaranteed, burstable)
		n.end("g")
		if synctest.Wait(); n.writes > 0 {
			t.Errorf("%d writes", n.writes)
		}
	})
}

func TestValuesDependOnlyOnThePresent(t *testing.T) {
	policies := rapid.SampledFrom([]Policy{both, tiered, {}, {ThrottlingFactor: 0.8}})
	rapid.Check(t, func(rt *rapid.T) {
		type step struct {
			action, pod, request, headroom int
			policy                         Policy
		}
		steps := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) step {
			upTo := func(n int) int { return rapid.IntRange(0, n).Draw(t, "n") }
			return step{upTo(5), upTo(3), upTo(50) + 1, upTo(2), policies.Draw(t, "policy")}
		}), 1, 20).Draw(rt, "steps")
		var diff string
		onNode(t, func(_ *testing.T, n *node) {
			policy, pods := steps[0].policy, map[types.UID]*v1.Pod{}
			n.start(policy)
			for i := 0; i < len(steps) && diff == ""; i++ {
				s := steps[i]
				pod := newPod(strconv.Itoa(s.pod), fmt.Sprintf("app=%dMi/%dMi", s.request, s.request+s.headroom))
				pod.Status.QOSClass = v1.PodQOSBurstable
				if s.pod%2 == 0 {
					pod.Status.QOSClass = v1.PodQOSGuaranteed
				}
				switch {
				case s.action == 5:
					policy = s.policy
					n.start(policy, slices.Collect(maps.Values(pods))...)
				case s.action == 4:
					delete(pods, pod.UID)
					n.end(pod.UID)
				case pods[pod.UID] != nil:
					pods[pod.UID] = pod
					n.resize(pod)
				default:
					pods[pod.UID] = pod
					n.run(pod)
				}
				want := map[string]qos{}
				want["/kubepods"], want["/kubepods/burstable"] = policy.Node(maps.Values(pods))
				if policy.reserves() {
					want["/system"] = qos{Min: 9 * mi}
				}
				for uid, pod := range pods {
					want[n.PodPath(pod)], want[string(uid)+"/app"] = policy.Pod(pod), policy.Container(pod, &pod.Spec.Containers[0])
				}
				diff = n.diff(want)
			}
		})
		if diff != "" {
			rt.Fatalf("cgroups (-want +got):\n%s", diff)
		}
	})
}
