//go:build e2e

// Package cpus has the tests that need NUMA, SMT or CPUs to spare. They run in one emulated
// guest; see [testbed.MainInNUMAGuest].
package cpus

import (
	"os"
	"strings"
	"testing"

	"github.com/nodekit/nodekit/test/testbed"
)

func TestMain(m *testing.M) { testbed.MainInNUMAGuest(m) }

func TestGuestIsAsDescribed(t *testing.T) {
	for file, want := range map[string]string{
		"/proc/1/comm":                                               "systemd",
		"/sys/fs/cgroup/testbed/cgroup.type":                         "domain",
		"/sys/devices/system/node/node0/cpulist":                     "0-3",
		"/sys/devices/system/node/node1/cpulist":                     "4-7",
		"/sys/devices/system/cpu/cpu2/topology/thread_siblings_list": "2-3",
	} {
		content, err := os.ReadFile(file)
		if got := strings.TrimSpace(string(content)); got != want {
			t.Errorf("%s holds %q (%v), want %q", file, got, err, want)
		}
	}
}
