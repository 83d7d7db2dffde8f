package main

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// cpuTime is what all threads of a process have used, without its children.
func cpuTime(t *run, pid int) time.Duration {
	const schedulerClock = 2 // as clock_getcpuclockid(3) encodes it
	var used unix.Timespec
	t.must(unix.ClockGettime(int32(^pid<<3|schedulerClock), &used))
	return time.Duration(used.Nano())
}

// millicores returns each process's use of CPU over the coming period.
func millicores(t *run, period time.Duration, pids ...int) []float64 {
	before := make([]time.Duration, len(pids))
	for i, pid := range pids {
		before[i] = cpuTime(t, pid)
	}
	time.Sleep(period)
	used := make([]float64, len(pids))
	for i, pid := range pids {
		used[i] = milliseconds(cpuTime(t, pid)-before[i]) / period.Seconds()
	}
	return used
}

// stolenTime is how long this machine's CPUs have waited for their hypervisor.
func stolenTime(t *run) time.Duration {
	const steal = 8
	return machineTime(t, steal)
}

// busyTime is how long this machine's CPUs have worked.
func busyTime(t *run) time.Duration {
	const user, nice, system, irq, softIRQ = 1, 2, 3, 6, 7
	return machineTime(t, user, nice, system, irq, softIRQ)
}

// machineTime sums columns of the first line of /proc/stat.
func machineTime(t *run, columns ...int) (sum time.Duration) {
	stat, err := os.ReadFile("/proc/stat")
	t.must(err)
	for _, column := range columns {
		hundredths, err := strconv.Atoi(strings.Fields(string(stat))[column])
		t.must(err)
		sum += time.Duration(hundredths) * 10 * time.Millisecond
	}
	return sum
}

const mebibyte = 1 << 20

// memory returns a process's RSS in MiB, and the part of that which no file backs.
func memory(t *run, pid int) (resident, anonymous float64) {
	statm, err := os.ReadFile(fmt.Sprintf("/proc/%d/statm", pid))
	t.must(err)
	var size, shared float64
	_, err = fmt.Sscan(string(statm), &size, &resident, &shared)
	t.must(err)
	page := float64(os.Getpagesize()) / mebibyte
	return resident * page, (resident - shared) * page
}
