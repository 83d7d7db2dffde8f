package env

import (
	"path/filepath"
	"syscall"
	"testing"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestFIFOIsNotOpened(t *testing.T) {
	dir := newEmptyDir(t)
	check.Must(t, syscall.Mkfifo(filepath.Join(dir.path, "fifo"), 0o600))
	check.Contains(t, "the error", dir.read("fifo", false), "not a regular file")
}
