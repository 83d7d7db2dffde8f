package fsgroup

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
	check.Must(t, os.Mkdir(filepath.Join(dir, "sub"), 0o755))
	check.Must(t, errors.Join(os.WriteFile(outside, nil, 0o600), os.WriteFile(filepath.Join(dir, "sub/file"), nil, 0o600)))
	check.Must(t, os.Symlink(outside, filepath.Join(dir, "link")))
	file := filepath.Join(dir, "sub/file")
	check.Must(t, errors.Join(os.Chmod(outside, 0o600), os.Chmod(file, 0o500)))

	pod := &v1.Pod{}
	pod.Spec.SecurityContext = &v1.PodSecurityContext{FSGroup: new(int64(os.Getgid())), FSGroupChangePolicy: new(v1.FSGroupChangeOnRootMismatch)}
	check.Must(t, Apply(t.Context(), dir, pod))
	check.Equal(t, "modes", []fs.FileMode{modeOf(t, filepath.Join(dir, "sub")) &^ 0o007, modeOf(t, file), modeOf(t, outside)}, []fs.FileMode{DirMode, 0o760, 0o600})

	check.Must(t, os.Chmod(file, 0o600))
	check.Must(t, Apply(t.Context(), dir, pod))
	check.Equal(t, "the mode below a root that matches", modeOf(t, file), 0o600)
	pod.Spec.SecurityContext.FSGroupChangePolicy = nil
	check.Must(t, Apply(t.Context(), dir, pod))
	check.Equal(t, "the mode by default", modeOf(t, file), 0o660)
}

func modeOf(t *testing.T, path string) fs.FileMode {
	info, err := os.Stat(path)
	check.Must(t, err)
	return info.Mode() &^ fs.ModeDir
}
