package cpumanager

import (
	"fmt"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/google/go-cmp/cmp"
)

type sysfs fstest.MapFS

func (s sysfs) put(name, content string) {
	s["devices/system/"+name] = &fstest.MapFile{Data: []byte(content + "\n")}
}

func (s sysfs) addCPU(id, socket int, siblings, l3 string) {
	dir := fmt.Sprint("cpu/cpu", id)
	s.put(dir+"/topology/physical_package_id", fmt.Sprint(socket))
	s.put(dir+"/topology/thread_siblings_list", siblings)
	s.put(dir+"/cache/index0/level", "1")
	s.put(dir+"/cache/index0/shared_cpu_list", siblings)
	if l3 != "" {
		s.put(dir+"/cache/index1/level", "3")
		s.put(dir+"/cache/index1/shared_cpu_list", l3)
	}
}

// unevenSysfs has gaps in every numbering, a core of one thread, an offline sibling
// that is still listed, and a NUMA node with only memory.
func unevenSysfs() sysfs {
	s := sysfs{}
	s.put("cpu/online", "0-2,8-9,11")
	s.addCPU(0, 0, "0,8", "0-1,8")
	s.addCPU(8, 0, "0,8", "0-1,8")
	s.addCPU(1, 0, "1", "0-1,8")
	s.addCPU(2, 0, "2,10", "2,10")
	s.addCPU(9, 3, "9,11", "9,11")
	s.addCPU(11, 3, "9,11", "9,11")
	s.put("cpu/cpu10/online", "0")
	s.put("node/online", "0,2,5")
	s.put("node/node0/cpulist", "0-2,8,10")
	s.put("node/node2/cpulist", "9,11")
	s.put("node/node5/cpulist", "")
	return s
}

func TestReadTopology(t *testing.T) {
	bare := sysfs{}
	bare.put("cpu/online", "1-3")
	bare.addCPU(1, -1, "1", "")
	bare.addCPU(2, -1, "2", "")
	for name, c := range map[string]struct {
		sysfs sysfs
		want  []CPU
	}{
		"uneven": {unevenSysfs(), []CPU{
			{ID: 0}, {ID: 1, Core: 1}, {ID: 2, Core: 2, L3: 2}, {ID: 8},
			{ID: 9, Core: 9, L3: 9, NUMANode: 2, Socket: 3}, {ID: 11, Core: 9, L3: 9, NUMANode: 2, Socket: 3},
		}},
		"no NUMA, L3 or socket": {bare, []CPU{{ID: 1, Core: 1, L3: 1, Socket: -1}, {ID: 2, Core: 2, L3: 1, Socket: -1}, {ID: 3, Core: 3, L3: 3}}},
	} {
		if diff := cmp.Diff(c.want, must(readTopology(fstest.MapFS(c.sysfs))).CPUs()); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
}

func TestBadSysfsNamesTheFile(t *testing.T) {
	for _, c := range []struct{ file, content, want string }{
		{"cpu/online", "0-2,x", "cpu/online"},
		{"cpu/online", "0-99999999999999999999", "beyond 8192 CPUs"},
		{"cpu/online", strings.Repeat("0-8000,", 1000), "beyond 8192 CPUs"},
		{"cpu/cpu2/topology/physical_package_id", "", "cpu2/topology/physical_package_id"},
		{"cpu/online", "", "needs a CPU"},
		{"cpu/cpu9/topology/thread_siblings_list", "11-9", "cpu9/topology/thread_siblings_list"},
		{"cpu/cpu9/cache/index1/level", "L3", "cpu9/cache/index1/level"},
		{"node/node2/cpulist", "-", "node2/cpulist"},
	} {
		s := unevenSysfs()
		s.put(c.file, c.content)
		if _, err := readTopology(fstest.MapFS(s)); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s = %.20q: got %v, want %s", c.file, c.content, err, c.want)
		}
	}
}

func TestFollowSysfs(t *testing.T) {
	s := unevenSysfs()
	read := followSysfs(fstest.MapFS(s))
	if first, second := must(read()), must(read()); first != second {
		t.Error("an unchanged machine was read again")
	}
	s.put("cpu/online", "0-2")
	if got := must(read()).Online().String(); got != "0-2" {
		t.Errorf("online CPUs are %s", got)
	}
}

func TestBadTopology(t *testing.T) {
	for _, cpus := range [][]CPU{nil, {{ID: -1}}, {{ID: maxCPUs}}, {{ID: 1}, {ID: 0}, {ID: 1}}} {
		if _, err := NewTopology(cpus); err == nil {
			t.Errorf("%v was accepted", cpus)
		}
	}
}

// FuzzReadTopology requires that whatever is read can be allocated from, to the last CPU.
func FuzzReadTopology(f *testing.F) {
	f.Add("0-2,8-9,11", "0,8", "0-1,8", "9,11", "0")
	f.Add("0,9", "0-11", "", "0-8191", "-1")
	f.Add("8-9", "1", "9", "8", "7")
	f.Fuzz(func(t *testing.T, online, siblings, l3, node, socket string) {
		s := unevenSysfs()
		s.put("cpu/online", online)
		s.put("cpu/cpu0/topology/thread_siblings_list", siblings)
		s.put("cpu/cpu0/cache/index1/shared_cpu_list", l3)
		s.put("node/node2/cpulist", node)
		s.put("cpu/cpu8/topology/physical_package_id", socket)
		topology, err := readTopology(fstest.MapFS(s))
		if err != nil {
			return
		}
		for _, how := range []strategy{{}, {wholeCores: true, alignL3: true, alignSocket: true}, {acrossCores: true}, {acrossNodes: true}} {
			if got, _ := how.pick(topology, topology.online, topology.online.Size()); !same(got, topology.online) {
				t.Errorf("%+v picked %s of %s", how, got, topology.online)
			}
		}
	})
}
