package cpumanager

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"
	"k8s.io/utils/cpuset"
	"pgregory.net/rapid"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// anyMachine has cores of unequal width, gaps in every numbering, and either NUMA
// nodes within sockets or the reverse.
func anyMachine(t *rapid.T) *Topology {
	ids := rapid.Permutation(set("0-99").List()).Draw(t, "ids")
	nodesAreLarger := rapid.Bool().Draw(t, "nodesAreLarger")
	var cpus []CPU
	var large, small, l3 int
	for core := range rapid.IntRange(1, 24).Draw(t, "cores") {
		switch rapid.IntRange(0, 8).Draw(t, "boundary") {
		case 8:
			large += 3
			fallthrough
		case 7:
			small += 2
			fallthrough
		case 6:
			l3 += 5
		}
		for range rapid.SampledFrom([]int{2, 2, 2, 1, 3, 4}).Draw(t, "threads") {
			cpu := CPU{ID: ids[len(cpus)], Core: core * 2, L3: l3, NUMANode: small, Socket: large}
			if nodesAreLarger {
				cpu.NUMANode, cpu.Socket = large, small
			}
			cpus = append(cpus, cpu)
		}
	}
	return must(NewTopology(cpus))
}

func anySubset(t *rapid.T, cpus cpuset.CPUSet, atMost int) cpuset.CPUSet {
	return cpuset.New(rapid.SliceOfN(rapid.SampledFrom(cpus.List()), 0, atMost).Draw(t, "cpus")...)
}

func anyStatic(t *rapid.T, topology *Topology) static {
	names := []string{optionWholeCores, optionStrict, optionAlignL3, optionAcrossNodes, optionAcrossCores, optionAlignSocket}
	config := PolicyConfig{Name: "static", ReservedCPUs: anySubset(t, topology.online, 2), ReservedMilliCPU: rapid.Int64Range(1, 3000).Draw(t, "reserved")}
	for options := rapid.SliceOfN(rapid.SampledFrom(names), 0, 4).Draw(t, "options"); ; options = options[1:] {
		config.Options = switchedOn(options...)
		if policy, err := NewPolicy(config); err == nil {
			if _, err := policy.Pools(topology); err == nil {
				return policy.(static)
			}
		}
	}
}

func anyPod(t *rapid.T, uid string) *v1.Pod {
	var containers []string
	for i, kind := range append(rapid.SliceOfN(rapid.SampledFrom([]string{"init", "sidecar", "app"}), 0, 3).Draw(t, "kinds"), "app") {
		containers = append(containers, fmt.Sprint(kind, i, "=", rapid.SampledFrom([]string{"2", "1", "4", "3", "6", "500m"}).Draw(t, "cpu")))
	}
	return newPod(uid, containers...)
}

func TestPickFindsAChoiceWheneverThereIsOne(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		topology := anyMachine(t)
		policy := anyStatic(t, topology)
		free := topology.online.Difference(anySubset(t, topology.online, 20))
		cores := map[int]cpuset.CPUSet{}
		for _, cpu := range topology.cpus {
			cores[cpu.Core] = cores[cpu.Core].Union(cpuset.New(cpu.ID))
		}
		sums := map[int]bool{0: true}
		for _, core := range cores {
			for sum := free.Size(); sum >= 0 && core.IsSubsetOf(free); sum-- {
				sums[sum] = sums[sum] || sums[sum-core.Size()]
			}
		}
		shuffled := must(NewTopology(rapid.Permutation(topology.CPUs()).Draw(t, "order")))
		for count := 1; count <= free.Size(); count++ {
			got, err := policy.Pick(Request{Topology: topology, Free: free, Count: count})
			if possible := sums[count] || !policy.strategy.wholeCores; possible != (err == nil) {
				t.Fatalf("%d of %s: got %v, but possible is %v", count, free, err, possible)
			} else if !possible {
				continue
			}
			if got.Size() != count || !got.IsSubsetOf(free) {
				t.Fatalf("%d of %s: got %s", count, free, got)
			}
			for _, core := range cores {
				if policy.strategy.wholeCores && overlap(core, got) && !core.IsSubsetOf(got) {
					t.Fatalf("%s splits the core %s", got, core)
				}
			}
			if again, _ := policy.Pick(Request{Topology: shuffled, Free: free, Count: count}); !same(got, again) {
				t.Fatalf("got %s, and then %s", got, again)
			}
		}
	})
}

