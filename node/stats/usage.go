package stats

import (
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"
)

// A figure is a measured number. The zero value is unknown, and is never served as 0.
type figure struct {
	n     uint64
	known bool
}

func known(n uint64) figure { return figure{n, true} }

// noLimit is less than the number by which cgroup v1 means "max", and more than any limit.
const noLimit = 1 << 62

func figureOf(n *uint64) figure { return figure{ptr.Deref(n, 0), n != nil} }

func (f figure) pointer() *uint64 {
	if !f.known {
		return nil
	}
	return new(f.n)
}

func (f figure) times(factor uint64) figure { return figure{f.n * factor, f.known} }

func (f figure) plus(g figure) figure { return figure{f.n + g.n, f.known && g.known} }

// less stops at 0, as minus does.
func (f figure) less(g figure) figure { return figure{minus(f.n, g.n), f.known && g.known} }

// minus stops at 0, since counters that were read one after another may disagree.
func minus(a, b uint64) uint64 { return a - min(a, b) }

// ifLimited is unknown for a limit that is not set.
func (f figure) ifLimited() figure {
	if f.n >= noLimit {
		return figure{}
	}
	return f
}

// zeroIfUnlimited is how cAdvisor shows a limit.
func (f figure) zeroIfUnlimited() figure { return figure{f.ifLimited().n, f.known} }

// usage is what a cgroup or container uses, and may use.
type usage struct {
	cpu    cpuUsage
	memory memoryUsage

	ioPressure          *statsapi.PSIStats
	disks               []diskIO
	threads, maxThreads figure
}

// isMeasured reports whether both CPU and memory are known.
func (u *usage) isMeasured() bool { return u.cpu.total.known && u.memory.workingSet.known }

type cpuUsage struct {
	time                time.Time
	total, user, system figure // nanoseconds
	pressure            *statsapi.PSIStats

	shares figure
	period figure // microseconds
	// These are known only under a CPU limit.
	quota                     figure // microseconds
	periods, throttledPeriods figure
	throttled                 figure // nanoseconds
}

// memoryUsage is in bytes, but for the counts of events.
type memoryUsage struct {
	time                             time.Time
	used, workingSet, peak           figure
	rss, kernel                      figure
	cache, mapped                    figure
	activeFile, inactiveFile         figure
	faults, majorFaults              figure
	ownFaults, ownMajorFaults        figure // without those of descendants, if the kernel tells them apart
	limit, reservation               figure
	available                        figure // known only under a limit
	limitHits, oomKills              figure
	swap, swapLimit, kernelSwapLimit figure // On cgroup v1, the kernel's limit is on memory and swap together.
	pressure                         *statsapi.PSIStats
}

// setLimit sets the limit, and what follows from it and from used and inactiveFile.
func (m *memoryUsage) setLimit(limit figure) {
	m.limit = limit
	m.workingSet = m.used.less(known(m.inactiveFile.n))
	m.available = limit.ifLimited().less(m.workingSet)
}

// diskIO is what a cgroup has asked of one block device.
type diskIO struct {
	// device is the major and minor number, as in "8:0".
	device        string
	reads, writes figure
	bytes         [len(operations)]figure
}

// operations are the kinds of disk I/O, by their names in cgroup v1. v2 has the first two.
var operations = [...]string{opRead: "Read", opWrite: "Write", "Sync", "Async", "Discard", "Total"}

const (
	opRead = iota
	opWrite
)

func (u *usage) cpuStats() *statsapi.CPUStats {
	if !u.cpu.total.known {
		return nil
	}
	return &statsapi.CPUStats{Time: metav1.NewTime(u.cpu.time), UsageCoreNanoSeconds: u.cpu.total.pointer(), PSI: u.cpu.pressure}
}

func (u *usage) memoryStats() *statsapi.MemoryStats {
	m := &u.memory
	if !m.workingSet.known {
		return nil
	}
	return &statsapi.MemoryStats{
		Time:            metav1.NewTime(m.time),
		AvailableBytes:  m.available.pointer(),
		UsageBytes:      m.used.pointer(),
		WorkingSetBytes: m.workingSet.pointer(),
		RSSBytes:        m.rss.pointer(),
		PageFaults:      m.faults.pointer(),
		MajorPageFaults: m.majorFaults.pointer(),
		PSI:             m.pressure,
	}
}

func (u *usage) swapStats() *statsapi.SwapStats {
	m := &u.memory
	if !m.swap.known {
		return nil
	}
	available := m.swapLimit.ifLimited().less(m.swap)
	return &statsapi.SwapStats{Time: metav1.NewTime(m.time), SwapUsageBytes: m.swap.pointer(), SwapAvailableBytes: available.pointer()}
}

func (u *usage) ioStats() *statsapi.IOStats {
	if u.ioPressure == nil {
		return nil
	}
	return &statsapi.IOStats{Time: metav1.NewTime(u.cpu.time), PSI: u.ioPressure}
}

func (c container) stats(u *usage) statsapi.ContainerStats {
	return statsapi.ContainerStats{
		Name: c.name, StartTime: metav1.NewTime(c.started),
		CPU: u.cpuStats(), Memory: u.memoryStats(), Swap: u.swapStats(), IO: u.ioStats(),
	}
}
