package stats

import (
	"cmp"
	"slices"
	"strings"
	"time"
)

// userTick is the unit of cpuacct.stat, in nanoseconds. USER_HZ is 100 on every architecture that Go has.
const userTick = 1e9 / 100

func (h hierarchy) usageV1(cgroup string, wanted detail) (u usage, _ error) {
	cpuErr := h.readCPUV1(cgroup, wanted, &u.cpu)
	memoryErr := h.readMemoryV1(cgroup, wanted, &u.memory)
	if wanted < everything || !u.isMeasured() {
		return u, cmp.Or(cpuErr, memoryErr)
	}
	pids, blkio := h.open("pids", cgroup), h.open("blkio", cgroup)
	defer pids.close()
	defer blkio.close()
	u.threads, u.maxThreads = pids.number("pids.current"), pids.number("pids.max")
	u.disks = readDisksV1(blkio)
	return u, cmp.Or(cpuErr, memoryErr, pids.err, blkio.err)
}

func (h hierarchy) readCPUV1(cgroup string, wanted detail, c *cpuUsage) error {
	accounts := h.open("cpuacct", cgroup)
	defer accounts.close()
	c.total, c.time = accounts.number("cpuacct.usage"), time.Now()
	if !c.total.known || wanted < everything {
		return accounts.incomplete()
	}
	ticks := accounts.table("cpuacct.stat")
	c.user, c.system = ticks.get("user").times(userTick), ticks.get("system").times(userTick)

	files := h.open("cpu", cgroup)
	defer files.close()
	c.shares = files.number("cpu.shares")
	c.period = files.number("cpu.cfs_period_us")
	if c.quota = files.number("cpu.cfs_quota_us").ifLimited(); c.quota.known {
		stat := files.table("cpu.stat")
		c.periods, c.throttledPeriods = stat.get("nr_periods"), stat.get("nr_throttled")
		c.throttled = stat.get("throttled_time")
	}
	return cmp.Or(accounts.err, files.err)
}

func (h hierarchy) readMemoryV1(cgroup string, wanted detail, m *memoryUsage) error {
	files := h.open("memory", cgroup)
	defer files.close()
	stat := files.table("memory.stat")
	used, limit := files.number("memory.usage_in_bytes"), files.number("memory.limit_in_bytes")
	if err := files.incomplete(); err != nil {
		return err
	}
	// The keys with total_ count descendants too.
	*m = memoryUsage{
		time:         time.Now(),
		used:         used,
		rss:          stat.get("total_rss"),
		inactiveFile: stat.get("total_inactive_file"),
		faults:       stat.get("total_pgfault"),
		majorFaults:  stat.get("total_pgmajfault"),
	}
	m.setLimit(limit)
	if wanted < withSwap {
		return nil
	}
	m.swap = stat.get("total_swap") // absent if the kernel does not account for swap
	if m.swap.known {
		m.kernelSwapLimit = known(noLimit) // It is never below the limit on memory.
		if limit.ifLimited().known {
			m.kernelSwapLimit = files.number("memory.memsw.limit_in_bytes")
		}
		m.swapLimit = m.kernelSwapLimit.ifLimited().less(limit)
	}
	if wanted < everything {
		return files.err
	}
	m.cache, m.mapped, m.activeFile = stat.get("total_cache"), stat.get("total_mapped_file"), stat.get("total_active_file")
	m.ownFaults, m.ownMajorFaults = stat.get("pgfault"), stat.get("pgmajfault")
	m.peak = files.number("memory.max_usage_in_bytes")
	m.kernel = files.number("memory.kmem.usage_in_bytes")
	m.reservation = files.number("memory.soft_limit_in_bytes")
	m.limitHits = files.number("memory.failcnt")
	m.oomKills = files.table("memory.oom_control").get("oom_kill")
	return files.err
}

// readDisksV1 reads the counters of the throttling layer, which works under every I/O scheduler.
func readDisksV1(files *kernelFiles) (disks []diskIO) {
	// Lines are like "8:0 Read 4096". The last, "Total 4096", is of no device.
	each := func(name string, set func(disk *diskIO, operation int, n figure)) {
		for line := range strings.SplitSeq(files.text(name), "\n") {
			device, rest, _ := strings.Cut(line, " ")
			word, count, _ := strings.Cut(rest, " ")
			operation := slices.Index(operations[:], word)
			if operation < 0 {
				continue
			}
			i := slices.IndexFunc(disks, func(d diskIO) bool { return d.device == device })
			if i < 0 {
				i = len(disks)
				disks = append(disks, diskIO{device: device})
			}
			set(&disks[i], operation, parseFigure(count))
		}
	}
	each("blkio.throttle.io_service_bytes_recursive", func(disk *diskIO, operation int, n figure) { disk.bytes[operation] = n })
	if len(disks) == 0 {
		return nil
	}
	each("blkio.throttle.io_serviced_recursive", func(disk *diskIO, operation int, n figure) {
		switch operation {
		case opRead:
			disk.reads = n
		case opWrite:
			disk.writes = n
		}
	})
	return disks
}