func TestInvariantsHoldUnderChurn(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		whole := anyMachine(t)
		h, policy := newHost(whole), anyStatic(t, whole)
		m := must(New(policy, h, Options{Topology: h.currentTopology}))
		start := m.ledger.checkpoint().encode()
		require := func(err error) {
			if err != nil {
				t.Fatal(err)
			}
		}
		reconcile := func() {
			_, err := m.reconcile(context.Background())
			require(err)
		}
		var pods []*v1.Pod
		for step := range 25 {
			switch action := rapid.IntRange(0, 9).Draw(t, "action"); {
			case action == 9:
				topology := without(whole, anySubset(t, whole.online, min(4, whole.online.Size()-1)))
				if _, err := policy.Pools(topology); err == nil {
					h.topology = topology
					reconcile()
				}
			case action >= 6 && len(pods) > 0:
				i := rapid.IntRange(0, len(pods)-1).Draw(t, "pod")
				require(h.end(m, pods[i].UID))
				pods = slices.Delete(pods, i, i+1)
				reconcile()
			default:
				pod := anyPod(t, fmt.Sprint("pod", step))
				if err := h.launch(m, pod); err == nil {
					pods = append(pods, pod)
				} else if _, refused := errors.AsType[*nodekit.RefusalError](err); !refused {
					t.Fatal(err)
				}
			}
			require(checkInvariants(m, h, must(policy.Pools(h.topology)), pods))
		}
		for _, pod := range pods {
			require(h.end(m, pod.UID))
		}
		h.topology = whole
		reconcile()
		if end := m.ledger.checkpoint().encode(); !bytes.Equal(start, end) || len(m.ledger.pods)+len(m.instances) > 0 {
			t.Fatalf("began with %s and ended with %s, %d pods and %d containers", start, end, len(m.ledger.pods), len(m.instances))
		}
	})
}

func checkInvariants(m *Manager, h *host, pools Pools, pods []*v1.Pod) error {
	taken := cpuset.New()
	for _, pod := range pods {
		held, running := cpuset.New(), cpuset.New()
		for c := range podspec.All(pod) {
			own := m.ExclusiveCPUs(pod, c.Container)
			switch demand := m.ledger.policy.Demand(pod, c.Container); {
			case own.Size() != demand && (!own.IsEmpty() || !m.ledger.pods[pod.UID].short):
				return fmt.Errorf("%s/%s asks for %d and has %s", pod.UID, c.Name, demand, own)
			case overlap(own, running) || overlap(own, taken) || !own.IsSubsetOf(pools.Assignable):
				return fmt.Errorf("%s/%s has %s, which is in use, reserved or offline", pod.UID, c.Name, own)
			}
			if held = held.Union(own); c.Kind != podspec.Init {
				running = running.Union(own)
			}
		}
		charged := resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{})
		if int64(held.Size())*1000 > charged.Cpu().MilliValue() {
			return fmt.Errorf("%s holds %s, but was charged %s", pod.UID, held, charged.Cpu())
		}
		taken = taken.Union(held)
	}
	if pools.Shared.IsSubsetOf(taken) {
		return errors.New("no CPU is shared")
	}
	for _, pod := range pods {
		for _, c := range pod.Spec.Containers {
			own, actual := m.ExclusiveCPUs(pod, &c), h.containers[string(pod.UID)+"/"+c.Name].CPUs
			if actual.IsEmpty() || !actual.IsSubsetOf(h.topology.online) || !own.IsEmpty() && !same(own, actual) {
				return fmt.Errorf("%s/%s owns %q and runs on %q", pod.UID, c.Name, own, actual)
			}
			for _, other := range pods {
				for _, o := range other.Spec.Containers {
					if own.IsEmpty() && overlap(actual, m.ExclusiveCPUs(other, &o)) {
						return fmt.Errorf("%s/%s runs on CPUs of %s/%s", pod.UID, c.Name, other.UID, o.Name)
					}
				}
			}
		}
	}
	return nil
}
