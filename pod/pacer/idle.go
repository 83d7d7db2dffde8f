package pacer

import (
	"fmt"
	"os"
	"runtime"
	"strings"

	"k8s.io/utils/cpuset"
)

// countHostCPUs counts those too that this process may not use, since the runtime may.
func countHostCPUs() int {
	online, _ := os.ReadFile("/sys/devices/system/cpu/online") // Only Linux has it.
	cpus, _ := cpuset.Parse(strings.TrimSpace(string(online)))
	return max(cpus.Size(), runtime.NumCPU())
}

// hostHasIdleCPU reports whether fewer threads can run than there are CPUs. In doubt it
// is true, so that no pod is held back.
func hostHasIdleCPU(cpus int) bool {
	loadavg, err := os.ReadFile("/proc/loadavg")
	return err != nil || leavesCPUIdle(string(loadavg), cpus)
}

// leavesCPUIdle reads a line such as "0.32 0.11 0.04 2/180 4711", in which 2 threads of 180
// can run. One of those is the reader.
func leavesCPUIdle(loadavg string, cpus int) bool {
	var average float64
	var runnable int
	_, err := fmt.Sscanf(loadavg, "%f %f %f %d/", &average, &average, &average, &runnable)
	return err != nil || runnable-1 < cpus
}
