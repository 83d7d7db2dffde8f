package volume

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
)

// A volume's files are in a directory named for the time of its writing. Programs
// watch for the rename of the link to it, so these names are as the kubelet's.
const (
	reservedPrefix = ".."
	dataLink       = "..data"
	newDataLink    = "..data_tmp"
	versionLayout  = "..2006_01_02_15_04_05."
)

// files are the content of a volume, by path.
type files map[string]file

type file struct {
	content []byte
	mode    fs.FileMode
	user    int // or noID
}

// writeAtomically makes wanted the content of dir, readable by group unless that
// is noID. If that is the content already, it changes nothing. It also finishes
// or undoes what an interrupted call left. A directory at the top of dir is never
// removed while inUse reports true for its name.
//
// Nothing is synced to disk: after a crash of the node, the comparison finds
// whatever was lost, before any container can see it.
func writeAtomically(dir string, wanted files, group int, inUse func(name string) bool) error {
	wanted, err := wanted.cleaned()
	if err != nil {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()

	version, err := root.Readlink(dataLink)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if version == "" || !wanted.areIn(root, version) {
		version = time.Now().UTC().Format(versionLayout) + strconv.FormatUint(uint64(rand.Uint32()), 10)
		if err := publish(root, version, wanted, group); err != nil {
			return errors.Join(err, root.RemoveAll(version))
		}
	}
	return relink(root, version, wanted, inUse)
}

// currentFiles returns what writeAtomically last wrote to dir.
func currentFiles(dir string) (files, error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	current := files{}
	err = fs.WalkDir(root.FS(), dataLink, func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		f := file{mode: info.Mode().Perm()}
		f.user, _ = ownerOf(info)
		f.content, err = root.ReadFile(name)
		current[strings.TrimPrefix(name, dataLink+"/")] = f
		return err
	})
	return current, err
}

// cleaned returns the files under their shortest paths, or an error if a path
// leaves the volume or takes a reserved name.
func (f files) cleaned() (files, error) {
	clean := make(files, len(f))
	for _, name := range slices.Sorted(maps.Keys(f)) {
		short := path.Clean(name)
		if short == "." || path.IsAbs(short) || hasBackstep(name) || strings.HasPrefix(short, reservedPrefix) {
			return nil, fmt.Errorf("path %q must be relative, and must not contain or start with '..'", name)
		}
		clean[short] = f[name]
	}
	return clean, nil
}

// areIn reports whether a version has these files and no others. Modes and
// owners follow from the pod's spec, which can't change them.
func (f files) areIn(root *os.Root, version string) bool {
	matched := 0
	err := fs.WalkDir(root.FS(), version, func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := root.ReadFile(name)
		if want, ok := f[strings.TrimPrefix(name, version+"/")]; err != nil || !ok || !bytes.Equal(content, want.content) {
			return fs.ErrInvalid
		}
		matched++
		return nil
	})
	return err == nil && matched == len(f)
}

// publish writes a new version and then points the data link at it.
func publish(root *os.Root, version string, wanted files, group int) error {
	w := versionWriter{root: root, group: group, made: sets.New(".")}
	if err := w.makeDir(version); err != nil {
		return err
	}
	for name, f := range wanted {
		if err := w.write(path.Join(version, name), f); err != nil {
			return err
		}
	}
	if err := root.Remove(newDataLink); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := root.Symlink(version, newDataLink); err != nil {
		return err
	}
	return root.Rename(newDataLink, dataLink)
}

// versionWriter creates files and directories with exact modes, whatever the umask.
type versionWriter struct {
	root  *os.Root
	group int
	made  sets.Set[string]
}

func (w versionWriter) makeDir(name string) error {
	if w.made.Has(name) {
		return nil
	}
	if err := w.makeDir(path.Dir(name)); err != nil {
		return err
	}
	if err := w.root.Mkdir(name, 0o700); err != nil {
		return err
	}
	w.made.Insert(name)
	mode := fs.FileMode(0o755)
	if w.group != noID {
		mode |= fs.ModeSetgid
		if err := w.root.Lchown(name, noID, w.group); err != nil {
			return err
		}
	}
	return w.root.Chmod(name, mode)
}

func (w versionWriter) write(name string, f file) (err error) {
	if err := w.makeDir(path.Dir(name)); err != nil {
		return err
	}
	out, err := w.root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, out.Close()) }()
	if _, err := out.Write(f.content); err != nil {
		return err
	}
	if f.user != noID || w.group != noID {
		if err := out.Chown(f.user, w.group); err != nil {
			return err
		}
	}
	if w.group != noID {
		f.mode |= 0o440
	}
	return out.Chmod(f.mode)
}

// relink gives each top-level name of the current version a link, and removes
// all other links and versions.
func relink(root *os.Root, version string, wanted files, inUse func(name string) bool) error {
	unlinked := sets.New[string]()
	for name := range wanted {
		top, _, _ := strings.Cut(name, "/")
		unlinked.Insert(top)
	}
	entries, err := fs.ReadDir(root.FS(), ".")
	if err != nil {
		return err
	}
	var obsolete []string
	for _, entry := range entries {
		switch name := entry.Name(); {
		case name == dataLink, name == version:
		case entry.IsDir() && inUse(name):
			unlinked.Delete(name)
		case entry.IsDir() && unlinked.Has(name):
			// A kubelet makes such a directory for a subPath whose key is missing.
			if err := root.RemoveAll(name); err != nil {
				return err
			}
		case unlinked.Has(name):
			unlinked.Delete(name)
		case strings.HasPrefix(name, reservedPrefix), entry.Type() == fs.ModeSymlink:
			obsolete = append(obsolete, name)
		}
	}
	for name := range unlinked {
		if err := root.Symlink(path.Join(dataLink, name), name); err != nil {
			return err
		}
	}
	for _, name := range obsolete {
		if err := root.RemoveAll(name); err != nil {
			return err
		}
	}
	return nil
}
