package topologymanager_test

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/topologymanager"
)

var twoNodes = sysfsOf(firstNodes(2), pairedDistance)

func TestNewRejects(t *testing.T) {
	option := func(name, value string) topologymanager.Config {
		return topologymanager.Config{Policy: topologymanager.Restricted, Options: map[string]string{name: value}}
	}
	closest := configOf(topologymanager.Restricted, true)
	withFile := func(name, content string) fstest.MapFS {
		sysfs := maps.Clone(twoNodes)
		sysfs["devices/system/node/"+name] = &fstest.MapFile{Data: []byte(content)}
		return sysfs
	}
	for _, test := range []struct {
		config topologymanager.Config
		sysfs  fstest.MapFS
		want   string
	}{
		{topologymanager.Config{Policy: "Restricted"}, twoNodes, `topologyManagerPolicy: "Restricted" is not one of`},
		{topologymanager.Config{Scope: "node"}, twoNodes, `topologyManagerScope: "node" is neither`},
		{option("closest", "true"), twoNodes, `"closest" is neither`},
		{option("prefer-closest-numa-nodes", "yes"), twoNodes, `must be true or false, not "yes"`},
		{option("max-allowable-numa-nodes", "7"), twoNodes, `at least 8, not "7"`},
		{option("max-allowable-numa-nodes", "many"), twoNodes, `at least 8, not "many"`},
		{option("max-allowable-numa-nodes", "8"), sysfsOf(firstNodes(9), pairedDistance), "is 8, but the machine has 9"},
		{closest, withFile("node64/distance", ""), "NUMA node 64"},
		{closest, withFile("node1/distance", "10"), "node1/distance has 1 distances for 2 nodes"},
		{closest, withFile("node1/distance", "far 10"), `node1/distance: strconv.ParseUint: parsing "far"`},
	} {
		if _, err := topologymanager.New(test.config, topologymanager.Options{Sysfs: test.sysfs}); err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("%+v: got %v, want an error with %q", test.config, err, test.want)
		}
	}
}

func TestChoice(t *testing.T) {
	atLimit := topologymanager.Config{Policy: topologymanager.Restricted, Options: map[string]string{"max-allowable-numa-nodes": "9"}}
	twoWide := always(hintOf("cpu", 8, 4, 0, 4, 4, 4))
	for name, test := range map[string]struct {
		config topologymanager.Config
		sysfs  fstest.MapFS
		hinter hinterFunc
		want   string
	}{
		"lowest numbers":    {configOf(topologymanager.Restricted, false), sysfsOf(0b1111, pairedDistance), twoWide, "{1-2 true}"},
		"closest":           {configOf(topologymanager.Restricted, true), sysfsOf(0b1111, pairedDistance), twoWide, "{2-3 true}"},
		"at the node limit": {atLimit, sysfsOf(firstNodes(9), pairedDistance), twoWide, "{1-2 true}"},
		"no opinion":        {configOf(topologymanager.SingleNUMANode, false), twoNodes, always(), "{ true}"},
		"no NUMA in kernel": {configOf(topologymanager.Restricted, true), fstest.MapFS{}, always(hintOf("cpu", 1, 4, 4)), "{0 true}"},
		"none asks nobody":  {topologymanager.Config{}, twoNodes, nil, "{ false}"},
	} {
		t.Run(name, func(t *testing.T) {
			m := newManager(test.config, test.sysfs, test.hinter)
			check(t, admit(m, newPod("pod", "app")))
			if got := fmt.Sprint(m.Affinity("pod", "app")); got != test.want {
				t.Errorf("got %s, want %s", got, test.want)
			}
		})
	}
}

func TestScopes(t *testing.T) {
	pod := newPod("pod", "init", "a", "b")
	pod.Spec.EphemeralContainers = []v1.EphemeralContainer{{EphemeralContainerCommon: v1.EphemeralContainerCommon{Name: "debug"}}}
	for scope, want := range map[topologymanager.Scope][]string{
		topologymanager.ContainerScope: {"asked init after []", "asked a after [init]", "asked b after [a init]", "init on 1", "a on 2", "b on 3", "debug on "},
		topologymanager.PodScope:       {"asked the pod after []", "init on 1", "a on 1", "b on 1", "debug on "},
	} {
		var got []string
		// Each answer is for the next node.
		hinter := hinterFunc(func(args nodekit.NUMAArgs) ([]nodekit.NUMAHint, error) {
			name := "the pod"
			if args.Container != nil {
				name = args.Container.Name
			}
			if !args.Leaving.Has("old") {
				t.Error("the hinter is not told of the pod that leaves")
			}
			got = append(got, fmt.Sprintf("asked %s after %s", name, slices.Sorted(maps.Keys(args.Placed))))
			free := make([]int64, 4)
			free[len(got)] = 1
			return []nodekit.NUMAHint{hintOf("cpu", 1, 1, free...)}, nil
		})
		m := newManager(topologymanager.Config{Policy: topologymanager.SingleNUMANode, Scope: scope}, sysfsOf(0b1111, pairedDistance), hinter)
		check(t, m.ProposePod(t.Context(), nodekit.ProposeArgs{Pod: pod, Leaving: sets.New(newPod("old").UID)}))
		for _, name := range []string{"init", "a", "b", "debug"} {
			got = append(got, fmt.Sprintf("%s on %s", name, m.Affinity("pod", name).Nodes))
		}
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("scope %s (-want +got):\n%s", scope, diff)
		}
	}
}

