package stats

import (
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

// hierarchy reads the cgroup filesystem.
type hierarchy struct {
	mount   string
	unified bool // cgroup v2
}

func newHierarchy(mount string) hierarchy {
	_, err := os.Stat(filepath.Join(mount, "cgroup.controllers"))
	return hierarchy{filepath.Clean(mount), err == nil}
}

// dir is where a controller has the files of a cgroup.
func (h hierarchy) dir(controller, cgroup string) string {
	cgroup = path.Clean("/" + strings.TrimPrefix(cgroup, "/"))
	if h.unified {
		return h.mount + cgroup
	}
	return h.mount + "/" + controller + cgroup
}

func (h hierarchy) open(controller, cgroup string) *kernelFiles {
	return openKernelFiles(h.dir(controller, cgroup))
}

// detail says how many of a cgroup's files are read. Each level includes those before it.
type detail int

const (
	cpuAndMemory detail = iota // for eviction
	withSwap                   // for /metrics/resource
	withPressure               // for /stats/summary
	everything                 // for /metrics/cadvisor
)

// usage reads a cgroup. It is an error if CPU time or memory is missing, but
// not if the kernel lacks any other figure.
func (h hierarchy) usage(cgroup string, wanted detail) (usage, error) {
	if h.unified {
		return h.usageV2(cgroup, wanted)
	}
	return h.usageV1(cgroup, wanted)
}

// tasks counts threads, each of which takes a process ID.
func (h hierarchy) tasks(cgroup string) figure {
	files := h.open("pids", cgroup)
	defer files.close()
	return files.number("pids.current")
}

// containers maps container IDs to the cgroups below a pod's. Runtimes name one
// ID, crio-ID or, under systemd, cri-containerd-ID.scope and crio-ID.scope.
func (h hierarchy) containers(pod string) (map[string]string, error) {
	entries, err := os.ReadDir(h.dir("memory", pod))
	byID := map[string]string{}
	for _, entry := range entries {
		if name := entry.Name(); entry.IsDir() && !strings.Contains(name, "conmon") { // CRI-O's monitor
			id := strings.TrimSuffix(name[strings.LastIndexByte(name, '-')+1:], ".scope")
			byID[id] = path.Join(pod, name)
		}
	}
	return byID, err
}

// cgroupIn returns the cgroup that a process's file /proc/PID/cgroup names. It is
// empty if CPU and memory are accounted in different ones, as they may be on v1.
func (h hierarchy) cgroupIn(file string) string {
	// Lines are like "4:cpu,cpuacct:/system.slice". That of v2 has no controller.
	find := func(controller string) string {
		for line := range strings.SplitSeq(file, "\n") {
			fields := strings.SplitN(line, ":", 3)
			if len(fields) == 3 && slices.Contains(strings.Split(fields[1], ","), controller) {
				return fields[2]
			}
		}
		return ""
	}
	if h.unified {
		return find("")
	}
	if cgroup := find("memory"); cgroup == find("cpuacct") {
		return cgroup
	}
	return ""
}
