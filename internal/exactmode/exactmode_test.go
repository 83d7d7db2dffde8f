//go:build unix

package exactmode

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestOnlyWhatIsNewGetsTheMode(t *testing.T) {
	for _, umask := range []int{0, 0o022, 0o027, 0o077} {
		dir := t.TempDir()
		at := func(name string) string { return filepath.Join(dir, name) }
		check.Must(t, os.Chmod(dir, fs.ModeSetgid|0o700))
		check.Must(t, os.WriteFile(at("old"), []byte("kept"), 0o600))
		check.Must(t, os.Symlink("a/target", at("link")))

		before := syscall.Umask(umask)
		err := errors.Join(
			MkdirAll(dir, 0o755), MkdirAll(at("a/b")+"/", 0o755),
			Touch(at("a/new"), 0o644), Touch(at("old"), 0o644), Touch(at("link"), 0o644),
		)
		syscall.Umask(before)
		check.Must(t, err)

		for name, want := range map[string]fs.FileMode{".": 0o700, "a": 0o755, "a/b": 0o755, "a/new": 0o644, "a/target": 0o644, "old": 0o600} {
			info, err := os.Stat(at(name))
			check.Must(t, err)
			if got := info.Mode().Perm(); got != want {
				t.Errorf("under umask %03o, %s has mode %o, want %o", umask, name, got, want)
			}
			if info.IsDir() && info.Mode()&fs.ModeSetgid == 0 {
				t.Errorf("under umask %03o, %s lost its setgid bit", umask, name)
			}
		}
	}
}

func TestWhatIsInTheWayIsAnError(t *testing.T) {
	dir := t.TempDir()
	file, loop := filepath.Join(dir, "file"), filepath.Join(dir, "loop")
	check.Must(t, errors.Join(Touch(file, 0o644), os.Symlink("loop", loop)))
	for name, err := range map[string]error{
		"a directory over a file":  MkdirAll(file, 0o755),
		"a directory below a file": MkdirAll(filepath.Join(file, "dir"), 0o755),
		"a file with no directory": Touch(filepath.Join(dir, "absent/file"), 0o644),
		"a loop of links":          Touch(loop, 0o644),
	} {
		if err == nil {
			t.Errorf("%s is no error", name)
		}
	}
}
