package memorymanager

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"pgregory.net/rapid"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// The test counts from the pods' specs and cpuset.mems alone, not from the ledger.
func TestNoNodeIsOverPromised(t *testing.T) {
	size := rapid.Custom(func(t *rapid.T) string {
		return fmt.Sprintf("%d+%d", rapid.IntRange(1, 6).Draw(t, "memory"), rapid.IntRange(0, 5).Draw(t, "pages")/4)
	})
	rapid.Check(t, func(t *rapid.T) {
		ctx := context.Background()
		nodes := rapid.SliceOfN(rapid.SampledFrom([]string{"4+2", "8", "8+2", "12+1"}), 1, 4).Draw(t, "nodes")
		var affinity nodekit.NUMAAffinity
		m := must(New(static, Options{Sysfs: sysfsOf(nodes...), Affinity: func(types.UID, string) nodekit.NUMAAffinity { return affinity }}))
		empty := string(m.ledger.encode())

		// current is the index of the container that a pod started last.
		pods, current, made := map[types.UID]*v1.Pod{}, map[types.UID]int{}, 0
		pick := func(t *rapid.T) *v1.Pod {
			if len(pods) == 0 {
				t.Skip()
			}
			return pods[rapid.SampledFrom(slices.Sorted(maps.Keys(pods))).Draw(t, "pod")]
		}
		t.Repeat(map[string]func(*rapid.T){
			"admit": func(t *rapid.T) {
				var containers []string
				for i, kind := range append(rapid.SliceOfN(rapid.SampledFrom([]string{"init", "sidecar", "app"}), 0, 3).Draw(t, "kinds"), "app") {
					containers = append(containers, fmt.Sprintf("%s%d=%s", kind, i, size.Draw(t, "size")))
				}
				made++
				pod := newPod(fmt.Sprint(made), containers...)
				affinity = nodekit.NUMAAffinity{Nodes: nodekit.NUMANodes(rapid.IntRange(0, 15).Draw(t, "affinity")), Preferred: rapid.Bool().Draw(t, "preferred")}
				before := string(m.ledger.encode())
				proposed, admitted := m.ProposePod(ctx, nodekit.ProposeArgs{Pod: pod}), admit(m, pod)
				switch {
				case fmt.Sprint(proposed) != fmt.Sprint(admitted):
					t.Fatalf("proposed with %v, but admitted with %v", proposed, admitted)
				case admitted == nil:
					pods[pod.UID] = pod
				case string(m.ledger.encode()) != before:
					t.Fatal("a refusal left something behind")
				}
			},
			"start the next container": func(t *rapid.T) {
				pod := pick(t)
				containers := slices.Collect(podspec.All(pod))
				current[pod.UID] = min(current[pod.UID]+1, len(containers)-1)
				check(t, m.BeforeContainerStart(ctx, nodekit.StartArgs{Pod: pod, Container: containers[current[pod.UID]].Container}))
			},
			"release": func(t *rapid.T) {
				uid := pick(t).UID
				delete(pods, uid)
				check(t, m.ReleasePod(ctx, nodekit.EndArgs{UID: uid}))
			},
			"": func(t *rapid.T) { checkPromises(t, m, nodes, pods, current) },
		})
		for uid := range pods {
			check(t, m.ReleasePod(ctx, nodekit.EndArgs{UID: uid}))
		}
		if got := string(m.ledger.encode()); got != empty {
			t.Fatalf("after all releases: %s", got)
		}
	})
}

func checkPromises(t *rapid.T, m *Manager, nodes []string, pods map[types.UID]*v1.Pod, current map[types.UID]int) {
	type use struct {
		mems string
		kind v1.ResourceName
	}
	promised, groups := map[use]int64{}, map[int]string{}
	for uid, pod := range pods {
		// A pod counts with the most that it will yet need at one time.
		lasting, peak := map[use]int64{}, map[use]int64{}
		for i, c := range slices.Collect(podspec.All(pod)) {
			if c.Kind == podspec.Init && i < current[uid] {
				continue
			}
			var values nodekit.CgroupValues
			check(t, m.ConfigureCgroup(context.Background(), nodekit.CgroupArgs{Pod: pod, Container: c.Container, Values: &values}))
			mems := values.MemoryNodes.String()
			for _, id := range values.MemoryNodes.List() {
				if other, inUse := groups[id]; inUse && other != mems {
					t.Fatalf("node %d serves in both %s and %s", id, other, mems)
				}
				groups[id] = mems
			}
			for _, kind := range []v1.ResourceName{"memory", hugePages} {
				key := use{mems, kind}
				needed := lasting[key] + c.Resources.Limits.Name(kind, "").Value()>>30
				peak[key] = max(peak[key], needed)
				if c.Kind != podspec.Init {
					lasting[key] = needed
				}
			}
		}
		for key, amount := range peak {
			promised[key] += amount
		}
	}
	for id, mems := range groups {
		memory, pages := sizes(nodes[id])
		promised[use{mems, "memory"}] -= memory
		promised[use{mems, hugePages}] -= pages
	}
	for key, excess := range promised {
		if excess > 0 {
			t.Fatalf("nodes %q are promised %d GiB more of %s than they have", key.mems, excess, key.kind)
		}
	}
}
