package cpumanager

import (
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/cpuset"
)

func TestPick(t *testing.T) {
	var (
		small    = machine(1, 1, 1, 4, 2)  // cores {0,4} {1,5} {2,6} {3,7}
		dual     = machine(2, 2, 2, 8, 2)  // sockets 0-3,8-11 and 4-7,12-15
		quadrant = machine(2, 4, 4, 16, 1) // nodes of 4 CPUs, two in each socket
		wideNode = machine(4, 2, 4, 16, 1) // sockets of 4 CPUs, two in each node
		chiplets = machine(1, 1, 4, 16, 1) // L3 groups of 4 CPUs
		adjacent = withCores("0-1", "2-3", "4-5", "6-7")
		hybrid   = withCores("0", "1-2", "3-4", "5")
		uneven   = withCores("0-1", "2-4", "5-7")
	)
	for _, c := range []struct {
		name     string
		topology *Topology
		options  string
		free     string
		count    int
		want     string
	}{
		{"a core before threads", small, "", "1-7", 2, "1,5"},
		{"a thread fills a used core", small, "", "1-7", 1, "4"},
		{"a core and then a thread", small, "", "1-7", 3, "1,4-5"},
		{"stray threads", small, "", "1-3", 3, "1-3"},
		{"a whole socket", dual, "", "1-15", 8, "4-7,12-15"},
		{"a whole socket and the rest", dual, "", "1-15", 10, "1,4-7,9,12-15"},
		{"the fuller socket first", dual, "", "0-3,6-11,14-15", 2, "6,14"},
		{"a socket before nodes", quadrant, "", "1-15", 8, "8-15"},
		{"a node in the fuller socket", quadrant, "", "0-11,13-15", 4, "8-11"},
		{"a node before sockets", wideNode, "", "1-15", 8, "8-15"},

		{"no stray threads", small, optionWholeCores, "1-6", 4, "1-2,5-6"},
		{"no half core", small, optionWholeCores, "0-7", 3, ""},
		{"too few whole cores", small, optionWholeCores, "1-5", 4, ""},
		{"a narrow core is whole", hybrid, optionWholeCores, "0-5", 1, "0"},
		{"a narrow core is passed over", hybrid, optionWholeCores, "0-4", 4, "1-4"},
		{"only one sum works", uneven, optionWholeCores, "0-7", 6, "2-7"},
		{"no sum works", uneven, optionWholeCores, "0-7", 4, ""},

		{"plain packing spans caches", chiplets, "", "2-15", 3, "2-4"},
		{"one cache", chiplets, optionAlignL3, "2-15", 3, "4-6"},
		{"a whole cache and the fullest that fits", chiplets, optionAlignL3, "3-11,14-15", 6, "4-7,14-15"},
		{"no cache fits", chiplets, optionAlignL3, "2-3,6-7", 3, "2-3,6"},

		{"one node is enough", quadrant, optionAcrossNodes, "1-15", 3, "4-6"},
		{"two equal halves", quadrant, optionAcrossNodes, "1-15", 6, "4-6,8-10"},
		{"the emptiest takes the remainder", quadrant, optionAcrossNodes, "1-7", 5, "1-2,4-6"},
		{"three when two won't do", quadrant, optionAcrossNodes, "1-3,5-7,9-11", 8, "1-3,5-7,9-10"},
		{"packed if no split is even", quadrant, optionAcrossNodes, "3-7", 5, "3-7"},
		{"halves in whole cores", dual, optionAcrossNodes + " " + optionWholeCores, "1-15", 10, "1-2,4-6,9-10,12-14"},

		{"a thread of each core", small, optionAcrossCores, "1-3,5-7", 3, "1-3"},
		{"also where siblings are adjacent", adjacent, optionAcrossCores, "1-7", 3, "2,4,6"},
		{"then second threads", adjacent, optionAcrossCores, "1-7", 5, "1-4,6"},

		{"plain packing spans sockets", quadrant, "", "6-10,13-15", 4, "6-9"},
		{"one socket", quadrant, optionAlignSocket, "6-10,13-15", 4, "8-10,13"},
		{"the fullest socket that fits", quadrant, optionAlignSocket, "6-10,13-15", 2, "6-7"},
		{"two sockets if need be", quadrant, optionAlignSocket, "6-10,13-15", 7, "6-10,13-14"},
		{"nodes of one socket", quadrant, optionAlignSocket + " " + optionAcrossNodes, "3-11,13-15", 6, "8-10,13-15"},
	} {
		got, err := staticPolicy("0", strings.Fields(c.options)...).Pick(Request{Topology: c.topology, Free: set(c.free), Count: c.count})
		if got.String() != c.want || (err == nil) != (c.want != "") {
			t.Errorf("%s [%s]: got %q, %v; want %q", c.name, c.options, got, err, c.want)
		}
	}
}

