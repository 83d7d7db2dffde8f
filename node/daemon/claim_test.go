package daemon

import (
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestRunningKubeletKeepsItsDirectory(t *testing.T) {
	t.Chdir(t.TempDir()) // for a short path
	check.Must(t, os.Mkdir("pod-resources", 0o700))
	kubelet, err := net.ListenUnix("unix", &net.UnixAddr{Name: "pod-resources/kubelet.sock"})
	check.Must(t, err)
	if _, err := Claim(t.Context(), ".", ClaimOptions{}); err == nil || !strings.Contains(err.Error(), "a kubelet is running") {
		t.Errorf("got %v", err)
	}
	kubelet.SetUnlinkOnClose(false)
	check.Must(t, kubelet.Close())
	release, err := Claim(t.Context(), ".", ClaimOptions{})
	check.Must(t, err)
	release()
}

func TestSwap(t *testing.T) {
	const header = "Filename\tType\tSize\tUsed\tPriority\n"
	path := filepath.Join(t.TempDir(), "swaps")
	check.Must(t, checkNoSwap(path))
	check.Must(t, os.WriteFile(path, []byte(header), 0o600))
	check.Must(t, checkNoSwap(path))
	check.Must(t, os.WriteFile(path, []byte(header+"/swap.img file 1024 0 -2\n"), 0o600))
	if err := checkNoSwap(path); err == nil || !strings.Contains(err.Error(), "/swap.img") {
		t.Errorf("got %v", err)
	}
}

func TestClaimLastsUntilRelease(t *testing.T) {
	root := t.TempDir()
	release, err := Claim(t.Context(), root, ClaimOptions{})
	check.Must(t, err)
	release()
	_, err = Claim(t.Context(), root, ClaimOptions{})
	check.Must(t, err)

	// Neither may end the second claim.
	release()
	for range 10 {
		runtime.GC()
	}
	if _, err := Claim(t.Context(), root, ClaimOptions{}); err == nil {
		t.Error("the directory was claimed twice")
	}
}

// Between fork and exec, a child holds a copy of each of its parent's descriptors.
func TestReleaseDoesNotWaitForAChild(t *testing.T) {
	root := t.TempDir()
	release, err := Claim(t.Context(), root, ClaimOptions{})
	check.Must(t, err)
	copyDescriptor(t, filepath.Join(root, "nodekit", "lock"))
	release()
	release, err = Claim(t.Context(), root, ClaimOptions{})
	check.Must(t, err)
	release()
}

// copyDescriptor holds a copy of this process's descriptor for path until the test ends.
func copyDescriptor(t *testing.T, path string) {
	t.Helper()
	want, err := os.Stat(path)
	check.Must(t, err)
	open, err := os.ReadDir("/proc/self/fd")
	check.Must(t, err)
	for _, entry := range open {
		if info, err := os.Stat("/proc/self/fd/" + entry.Name()); err != nil || !os.SameFile(info, want) {
			continue
		}
		fd, err := strconv.Atoi(entry.Name())
		check.Must(t, err)
		copied, err := unix.Dup(fd)
		check.Must(t, err)
		t.Cleanup(func() { check.Must(t, unix.Close(copied)) })
		return
	}
	t.Fatalf("%s is not open", path)
}
