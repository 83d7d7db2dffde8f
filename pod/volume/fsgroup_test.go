package volume

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestFSGroup(t *testing.T) {
	dir, outside := t.TempDir(), filepath.Join(t.TempDir(), "file")
	write(t, outside, "")
	write(t, filepath.Join(dir, "sub/file"), "")
	check.Must(t, os.Symlink(outside, filepath.Join(dir, "link")))
	file := filepath.Join(dir, "sub/file")
	check.Must(t, errors.Join(os.Chmod(outside, 0o600), os.Chmod(file, 0o500)))

	pod := podWith()
	pod.Spec.SecurityContext = &v1.PodSecurityContext{FSGroup: new(int64(os.Getgid())), FSGroupChangePolicy: new(v1.FSGroupChangeOnRootMismatch)}
	check.Must(t, applyFSGroup(t.Context(), dir, pod))
	check.Equal(t, "modes", []fs.FileMode{modeOf(t, dir, "sub") &^ 0o007, modeOf(t, file), modeOf(t, outside)}, []fs.FileMode{groupDirMode, 0o760, 0o600})

	check.Must(t, os.Chmod(file, 0o600))
	check.Must(t, applyFSGroup(t.Context(), dir, pod))
	check.Equal(t, "the mode below a root that matches", modeOf(t, file), 0o600)
	pod.Spec.SecurityContext.FSGroupChangePolicy = nil
	check.Must(t, applyFSGroup(t.Context(), dir, pod))
	check.Equal(t, "the mode by default", modeOf(t, file), 0o660)
}
