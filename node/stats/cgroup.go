package stats

import (
	"cmp"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// noLimit is less than the number by which cgroup v1 means "max", and more than any limit.
const noLimit = 1 << 62

// hierarchy reads the cgroup filesystem, and only the few files that are wanted.
type hierarchy struct {
	mount   string
	unified bool // cgroup v2
}

func newHierarchy(mount string) hierarchy {
	_, err := os.Stat(filepath.Join(mount, "cgroup.controllers"))
	return hierarchy{mount, err == nil}
}

// dir is where a controller has the files of a cgroup.
func (h hierarchy) dir(controller, cgroup string) string {
	if h.unified {
		controller = ""
	}
	return filepath.Join(h.mount, controller, path.Clean("/"+cgroup))
}

// usage is the CPU and memory of a cgroup or container. Either may be nil.
type usage struct {
	cpu    *statsapi.CPUStats
	memory *statsapi.MemoryStats
	cache  *uint64 // bytes of page cache
}

// usage reads a cgroup. Memory is available only under a limit.
func (h hierarchy) usage(cgroup string) (usage, error) {
	cpu, cpuErr := h.cpu(cgroup)
	memory, cache, memoryErr := h.memory(cgroup)
	return usage{cpu, memory, cache}, cmp.Or(cpuErr, memoryErr)
}

func (h hierarchy) cpu(cgroup string) (*statsapi.CPUStats, error) {
	files := kernelFiles{dir: h.dir("cpuacct", cgroup)}
	var nanoseconds uint64
	if h.unified {
		nanoseconds = files.table("cpu.stat")["usage_usec"] * 1000
	} else {
		nanoseconds = files.number("cpuacct.usage")
	}
	if files.err != nil {
		return nil, files.err
	}
	return &statsapi.CPUStats{Time: metav1.Now(), UsageCoreNanoSeconds: &nanoseconds}, nil
}

func (h hierarchy) memory(cgroup string) (_ *statsapi.MemoryStats, cache *uint64, _ error) {
	files := kernelFiles{dir: h.dir("memory", cgroup)}
	stat := files.table("memory.stat")
	var used, limit, rss, file uint64
	var subtree string // prefixes the keys that count descendants too
	switch {
	case !h.unified:
		subtree, rss, file = "total_", stat["total_rss"], stat["total_cache"]
		used, limit = files.number("memory.usage_in_bytes"), files.number("memory.limit_in_bytes")
	case cgroup == "/": // which has neither a counter nor a limit
		rss, file = stat["anon"], stat["file"]
		used, limit = rss+file, noLimit
	default:
		rss, file = stat["anon"], stat["file"]
		used, limit = files.number("memory.current"), files.number("memory.max")
	}
	if files.err != nil {
		return nil, nil, files.err
	}
	workingSet := minus(used, stat[subtree+"inactive_file"])
	memory := &statsapi.MemoryStats{
		Time: metav1.Now(), UsageBytes: &used, WorkingSetBytes: &workingSet, RSSBytes: &rss,
		PageFaults: new(stat[subtree+"pgfault"]), MajorPageFaults: new(stat[subtree+"pgmajfault"]),
	}
	if limit < noLimit {
		memory.AvailableBytes = new(minus(limit, workingSet))
	}
	return memory, &file, nil
}

// tasks counts threads, each of which takes a process ID.
func (h hierarchy) tasks(cgroup string) (uint64, error) {
	files := kernelFiles{dir: h.dir("pids", cgroup)}
	count := files.number("pids.current")
	return count, files.err
}

// limits are a cgroup's limits, which are 0 if it has none, and what came of them.
type limits struct {
	time                      time.Time
	quota, period, throttled  time.Duration
	periods, throttledPeriods uint64
	memory, oomKills          uint64
}

// limits leaves at 0 what the kernel lacks, for bandwidth control is optional.
func (h hierarchy) limits(cgroup string) (limits, error) {
	cpu, memory := kernelFiles{dir: h.dir("cpu", cgroup)}, kernelFiles{dir: h.dir("memory", cgroup)}
	stat := cpu.table("cpu.stat")
	l := limits{time: time.Now(), periods: stat["nr_periods"], throttledPeriods: stat["nr_throttled"]}
	var quota, period uint64
	if h.unified {
		first, second, _ := strings.Cut(cpu.text("cpu.max"), " ")
		quota, period = cpu.parse("cpu.max", first), cpu.parse("cpu.max", second)
		l.throttled = time.Duration(stat["throttled_usec"]) * time.Microsecond
		l.memory, l.oomKills = memory.number("memory.max"), memory.table("memory.events")["oom_kill"]
	} else {
		quota, period = cpu.number("cpu.cfs_quota_us"), cpu.number("cpu.cfs_period_us")
		l.throttled = time.Duration(stat["throttled_time"])
		l.memory, l.oomKills = memory.number("memory.limit_in_bytes"), memory.table("memory.oom_control")["oom_kill"]
	}
	if l.period = time.Duration(period) * time.Microsecond; quota < noLimit {
		l.quota = time.Duration(quota) * time.Microsecond
	}
	if l.memory >= noLimit {
		l.memory = 0
	}
	return l, cmp.Or(memory.err, unlessGone(cpu.err))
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

// anyProcess returns a process of the cgroup, or 0.
func (h hierarchy) anyProcess(cgroup string) int {
	files := kernelFiles{dir: h.dir("memory", cgroup)}
	first, _, _ := strings.Cut(files.text("cgroup.procs"), "\n")
	pid, _ := strconv.Atoi(first)
	return pid
}

// kernelFiles reads the files of one directory, and keeps the first error.
type kernelFiles struct {
	dir string
	err error
}

func (f *kernelFiles) text(name string) string {
	content, err := os.ReadFile(filepath.Join(f.dir, name))
	f.err = cmp.Or(f.err, err)
	return strings.TrimSpace(string(content))
}

func (f *kernelFiles) number(name string) uint64 { return f.parse(name, f.text(name)) }

func (f *kernelFiles) parse(name, word string) uint64 {
	if word == "max" || word == "-1" {
		return noLimit
	}
	n, err := strconv.ParseUint(word, 10, 64)
	if err != nil && f.err == nil {
		f.err = fmt.Errorf("%s: %w", filepath.Join(f.dir, name), err)
	}
	return n
}

// table reads lines of a key and a number. It skips any others, which a newer kernel may add.
func (f *kernelFiles) table(name string) map[string]uint64 {
	table := map[string]uint64{}
	for line := range strings.SplitSeq(f.text(name), "\n") {
		key, word, _ := strings.Cut(line, " ")
		if n, err := strconv.ParseUint(word, 10, 64); err == nil {
			table[key] = n
		}
	}
	return table
}

// minus stops at 0, since counters that were read one after another may disagree.
func minus(a, b uint64) uint64 { return a - min(a, b) }
