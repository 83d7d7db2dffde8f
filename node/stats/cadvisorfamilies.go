package stats

import (
	"slices"
	"strings"

	"github.com/prometheus/procfs"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// cadvisorFamilies names the figures of a [cadvisorScrape].
type cadvisorFamilies struct{ *collector[*cadvisorScrape] }

// containerFamily has the labels of a subject, and then more.
func containerFamily(k kind, name, help string, more ...string) *family {
	return newFamily(k, "container_"+name, help, slices.Concat(subjectLabels, more)...)
}

// perSubject adds a family that may have series for each subject.
func (c cadvisorFamilies) perSubject(f *family, series func(*page, *subject)) {
	c.add(f, func(p *page, scrape *cadvisorScrape) {
		for _, s := range scrape.subjects {
			series(p, s)
		}
	})
}

// simple adds a family with one series for each subject whose value is known.
func (c cadvisorFamilies) simple(k kind, name, help string, value func(*subject) point) {
	c.perSubject(containerFamily(k, name, help), func(p *page, s *subject) { p.add(s.labels, value(s)) })
}

// spec adds a setting, which has no timestamp.
func (c cadvisorFamilies) spec(name, help string, value func(*subject) figure) {
	c.simple(gaugeKind, "spec_"+name, help, func(s *subject) point { return value(s).untimed() })
}

func (c cadvisorFamilies) addCPU() {
	c.perSubject(containerFamily(counterKind, "cpu_usage_seconds_total", "CPU time used, in core-seconds.", "cpu"),
		func(p *page, s *subject) { p.add(s.labels, s.cpu.total.secondsAt(s.cpu.time), "total") })
	c.simple(counterKind, "cpu_user_seconds_total", "CPU time used outside the kernel.",
		func(s *subject) point { return s.cpu.user.secondsAt(s.cpu.time) })
	c.simple(counterKind, "cpu_system_seconds_total", "CPU time used in the kernel.",
		func(s *subject) point { return s.cpu.system.secondsAt(s.cpu.time) })
	c.simple(counterKind, "cpu_cfs_periods_total", "Periods of the CPU limit in which anything ran.",
		func(s *subject) point { return s.cpu.periods.at(s.cpu.time) })
	c.simple(counterKind, "cpu_cfs_throttled_periods_total", "Periods in which the CPU limit was reached.",
		func(s *subject) point { return s.cpu.throttledPeriods.at(s.cpu.time) })
	c.simple(counterKind, "cpu_cfs_throttled_seconds_total", "Time spent held back by the CPU limit.",
		func(s *subject) point { return s.cpu.throttled.secondsAt(s.cpu.time) })

	c.spec("cpu_quota", "Microseconds of CPU time allowed in each period.", func(s *subject) figure { return s.cpu.quota })
	c.spec("cpu_period", "Length of a period of the CPU limit, in microseconds.", func(s *subject) figure { return s.cpu.period })
	c.spec("cpu_shares", "The claim on contended CPUs, in the shares of cgroup v1.", func(s *subject) figure { return s.cpu.shares })
}

func (c cadvisorFamilies) addMemory() {
	add := func(k kind, name, help string, value func(*memoryUsage) figure) {
		c.simple(k, name, help, func(s *subject) point { return value(&s.memory).at(s.memory.time) })
	}
	bytes := func(name, help string, value func(*memoryUsage) figure) { add(gaugeKind, "memory_"+name, help, value) }

	bytes("usage_bytes", "Memory used, with all page cache.", func(m *memoryUsage) figure { return m.used })
	bytes("max_usage_bytes", "The most memory that was ever used.", func(m *memoryUsage) figure { return m.peak })
	bytes("working_set_bytes", "Memory used, less inactive page cache.", func(m *memoryUsage) figure { return m.workingSet })
	bytes("rss", "Bytes of anonymous memory.", func(m *memoryUsage) figure { return m.rss })
	bytes("cache", "Bytes of page cache.", func(m *memoryUsage) figure { return m.cache })
	bytes("mapped_file", "Bytes of page cache that processes have mapped.", func(m *memoryUsage) figure { return m.mapped })
	bytes("total_active_file_bytes", "Page cache that was used lately.", func(m *memoryUsage) figure { return m.activeFile })
	bytes("total_inactive_file_bytes", "Page cache that is reclaimed first.", func(m *memoryUsage) figure { return m.inactiveFile })
	bytes("kernel_usage", "Bytes of the kernel's memory.", func(m *memoryUsage) figure { return m.kernel })
	bytes("swap", "Bytes of swap.", func(m *memoryUsage) figure { return m.swap })
	add(counterKind, "memory_failcnt", "Times that the memory limit was reached.", func(m *memoryUsage) figure { return m.limitHits })
	add(counterKind, "oom_events_total", "Processes killed for want of memory.", func(m *memoryUsage) figure { return m.oomKills })
	c.perSubject(containerFamily(counterKind, "memory_failures_total", "Page faults.", "failure_type", "scope"), func(p *page, s *subject) {
		m := &s.memory
		p.add(s.labels, m.ownFaults.at(m.time), "pgfault", "container")
		p.add(s.labels, m.faults.at(m.time), "pgfault", "hierarchy")
		p.add(s.labels, m.ownMajorFaults.at(m.time), "pgmajfault", "container")
		p.add(s.labels, m.majorFaults.at(m.time), "pgmajfault", "hierarchy")
	})

	c.spec("memory_limit_bytes", "The memory limit, or 0 if there is none.",
		func(s *subject) figure { return s.memory.limit.zeroIfUnlimited() })
	c.spec("memory_reservation_limit_bytes", "Memory that is reclaimed last, or 0 if there is none.",
		func(s *subject) figure { return s.memory.reservation.zeroIfUnlimited() })
	c.spec("memory_swap_limit_bytes", "The limit on swap, which on cgroup v1 includes memory, or 0 if there is none.",
		func(s *subject) figure { return s.memory.kernelSwapLimit.zeroIfUnlimited() })
}

func (c cadvisorFamilies) addPressure() {
	add := func(resource, what string, pressure func(*subject) *statsapi.PSIStats) {
		counter := func(state, help string, total func(*statsapi.PSIStats) uint64) {
			c.simple(counterKind, "pressure_"+resource+"_"+state+"_seconds_total", help, func(s *subject) point {
				if stats := pressure(s); stats != nil {
					return known(total(stats)).times(microsecond).secondsAt(s.cpu.time)
				}
				return point{}
			})
		}
		counter("waiting", "Time in which some thread waited for "+what+".", func(s *statsapi.PSIStats) uint64 { return s.Some.Total })
		counter("stalled", "Time in which every thread that had work waited for "+what+".", func(s *statsapi.PSIStats) uint64 { return s.Full.Total })
	}
	add("cpu", "a CPU", func(s *subject) *statsapi.PSIStats { return s.cpu.pressure })
	add("memory", "memory", func(s *subject) *statsapi.PSIStats { return s.memory.pressure })
	add("io", "I/O", func(s *subject) *statsapi.PSIStats { return s.ioPressure })
}

func (c cadvisorFamilies) addProcesses() {
	gauge := func(name, help string, value func(*subject) figure) {
		c.simple(gaugeKind, name, help, func(s *subject) point { return value(s).at(s.cpu.time) })
	}
	gauge("processes", "Processes in the container.", func(s *subject) figure { return s.processes })
	gauge("threads", "Threads, each of which takes a process ID.", func(s *subject) figure { return s.threads })
	gauge("threads_max", "The limit on threads, or 0 if there is none.", func(s *subject) figure { return s.maxThreads.zeroIfUnlimited() })
	gauge("file_descriptors", "Descriptors that the container's processes have open.", func(s *subject) figure { return s.descriptors })
	gauge("sockets", "Those of its descriptors that are sockets.", func(s *subject) figure { return s.sockets })
	c.perSubject(containerFamily(gaugeKind, "ulimits_soft", "A soft limit of the container's first process.", "ulimit"),
		func(p *page, s *subject) { p.add(s.labels, s.softLimit.at(s.cpu.time), "max_open_files") })

	// What has gone has no CPU time, and neither of these.
	c.simple(gaugeKind, "start_time_seconds", "When the container started, in seconds since 1970.", func(s *subject) point {
		if !s.cpu.total.known {
			return point{}
		}
		return unixTime(s.started).untimed()
	})
	gauge("last_seen", "When the container was last measured, in seconds since 1970.", func(s *subject) figure {
		return figure{uint64(s.cpu.time.Unix()), s.cpu.total.known}
	})
}

func (c cadvisorFamilies) addNetwork() {
	add := func(name string, count func(*procfs.NetDevLine) uint64) {
		f := containerFamily(counterKind, "network_"+name+"_total", "The interface's count of "+name+".", "interface")
		c.add(f, func(p *page, scrape *cadvisorScrape) {
			for _, n := range scrape.networks {
				for i := range n.interfaces {
					p.add(n.labels, known(count(&n.interfaces[i])).at(n.time), n.interfaces[i].Name)
				}
			}
		})
	}
	add("receive_bytes", func(n *procfs.NetDevLine) uint64 { return n.RxBytes })
	add("receive_packets", func(n *procfs.NetDevLine) uint64 { return n.RxPackets })
	add("receive_packets_dropped", func(n *procfs.NetDevLine) uint64 { return n.RxDropped })
	add("receive_errors", func(n *procfs.NetDevLine) uint64 { return n.RxErrors })
	add("transmit_bytes", func(n *procfs.NetDevLine) uint64 { return n.TxBytes })
	add("transmit_packets", func(n *procfs.NetDevLine) uint64 { return n.TxPackets })
	add("transmit_packets_dropped", func(n *procfs.NetDevLine) uint64 { return n.TxDropped })
	add("transmit_errors", func(n *procfs.NetDevLine) uint64 { return n.TxErrors })
}

// eachDisk visits the disk I/O of every subject, on the devices that are still there.
func (scrape *cadvisorScrape) eachDisk(visit func(s *subject, disk *diskIO, path string)) {
	for _, s := range scrape.subjects {
		for i := range s.disks {
			if path := scrape.devices.path(s.disks[i].device); path != "" {
				visit(s, &s.disks[i], path)
			}
		}
	}
}

// addDiskIO adds what cgroups have asked of block devices.
func (c cadvisorFamilies) addDiskIO() {
	f := containerFamily(counterKind, "blkio_device_usage_total", "Bytes of I/O, by operation.", "device", "major", "minor", "operation")
	c.add(f, func(p *page, scrape *cadvisorScrape) {
		scrape.eachDisk(func(s *subject, disk *diskIO, path string) {
			major, minor, _ := strings.Cut(disk.device, ":")
			for operation, bytes := range disk.bytes {
				p.add(s.labels, bytes.at(s.cpu.time), path, major, minor, operations[operation])
			}
		})
	})

	bytes := func(name, help string, operation int) {
		c.add(containerFamily(counterKind, name, help, "device"), func(p *page, scrape *cadvisorScrape) {
			scrape.eachDisk(func(s *subject, disk *diskIO, path string) {
				p.add(s.labels, disk.bytes[operation].at(s.cpu.time), path)
			})
		})
	}
	bytes("fs_reads_bytes_total", "Bytes read from the device.", opRead)
	bytes("fs_writes_bytes_total", "Bytes written to the device.", opWrite)

	// The node has these for its filesystems too. For a device that is both, the filesystem's count is served.
	requests := func(name, help string, ofCgroup func(*diskIO) figure, ofDevice func(*deviceIO) uint64) {
		c.add(containerFamily(counterKind, name, help, "device"), func(p *page, scrape *cadvisorScrape) {
			node := scrape.subjects[0]
			var served []string
			scrape.eachFilesystemIO(func(fs filesystem) {
				p.add(node.labels, known(ofDevice(fs.io)).at(fs.space.Time.Time), fs.source)
				served = append(served, fs.source)
			})
			scrape.eachDisk(func(s *subject, disk *diskIO, path string) {
				if s != node || !slices.Contains(served, path) {
					p.add(s.labels, ofCgroup(disk).at(s.cpu.time), path)
				}
			})
		})
	}
	requests("fs_reads_total", "Reads from the device.", func(d *diskIO) figure { return d.reads }, func(d *deviceIO) uint64 { return d.ReadIOs })
	requests("fs_writes_total", "Writes to the device.", func(d *diskIO) figure { return d.writes }, func(d *deviceIO) uint64 { return d.WriteIOs })
}

// eachFilesystemIO visits the filesystems that lie on a block device.
func (scrape *cadvisorScrape) eachFilesystemIO(visit func(filesystem)) {
	for _, fs := range scrape.filesystems {
		if fs.io != nil {
			visit(fs)
		}
	}
}

// addFilesystems adds those of the node.
func (c cadvisorFamilies) addFilesystems() {
	space := func(name, help string, value func(*statsapi.FsStats) *uint64) {
		c.add(containerFamily(gaugeKind, "fs_"+name, help, "device"), func(p *page, scrape *cadvisorScrape) {
			for _, fs := range scrape.filesystems {
				p.add(scrape.subjects[0].labels, figureOf(value(fs.space)).at(fs.space.Time.Time), fs.source)
			}
		})
	}
	space("limit_bytes", "The size of the filesystem.", func(s *statsapi.FsStats) *uint64 { return s.CapacityBytes })
	space("usage_bytes", "Bytes that are used in the filesystem.", func(s *statsapi.FsStats) *uint64 { return s.UsedBytes })
	space("inodes_total", "The most inodes that the filesystem can have.", func(s *statsapi.FsStats) *uint64 { return s.Inodes })
	space("inodes_free", "Inodes that are free in the filesystem.", func(s *statsapi.FsStats) *uint64 { return s.InodesFree })

	io := func(k kind, name, help string, value func(*deviceIO) float64) {
		c.add(containerFamily(k, "fs_"+name, help, "device"), func(p *page, scrape *cadvisorScrape) {
			scrape.eachFilesystemIO(func(fs filesystem) {
				p.add(scrape.subjects[0].labels, point{value(fs.io), fs.space.Time.Time, true}, fs.source)
			})
		})
	}
	seconds := func(milliseconds uint64) float64 { return float64(milliseconds) / 1000 }
	io(counterKind, "reads_merged_total", "Reads that were merged with others.", func(d *deviceIO) float64 { return float64(d.ReadMerges) })
	io(counterKind, "writes_merged_total", "Writes that were merged with others.", func(d *deviceIO) float64 { return float64(d.WriteMerges) })
	io(counterKind, "sector_reads_total", "Sectors of 512 bytes that were read.", func(d *deviceIO) float64 { return float64(d.ReadSectors) })
	io(counterKind, "sector_writes_total", "Sectors of 512 bytes that were written.", func(d *deviceIO) float64 { return float64(d.WriteSectors) })
	io(counterKind, "read_seconds_total", "Time that all reads took.", func(d *deviceIO) float64 { return seconds(d.ReadTicks) })
	io(counterKind, "write_seconds_total", "Time that all writes took.", func(d *deviceIO) float64 { return seconds(d.WriteTicks) })
	io(counterKind, "io_time_seconds_total", "Time in which the device was busy.", func(d *deviceIO) float64 { return seconds(d.IOsTotalTicks) })
	io(counterKind, "io_time_weighted_seconds_total", "That time, multiplied by the requests in progress.",
		func(d *deviceIO) float64 { return seconds(d.WeightedIOTicks) })
	io(gaugeKind, "io_current", "Requests in progress.", func(d *deviceIO) float64 { return float64(d.IOsInProgress) })
}

func (c cadvisorFamilies) addMachine() {
	gauge := func(name, help string, value func(*cadvisorScrape) figure) {
		c.add(newFamily(gaugeKind, "machine_"+name, help, machineLabels...), func(p *page, s *cadvisorScrape) { p.add(s.machine, value(s).untimed()) })
	}
	gauge("cpu_cores", "Logical CPUs that are online.", func(s *cadvisorScrape) figure { return s.topology.cpus })
	gauge("cpu_physical_cores", "Cores that have a CPU online.", func(s *cadvisorScrape) figure { return s.topology.cores })
	gauge("cpu_sockets", "Sockets that have a CPU online.", func(s *cadvisorScrape) figure { return s.topology.sockets })
	gauge("memory_bytes", "Memory that the machine has.", func(s *cadvisorScrape) figure { return s.memory.total })
	gauge("swap_bytes", "Swap that the machine has.", func(s *cadvisorScrape) figure { return s.memory.swap })
	c.addErrorFlag("machine_scrape_error", "1 if some of the machine's figures could not be read, or else 0.",
		func(s *cadvisorScrape) error { return s.machineErr })
}
