package volume

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nodekit/nodekit/test/testbed/check"
)

// filesNamed returns files that each hold their own name.
func filesNamed(paths ...string) files {
	f := files{}
	for _, path := range paths {
		f[path] = file{content: []byte(path), mode: 0o644, user: noID}
	}
	return f
}

func unused(string) bool { return false }

func currentVersion(t *testing.T, dir string) string {
	t.Helper()
	version, err := os.Readlink(filepath.Join(dir, dataLink))
	check.Must(t, err)
	return version
}

func TestOnlyAChangeMakesANewVersion(t *testing.T) {
	dir := t.TempDir()
	check.Must(t, writeAtomically(dir, filesNamed("a", "b/c"), noID, unused))
	first := currentVersion(t, dir)
	check.Must(t, writeAtomically(dir, filesNamed("a", "b/c"), noID, unused))
	check.Equal(t, "entries", names(t, dir), []string{first, dataLink, "a", "b"})

	// A directory becomes a file, and a file a directory.
	check.Must(t, writeAtomically(dir, filesNamed("a/d", "b"), noID, unused))
	check.Equal(t, "files", read(dir, "a/d")+" "+read(dir, "b"), "a/d b")
	check.Must(t, writeAtomically(dir, filesNamed("b"), noID, unused))
	check.Equal(t, "entries", names(t, dir), []string{currentVersion(t, dir), dataLink, "b"})
}

func TestInterruptedWriteIsRepaired(t *testing.T) {
	for name, damage := range map[string]func(dir string) error{
		"before the rename": func(dir string) error {
			write(t, filepath.Join(dir, "..2020_01_01_00_00_00.1/a"), "half")
			return os.Symlink("..2020_01_01_00_00_00.1", filepath.Join(dir, newDataLink))
		},
		"before the links":     func(dir string) error { return os.Remove(filepath.Join(dir, "a")) },
		"before the old links": func(dir string) error { return os.Symlink("..data/old", filepath.Join(dir, "old")) },
		"directory for a key":  func(dir string) error { return errors.Join(os.Remove(dir+"/a"), os.MkdirAll(dir+"/a/b", 0o755)) },
		"content lost":         func(dir string) error { return os.Truncate(filepath.Join(dir, "a"), 0) },
		"version lost":         func(dir string) error { return os.RemoveAll(filepath.Join(dir, currentVersion(t, dir))) },
	} {
		dir := t.TempDir()
		check.Must(t, writeAtomically(dir, filesNamed("a"), noID, unused))
		check.Must(t, damage(dir))
		check.Must(t, writeAtomically(dir, filesNamed("a"), noID, unused))
		check.Equal(t, name, append(names(t, dir), read(dir, "a")), []string{currentVersion(t, dir), dataLink, "a", "a"})
	}
}

// FuzzPaths checks that files are either all written within the volume, or none is.
func FuzzPaths(f *testing.F) {
	for _, path := range []string{"", ".", "a/b", "./b//c/", "..", "../b", "b/../../c", "/b", dataLink, "./..data/b", "b/..c", "b\x00", "b\nc", strings.Repeat("b", 300)} {
		f.Add("a", path)
	}
	f.Fuzz(func(t *testing.T, first, second string) {
		outer := t.TempDir()
		dir := filepath.Join(outer, "volume")
		check.Must(t, os.Mkdir(dir, 0o755))
		check.Must(t, writeAtomically(dir, filesNamed("old"), noID, unused))
		before := names(t, dir)

		if err := writeAtomically(dir, filesNamed(first, second), noID, unused); err != nil {
			check.Equal(t, fmt.Sprint("entries after ", err), append(names(t, dir), read(dir, "old")), append(before, "old"))
		} else if got := read(dir, second); filepath.Clean(got) != filepath.Clean(second) && len(second) < 1024 {
			t.Errorf("%q holds %q", second, got)
		}
		check.Equal(t, "what is beside the volume", names(t, outer), []string{"volume"})
	})
}
