package cpumanager

import (
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/cpuset"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// onNodes returns a manager whose containers belong on the given nodes. The machine has two
// sockets of two NUMA nodes, whose CPUs are 0-1,8-9, then 2-3,10-11 and so on.
func onNodes(policy Policy, affinity map[string]nodekit.NUMANodes) *Manager {
	h := newHost(machine(2, 4, 4, 8, 2))
	return must(New(policy, h, Options{Topology: h.currentTopology, Affinity: func(_ types.UID, name string) nodekit.NUMAAffinity {
		return nodekit.NUMAAffinity{Nodes: affinity[name]}
	}}))
}

// highestFirst is a custom policy that knows nothing of NUMA.
type highestFirst struct{ Policy }

func (highestFirst) Pick(r Request) (cpuset.CPUSet, error) {
	return cpuset.New(r.Free.List()[r.Free.Size()-r.Count:]...), nil
}

func TestNUMAHints(t *testing.T) {
	type placed = map[string]nodekit.NUMAAffinity
	plain, pod := staticPolicy("0"), newPod("pod", "sidecar=1", "init=3", "a=2", "shares=500m", "b=1")
	for name, test := range map[string]struct {
		policy    Policy
		pod       *v1.Pod
		container string
		placed    placed
		leaving   types.UID
		want      string
	}{
		"a container":     {policy: plain, pod: pod, container: "a", want: "2 of [3 4 4 2]"},
		"the pod's peak":  {policy: plain, pod: newPod("pod", "sidecar=1", "init=3", "a=2"), want: "4 of [3 4 4 2]"},
		"shared CPUs":     {policy: plain, pod: pod, container: "shares"},
		"the policy none": {policy: none{}, pod: pod, container: "a"},
		"a pod leaves":    {policy: plain, pod: pod, container: "a", leaving: "old", want: "2 of [3 4 4 4]"},
		"held already":    {policy: plain, pod: newPod("old", "old=2"), container: "old", want: "2 of [0 0 0 2] near [3]"},
		"held by a pod":   {policy: plain, pod: newPod("old", "old=2"), want: "2 of [0 0 0 2] near [3]"},
		"after others":    {policy: plain, pod: pod, container: "a", placed: placed{"sidecar": {Nodes: 0b10}, "init": {Nodes: 0b100}}, want: "2 of [3 3 4 2] near [2]"},
		"all is reused":   {policy: plain, pod: newPod("pod", "init=2", "a=2", "b=1"), container: "b", placed: placed{"init": {Nodes: 0b10}, "a": {Nodes: 0b10}}, want: "1 of [3 2 4 2]"},
		"whole cores":     {policy: staticPolicy("0", optionWholeCores), pod: pod, container: "a", want: "2 of [2 4 4 2]"},
		"by socket":       {policy: staticPolicy("0", optionAlignSocket), pod: pod, container: "a", want: "2 of [3 4 2 4] sockets [0-1 2-3]"},
		"custom policy":   {policy: highestFirst{plain}, pod: pod, container: "a", want: "2 of [3 4 4 2]"},
		"no room before":  {policy: plain, pod: newPod("pod", "a=14", "b=1"), container: "b", placed: placed{"a": {}}, want: "spec.containers[0] (a) asks for 14 CPUs of its own"},
	} {
		t.Run(name, func(t *testing.T) {
			m := onNodes(test.policy, map[string]nodekit.NUMANodes{"old": 0b1000})
			check(t, admit(m, newPod("old", "old=2")))
			c, _ := podspec.Find(test.pod, test.container)
			hints, err := m.NUMAHints(t.Context(), nodekit.NUMAArgs{
				ProposeArgs: nodekit.ProposeArgs{Pod: test.pod, Leaving: sets.New(test.leaving)}, Container: c.Container, Placed: test.placed,
			})
			var got string
			if err != nil {
				got, _, _ = strings.Cut(err.Error(), ",")
			}
			for _, hint := range hints {
				var free []int64
				for id, supply := range hint.Needs[0].Supply {
					if supply.Nodes != nodekit.NUMANode(id) || supply.Total != 4 || hint.Excluded != ^nodekit.NUMANodes(0b1111) {
						t.Errorf("the hint does not describe the machine: %+v", hint)
					}
					free = append(free, supply.Free)
				}
				got += fmt.Sprintf("%d of %d near %s sockets %s", hint.Needs[0].Amount, free, hint.Near, hint.Sockets)
			}
			if got = strings.NewReplacer(" near []", "", " sockets []", "").Replace(got); got != test.want {
				t.Errorf("got %q, want %q", got, test.want)
			}
		})
	}
}

func TestAffinity(t *testing.T) {
	type nodes = map[string]nodekit.NUMANodes
	plain := staticPolicy("0")
	for name, test := range map[string]struct {
		policy     Policy
		containers []string
		affinity   nodes
		want       string
	}{
		"each on its node":   {plain, []string{"a=2", "b=4"}, nodes{"a": 0b1000, "b": 0b100}, "a=6,14 b=4-5,12-13"},
		"the rest elsewhere": {plain, []string{"a=6"}, nodes{"a": 0b1000}, "a=4,6-7,12,14-15"},
		"the node is full":   {plain, []string{"a=4", "b=2"}, nodes{"a": 0b1000, "b": 0b1000}, "a=6-7,14-15 b=4,12"},
		"by socket":          {staticPolicy("0", optionAlignSocket), []string{"a=6"}, nodes{"a": 0b1000}, "a=4-6,12-14"},
		"custom policy":      {highestFirst{plain}, []string{"a=2"}, nodes{"a": 0b10}, "a=10-11"},
		"init borrows":       {plain, []string{"init=4", "a=2"}, nodes{"init": 0b100, "a": 0b100}, "init=4-5,12-13 a=4,12"},
		// The app has only two CPUs on the init container's node.
		"init stays on its node": {plain, []string{"init=3", "a=6"}, nodes{"init": 0b100, "a": 0b110}, "init=4-5,12 a=2-4,10-12"},
	} {
		t.Run(name, func(t *testing.T) {
			m, pod := onNodes(test.policy, test.affinity), newPod("pod", test.containers...)
			check(t, admit(m, pod))
			var got []string
			for c := range podspec.All(pod) {
				got = append(got, fmt.Sprintf("%s=%s", c.Name, m.ExclusiveCPUs(pod, c.Container)))
			}
			if got := strings.Join(got, " "); got != test.want {
				t.Errorf("got %s, want %s", got, test.want)
			}
		})
	}
}
