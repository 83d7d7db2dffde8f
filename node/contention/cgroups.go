package contention

import (
	"fmt"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// cgroupTree finds and reads cgroups. Their paths are relative to a hierarchy's mount.
type cgroupTree struct {
	unified string // where the v2 tree is mounted
	memory  string // where the memory controller is
	oomFile string // its file with the count of kills
}

func openCgroupTree(mount string) (cgroupTree, error) {
	for _, tree := range []cgroupTree{
		{mount, mount, "memory.events"},
		{filepath.Join(mount, "unified"), filepath.Join(mount, "memory"), "memory.oom_control"},
	} {
		if _, err := os.Stat(filepath.Join(tree.unified, "cgroup.controllers")); err == nil {
			return tree, nil
		}
	}
	return cgroupTree{}, fmt.Errorf("no cgroup v2 tree is mounted at %s or %[1]s/unified", mount)
}

// children is empty for a cgroup that has gone.
func (t cgroupTree) children(cgroup string) (names []string) {
	entries, _ := os.ReadDir(filepath.Join(t.unified, cgroup))
	for _, entry := range entries {
		if entry.IsDir() {
			names = append(names, entry.Name())
		}
	}
	return names
}

// container returns the cgroup that containerd, CRI-O or Docker made in a pod's.
func (t cgroupTree) container(pod, id string) (string, bool) {
	for _, name := range t.children(pod) {
		switch strings.TrimSuffix(name, ".scope") {
		case id, "cri-containerd-" + id, "crio-" + id, "docker-" + id:
			return path.Join(pod, name), true
		}
	}
	return "", false
}

func (t cgroupTree) id(cgroup string) (cgroupID, bool) {
	var stat syscall.Stat_t
	err := syscall.Stat(filepath.Join(t.unified, cgroup), &stat)
	return cgroupID(stat.Ino), err == nil
}

type memoryStats struct {
	someStall, fullStall time.Duration
	oomKills             uint64
}

// since takes nil for nothing.
func (s memoryStats) since(earlier *memoryStats) memoryStats {
	if earlier == nil {
		return s
	}
	return memoryStats{s.someStall - earlier.someStall, s.fullStall - earlier.fullStall, s.oomKills - earlier.oomKills}
}

// readMemory keeps the last value of whatever can't be read, for the cgroup may
// have gone, and PSI may be off.
func (t cgroupTree) readMemory(cgroup string, last memoryStats) memoryStats {
	pressure, _ := os.ReadFile(filepath.Join(t.unified, cgroup, "memory.pressure"))
	events, _ := os.ReadFile(filepath.Join(t.memory, cgroup, t.oomFile))
	return memoryStats{
		someStall: max(last.someStall, time.Duration(lastNumber(string(pressure), "some"))*time.Microsecond),
		fullStall: max(last.fullStall, time.Duration(lastNumber(string(pressure), "full"))*time.Microsecond),
		oomKills:  max(last.oomKills, lastNumber(string(events), "oom_kill")),
	}
}

// lastNumber returns the number that ends the line that starts with key, as in
// "oom_kill 2" or "some avg10=0.00 total=17", or else 0.
func lastNumber(text, key string) uint64 {
	for line := range strings.Lines(text) {
		if rest, ok := strings.CutPrefix(strings.TrimSpace(line), key+" "); ok {
			if number, err := strconv.ParseUint(rest[strings.LastIndexByte(rest, '=')+1:], 10, 64); err == nil {
				return number
			}
		}
	}
	return 0
}
