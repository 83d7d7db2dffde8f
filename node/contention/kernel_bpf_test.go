//go:build linux && (amd64 || arm64)

package contention

import (
	"errors"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestNewWithoutCapabilities(t *testing.T) {
	mount := t.TempDir()
	write(t, mount+"/cgroup.controllers", "")
	// Capabilities are a thread's. This one stays locked, and so ends with the test.
	runtime.LockOSThread()
	check.Must(t, unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &new([2]unix.CapUserData)[0]))

	if _, err := New(Options{CgroupMount: mount}); !errors.Is(err, ErrUnavailable) || !strings.Contains(err.Error(), "CAP_BPF") {
		t.Errorf("got %v", err)
	}
}