func TestPools(t *testing.T) {
	small := machine(1, 1, 1, 4, 2)
	for _, c := range []struct {
		name     string
		topology *Topology
		config   PolicyConfig
		want     string // shared, assignable
	}{
		{"by count", small, PolicyConfig{ReservedMilliCPU: 1001}, "0-7 1-3,5-7"},
		{"an empty set is no set", small, PolicyConfig{ReservedCPUs: cpuset.New(), ReservedMilliCPU: 1}, "0-7 1-7"},
		{"a set wins", small, PolicyConfig{ReservedCPUs: set("7"), ReservedMilliCPU: 2000}, "0-7 0-6"},
		{"a sibling is offline", without(small, set("4")), PolicyConfig{ReservedMilliCPU: 2000}, "0-3,5-7 2-3,5-7"},
		{"more than there are", small, PolicyConfig{ReservedMilliCPU: 1 << 62}, "0-7 "},
		{"whole cores don't apply", small, PolicyConfig{ReservedMilliCPU: 1000, Options: switchedOn(optionWholeCores)}, "0-7 1-7"},
		{"spread as by the kubelet", withCores("0-1", "2-3"), PolicyConfig{ReservedMilliCPU: 2000, Options: switchedOn(optionAcrossCores)}, "0-3 2-3"},
		{"strict", small, PolicyConfig{ReservedCPUs: set("0,4"), Options: switchedOn(optionStrict)}, "1-3,5-7 1-3,5-7"},
		{"strict, but nothing else is online", small, PolicyConfig{ReservedCPUs: set("0-7"), Options: switchedOn(optionStrict)}, "0-7 "},
		{"switched off", small, PolicyConfig{ReservedCPUs: set("0"), Options: map[string]string{optionStrict: "False"}}, "0-7 1-7"},
	} {
		c.config.Name = "static"
		pools := must(must(NewPolicy(c.config)).Pools(c.topology))
		if got := fmt.Sprint(pools.Shared, " ", pools.Assignable); got != c.want {
			t.Errorf("%s: got %q, want %q", c.name, got, c.want)
		}
	}
}

func TestDemand(t *testing.T) {
	burstable := newPod("p", "app=2", "other=1")
	burstable.Spec.Containers[1].Resources.Limits = nil
	podLevel := newPod("p", "app=2")
	podLevel.Spec.Resources = &podLevel.Spec.Containers[0].Resources
	for name, c := range map[string]struct {
		pod  *v1.Pod
		want int
	}{
		"whole": {newPod("p", "app=2", "other=100m"), 2}, "in millicores": {newPod("p", "app=3000m"), 3},
		"a fraction": {newPod("p", "app=2001m"), 0}, "Burstable": {burstable, 0}, "pod-level": {podLevel, 0},
	} {
		if got := staticPolicy("0").Demand(c.pod, &c.pod.Spec.Containers[0]); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}

func TestBadConfig(t *testing.T) {
	with := func(options map[string]string) PolicyConfig {
		return PolicyConfig{Name: "static", ReservedMilliCPU: 1, Options: options}
	}
	for want, config := range map[string]PolicyConfig{
		`cpuManagerPolicy: "Static" is neither`:            {Name: "Static"},
		"needs reservedSystemCPUs":                         {Name: "static"},
		`"none" has no options`:                            {Options: switchedOn(optionStrict)},
		`"full-pcpus" is not one of`:                       with(switchedOn("full-pcpus")),
		`must be true or false, not "yes"`:                 with(map[string]string{optionStrict: "yes"}),
		"cores can't be combined with full-pcpus-only":     with(switchedOn(optionAcrossCores, optionWholeCores)),
		"cores can't be combined with distribute":          with(switchedOn(optionAcrossCores, optionAcrossNodes)),
		"cores can't be combined with prefer":              with(switchedOn(optionAcrossCores, optionAlignL3)),
		"uncorecache can't be combined with distribute":    with(switchedOn(optionAlignL3, optionAcrossNodes)),
		"machine with more sockets (2) than NUMA nodes (1": with(switchedOn(optionAlignSocket)),
	} {
		policy, err := NewPolicy(config)
		if err == nil {
			h := newHost(machine(2, 1, 2, 4, 1))
			_, err = New(policy, h, Options{Topology: h.currentTopology})
		}
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

// BenchmarkAllocate admits and releases one pod on a fragmented machine with 512 CPUs
// in 16 NUMA nodes, beside 1,100 others. It leaves out the state file, whose cost is the disk's.
func BenchmarkAllocate(b *testing.B) {
	h := newHost(machine(4, 16, 32, 256, 2))
	for _, options := range []string{
		"", optionWholeCores, optionStrict, optionAlignL3, optionAcrossNodes, optionAcrossCores, optionAlignSocket,
		optionWholeCores + "+" + optionAcrossNodes + "+" + optionAlignSocket,
	} {
		for _, count := range []int{2, 50, 302} {
			b.Run(fmt.Sprintf("options=%s/cpus=%d", options, count), func(b *testing.B) {
				policy := staticPolicy("0,17,40-42,99,130,201,250,300", strings.FieldsFunc(options, func(r rune) bool { return r == '+' })...)
				m := must(New(policy, h, Options{Topology: h.currentTopology}))
				for i := range 20 {
					check(b, admit(m, newPod(fmt.Sprint(i), "app=4")))
				}
				for i := 20; i < 1100; i++ {
					check(b, admit(m, newPod(fmt.Sprint(i), "app=100m")))
				}
				pod := newPod("p", fmt.Sprint("app=", count))
				for b.Loop() {
					check(b, admit(m, pod))
					check(b, h.end(m, pod.UID))
				}
			})
		}
	}
}