func TestRefusalText(t *testing.T) {
	near, excluded := hintOf("example.com/gpu", 1, 1, 1, 1), hintOf("memory", 3<<30, 2<<30, 2<<30, 1<<30)
	near.Near, excluded.Excluded = []nodes{0b01, 0b10}, 0b10
	for want, hints := range map[string][]nodekit.NUMAHint{
		"cpu: 2 needs 1 node (free: 4 on node 0). hugepages-2Mi: 4Mi needs 1 node (free: 8Mi on node 1)": {
			hintOf("cpu", 2, 4, 4, 0), hintOf("hugepages-2Mi", 4<<20, 8<<20, 0, 8<<20),
		},
		"cpu: 4 should be on 1 node, but now needs 2 nodes (free: 3 on node 0, 2 on node 1)":                                                   {hintOf("cpu", 4, 4, 3, 2)},
		"cpu: 1 fits on no set of nodes (none is free)":                                                                                        {hintOf("cpu", 1, 4, 0, 0)},
		"example.com/gpu: 1 should be on 1 node, but now needs 2 nodes (free: 1 on node 0, 1 on node 1; its init containers' are on node 0-1)": {near},
		"memory: 3Gi fits on no set of nodes (free: 2Gi on node 0, 1Gi on node 1; node 1 can't be joined with others)":                         {excluded},
		"example.com/port fits on no set of nodes":                                                                                             {{Resource: "example.com/port", Excluded: 0b11}},
	} {
		for scope, what := range map[topologymanager.Scope]string{topologymanager.ContainerScope: "spec.initContainers[0] (init)", topologymanager.PodScope: "the pod"} {
			m := newManager(topologymanager.Config{Policy: topologymanager.Restricted, Scope: scope}, twoNodes, always(hints...))
			got, _ := errors.AsType[*nodekit.RefusalError](admit(m, newPod("pod", "init", "app")))
			message := "Resources cannot be allocated with Topology locality: under the policy restricted, no NUMA nodes suit all that " + what + " asks for. " + want
			if got == nil || got.Reason != "TopologyAffinityError" || got.Message != message {
				t.Errorf("got %v, want TopologyAffinityError with %q", got, message)
			}
		}
	}
}

func TestForgetsPodsThatFailOrEnd(t *testing.T) {
	var failure error
	m := newManager(configOf(topologymanager.BestEffort, false), twoNodes, hinterFunc(func(nodekit.NUMAArgs) ([]nodekit.NUMAHint, error) {
		return []nodekit.NUMAHint{hintOf("cpu", 1, 1, 0, 1)}, failure
	}))
	for _, uid := range []string{"stays", "ends", "fails"} {
		check(t, admit(m, newPod(uid, "app")))
	}
	check(t, m.ReleasePod(t.Context(), nodekit.EndArgs{UID: "ends"}))
	failure = errors.New("the plugin is away")
	if err := admit(m, newPod("fails", "app")); !errors.Is(err, failure) {
		t.Errorf("got %v, want the hinter's error", err)
	}
	if got := fmt.Sprint(m.Affinity("stays", "app"), m.Affinity("ends", "app"), m.Affinity("fails", "app")); got != "{1 true} { false} { false}" {
		t.Errorf("got %s, want a place for the first pod alone", got)
	}
}

func TestRestoreKeepsWhatThePolicyWouldRefuse(t *testing.T) {
	m := newManager(configOf(topologymanager.SingleNUMANode, false), sysfsOf(0b111, pairedDistance), always(hintOf("cpu", 2, 4, 0, 1, 1)))
	m.RestorePod(t.Context(), nodekit.RestoreArgs{Pod: newPod("pod", "app")})
	if got := m.Affinity("pod", "app"); got != (nodekit.NUMAAffinity{Nodes: 0b110}) {
		t.Errorf("got %v, want nodes 1-2, not preferred", got)
	}
}

func TestAlignsTheRealManagers(t *testing.T) {
	m := newMachine(configOf(topologymanager.SingleNUMANode, false), 2)
	m.devices = []nodekit.NUMAHint{hintOf("example.com/gpu", 1, 1, 0, 1)}
	pod := guaranteed("pod", 10, 8)
	// The second time, the hints come from what the pod holds.
	for range 2 {
		check(t, m.admit(pod))
		app := &pod.Spec.Containers[0]
		if got := fmt.Sprint(m.cpus.ExclusiveCPUs(pod, app), " ", m.memory.PinnedMemory(pod, app)[0].Nodes); got != "16-25 1" {
			t.Errorf("got CPUs and memory nodes %s, want those of the GPU", got)
		}
	}
	second := guaranteed("second", 10, 8)
	if err := m.admit(second); err == nil || !strings.Contains(err.Error(), "15 on node 0, 6 on node 1") {
		t.Errorf("got %v, want a refusal for lack of CPUs near the GPU", err)
	}
	check(t, m.release(pod))
	check(t, m.admit(second))
}

// Memory that a pod holds may be on more nodes than it would need now, as after a change of policy.
func TestMemoryThatIsHeldIsPreferred(t *testing.T) {
	m := newMachine(configOf(topologymanager.Restricted, false), 2)
	m.devices = []nodekit.NUMAHint{hintOf("example.com/gpu", 2, 1, 1, 1)}
	check(t, m.admit(guaranteed("pod", 20, 100)))
	check(t, m.admit(guaranteed("pod", 20, 8)))
}
