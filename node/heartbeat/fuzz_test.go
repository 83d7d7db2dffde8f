package heartbeat

import (
	"strings"
	"testing"
	"testing/fstest"

	"k8s.io/utils/cpuset"
)

// Whatever the host's files hold, the capacity is one that the API server accepts.
func FuzzHostFiles(f *testing.F) {
	f.Add("MemTotal: 8 kB\nSwapTotal: 4 kB\n", "0-2,4\n", "2048", "512\n")
	f.Add("", "", "", "")
	f.Add("MemTotal: -1 kB\n", "0", "2048", "1")
	f.Add("MemTotal: 9007199254740992 kB\n", "0", "2048", "1")
	f.Add("MemTotal: 8 kB\n", "3-1", "2048", "-1")
	f.Add("MemTotal: 8 kB\n", "0,", "-2048", "1")
	f.Add("MemTotal: 8 kB\n", "0-99999999999", "1048576", "8589934592")
	f.Fuzz(func(t *testing.T, meminfo, online, pageSize, pages string) {
		host := fstest.MapFS{
			"proc/meminfo": {Data: []byte(meminfo)}, "etc/os-release": {Data: []byte(meminfo)},
			"sys/devices/system/cpu/online":                                     {Data: []byte(online)},
			"sys/kernel/mm/hugepages/hugepages-" + pageSize + "kB/nr_hugepages": {Data: []byte(pages)},
		}
		if swap := systemInfo(host, "").Swap; swap != nil && *swap.Capacity <= 0 {
			t.Errorf("there are %d bytes of swap", *swap.Capacity)
		}
		capacity, err := measureCapacity(host, Options{MaxPods: 110, PodsPerCore: 10})
		if err != nil {
			equal(t, "the error names the file", strings.Contains(err.Error(), "/proc/meminfo"), true)
			return
		}
		for name, amount := range capacity {
			if amount.Sign() < 0 || amount.IsZero() && !isHugePages(name) || strings.Contains(string(name), "--") {
				t.Errorf("the capacity has %s=%s", name, &amount)
			}
		}
		if countCPUs(online) > 0 {
			set, err := cpuset.Parse(online)
			equal(t, "parsing a list that was counted", err, nil)
			equal(t, "the CPUs of "+set.String(), countCPUs(set.String()), int64(set.Size()))
		}
	})
}
