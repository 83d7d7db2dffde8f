package stats

import (
	"cmp"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

const microsecond = uint64(time.Microsecond)

func (h hierarchy) usageV2(cgroup string, wanted detail) (u usage, _ error) {
	files := h.open("", cgroup)
	defer files.close()
	stat := files.table("memory.stat")
	m := memoryUsage{
		time:         time.Now(),
		rss:          stat.get("anon"),
		cache:        stat.get("file"),
		inactiveFile: stat.get("inactive_file"),
		faults:       stat.get("pgfault"),
		majorFaults:  stat.get("pgmajfault"),
	}
	if cgroup == "/" { // which has neither a counter nor a limit
		m.used = m.rss.plus(m.cache)
		m.setLimit(known(noLimit))
	} else {
		m.used = files.number("memory.current")
		m.setLimit(files.number("memory.max"))
	}
	if files.incomplete() == nil {
		u.memory = m
	}
	cpu := files.table("cpu.stat")
	u.cpu = cpuUsage{time: time.Now(), total: cpu.get("usage_usec").times(microsecond)}
	if err := files.incomplete(); err != nil {
		return u, err
	}

	if wanted >= withSwap {
		u.memory.swap, u.memory.swapLimit = files.number("memory.swap.current"), files.number("memory.swap.max")
		u.memory.kernelSwapLimit = u.memory.swapLimit
	}
	if wanted >= withPressure {
		u.readPressure(files, ".pressure")
	}
	if wanted >= everything {
		u.cpu.readDetailsV2(files, cpu)
		u.memory.readDetailsV2(files, stat)
		u.threads, u.maxThreads = files.number("pids.current"), files.number("pids.max")
		u.disks = parseDisksV2(files.text("io.stat"))
	}
	return u, files.err
}

func (c *cpuUsage) readDetailsV2(files *kernelFiles, stat table) {
	c.user, c.system = stat.get("user_usec").times(microsecond), stat.get("system_usec").times(microsecond)
	// cAdvisor spreads the weights 1 to 10,000 evenly over v1's shares, 2 to 262,144.
	if weight := files.number("cpu.weight"); weight.n > 0 {
		c.shares = known(2 + (weight.n-1)*262142/9999)
	}
	bandwidth, ok := files.read("cpu.max")
	if !ok {
		return
	}
	quota, period, _ := strings.Cut(bandwidth, " ")
	c.period = files.parse("cpu.max", period)
	if c.quota = files.parse("cpu.max", quota).ifLimited(); c.quota.known {
		c.periods, c.throttledPeriods = stat.get("nr_periods"), stat.get("nr_throttled")
		c.throttled = stat.get("throttled_usec").times(microsecond)
	}
}

func (m *memoryUsage) readDetailsV2(files *kernelFiles, stat table) {
	m.mapped, m.activeFile, m.kernel = stat.get("file_mapped"), stat.get("active_file"), stat.get("kernel")
	m.ownFaults, m.ownMajorFaults = m.faults, m.majorFaults
	m.peak = files.number("memory.peak")
	m.reservation = files.number("memory.min")
	events := files.table("memory.events")
	m.limitHits, m.oomKills = events.get("max"), events.get("oom_kill")
}

// parseDisksV2 takes lines like "8:0 rbytes=4096 wbytes=0 rios=1 wios=0 dbytes=0 dios=0".
func parseDisksV2(text string) (disks []diskIO) {
	for line := range strings.Lines(text) {
		var disk diskIO
		for field := range strings.FieldsSeq(line) {
			key, word, isPair := strings.Cut(field, "=")
			switch {
			case !isPair:
				// Some kernels put a device that has no counts on the line of the next.
				disk.device = field
			case key == "rbytes":
				disk.bytes[opRead] = parseFigure(word)
			case key == "wbytes":
				disk.bytes[opWrite] = parseFigure(word)
			case key == "rios":
				disk.reads = parseFigure(word)
			case key == "wios":
				disk.writes = parseFigure(word)
			}
		}
		disks = append(disks, disk)
	}
	return disks
}

// readPressure reads the files cpu, memory and io, with a suffix.
func (u *usage) readPressure(files *kernelFiles, suffix string) {
	u.cpu.pressure = parsePressure(files.text("cpu" + suffix))
	u.memory.pressure = parsePressure(files.text("memory" + suffix))
	u.ioPressure = parsePressure(files.text("io" + suffix))
}

// readMachinePressure is for older kernels, whose root cgroup has no files on pressure.
func (u *usage) readMachinePressure(procMount string) error {
	files := openKernelFiles(filepath.Join(procMount, "pressure"))
	defer files.close()
	u.readPressure(files, "")
	return files.err
}

// parsePressure takes lines like "some avg10=0.12 avg60=0.05 avg300=0.01 total=12345".
// It returns nil if it does not understand them.
func parsePressure(text string) *statsapi.PSIStats {
	if text == "" {
		return nil
	}
	var stats statsapi.PSIStats
	var line *statsapi.PSIData
	var failure error
	for field := range strings.FieldsSeq(text) {
		var err error
		switch key, word, _ := strings.Cut(field, "="); {
		case key == "some":
			line = &stats.Some
		case key == "full":
			line = &stats.Full
		case line == nil:
			return nil
		case key == "avg10":
			line.Avg10, err = strconv.ParseFloat(word, 64)
		case key == "avg60":
			line.Avg60, err = strconv.ParseFloat(word, 64)
		case key == "avg300":
			line.Avg300, err = strconv.ParseFloat(word, 64)
		case key == "total":
			line.Total, err = strconv.ParseUint(word, 10, 64)
		}
		failure = cmp.Or(failure, err)
	}
	if failure != nil {
		return nil
	}
	return &stats
}
