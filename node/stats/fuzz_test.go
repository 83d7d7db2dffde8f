package stats

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
)

// Whatever a cgroup's files hold, its figures agree with each other, or the error names a file.
func FuzzCgroupFiles(f *testing.F) {
	for _, unified := range []bool{false, true} {
		f.Add(unified, "100\n", "200\n", "20000 100000\n", "usage_usec 5\nanon 60\ninactive_file 20\ntotal_inactive_file 20\n")
		f.Add(unified, "100", "max", "max 100000", "inactive_file 101\ntotal_inactive_file 101\nnovel 0.5\n\n")
		f.Add(unified, "300", "200", "-1", "anon\n 1\n")
		f.Add(unified, "1", "9223372036854771712", "1 2 3", "anon 18446744073709551616")
		f.Add(unified, "1", "2", "1 2", "usage_usec 1\n8:0 Read 1\n8:0 rbytes=1 wios=x\nsome avg10=0.1 total=3\nfull total=")
		f.Add(unified, "", "-2", "", "\x00")
	}
	f.Fuzz(func(t *testing.T, unified bool, used, limit, bandwidth, table string) {
		h := hierarchy{t.TempDir(), unified}
		quota, period, _ := strings.Cut(bandwidth, " ")
		for name, content := range map[string]string{
			"memory.current": used, "memory.usage_in_bytes": used, "cpuacct.usage": used, "pids.current": used,
			"memory.max": limit, "memory.limit_in_bytes": limit,
			"cpu.max": bandwidth, "cpu.cfs_quota_us": quota, "cpu.cfs_period_us": period,
			"cpu.stat": table, "memory.stat": table, "memory.events": table, "memory.oom_control": table,
			"io.stat": table, "cpu.pressure": table, "blkio.throttle.io_service_bytes_recursive": table, "blkio.throttle.io_serviced_recursive": table,
		} {
			controller, _, _ := strings.Cut(name, ".")
			dir := h.dir(controller, "pod")
			if err := os.MkdirAll(dir, 0o755); err != nil {
				t.Fatal(err)
			}
			if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		usage, err := h.usage("pod", everything)
		if err != nil && !strings.Contains(err.Error(), h.mount) {
			t.Errorf("the error names no file: %v", err)
		}
		memory := usage.memoryStats()
		if memory == nil {
			if err == nil {
				t.Error("there is no memory, and no error")
			}
			return
		}
		if want, err := strconv.ParseUint(strings.TrimSpace(used), 10, 64); err == nil && *memory.UsageBytes != want {
			t.Errorf("the usage is %d, want %d", *memory.UsageBytes, want)
		}
		if *memory.WorkingSetBytes > *memory.UsageBytes {
			t.Errorf("the working set is %d of %d bytes", *memory.WorkingSetBytes, *memory.UsageBytes)
		}
		free, most := figureOf(memory.AvailableBytes), usage.memory.limit.ifLimited()
		if free.known != most.known || free.n > most.n {
			t.Errorf("%+v disagrees with the limit %+v", memory, most)
		}
	})
}
