package host

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nodekit/nodekit/test/testbed/check"
)

var kubeletSysctls = map[string]string{
	"vm/overcommit_memory": "1", "vm/panic_on_oom": "0", "kernel/panic": "10", "kernel/panic_on_oops": "1",
	"kernel/keys/root_maxkeys": "1000000", "kernel/keys/root_maxbytes": "25000000",
}

func TestOnlySetupChangesTheHost(t *testing.T) {
	h := newFakeHost(t)
	m := h.manager(Options{AgentCgroup: "/agent", SystemCgroup: "/system"})
	check.Must(t, m.Check())
	check.Equal(t, "the settings", h.sysctls(), kernelDefaults)
	check.Equal(t, "the cgroups", h.cgroups, map[string]bool{"/": true})
	check.Equal(t, "the number of chains", len(h.chains), 2)

	check.Must(t, m.Setup(h.context()))
	check.Equal(t, "the settings", h.sysctls(), kubeletSysctls)
	check.Must(t, h.manager(Options{ProtectKernelDefaults: true}).Setup(h.context()))
}

func TestProtectedSettingsStay(t *testing.T) {
	h := newFakeHost(t)
	m := h.manager(Options{ProtectKernelDefaults: true})
	for _, err := range []error{m.Check(), m.Setup(h.context())} {
		for name, have := range kernelDefaults {
			check.Contains(t, "the error", fmt.Sprint(err), fmt.Sprintf("%s, expected value: %s, actual value: %s", name, kubeletSysctls[name], have))
		}
	}
	check.Equal(t, "the settings", h.sysctls(), kernelDefaults)
}

func TestKernelWithoutKeys(t *testing.T) {
	h := newFakeHost(t)
	check.Must(t, os.RemoveAll(filepath.Join(h.procDir, "sys/kernel/keys")))
	check.Must(t, h.manager(Options{}).Setup(h.context()))
	check.Equal(t, "the settings", h.sysctls(), map[string]string{
		"vm/overcommit_memory": "1", "vm/panic_on_oom": "0", "kernel/panic": "10", "kernel/panic_on_oops": "1",
	})
}

func TestSettingThatCannotBeWritten(t *testing.T) {
	h := newFakeHost(t)
	m := h.manager(Options{})
	m.kernel.write = func(string, string) error { return unix.EROFS }
	check.Contains(t, "the error", fmt.Sprint(m.Setup(h.context())), "kernel/panic from 0 to 10: read-only file system")

	// A rootless node can never write them, and starts all the same.
	h.writeProc("self/uid_map", "0 1000 1\n1 100000 65536\n")
	check.Must(t, m.Setup(h.context()))
}
