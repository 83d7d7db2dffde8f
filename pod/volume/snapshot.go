package volume

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/internal/dirlist"
	"github.com/nodekit/nodekit/internal/exactmode"
	"github.com/nodekit/nodekit/internal/mounts"
)

// A subPath of a projected volume shows the files as they were when its container
// was created. Each update removes the volume's old files, so the container gets a
// copy, on a tmpfs of its own that lasts for as long as something mounts it.

// mountSnapshot mounts a copy of a part of a projected volume on target. It reports
// false if the part is a file that does not exist, and so there is nothing to mount.
// The volume's lock must be held.
func (m *Manager) mountSnapshot(v *volume, subPath, target string) (mounted bool, err error) {
	original := filepath.Join(v.source.Path, dataLink, strings.TrimPrefix(subPath+"/", dataLink+"/"))
	switch {
	case exists(original):
	case m.holdsFiles(target):
		original = target // The key has gone since the last start.
	case projectsBelow(v.spec, subPath):
		original = ""
	default:
		// A directory in a file's place would fail the start if the image has that file.
		return false, nil
	}

	staging := target + ".staging"
	if m.opts.NoMounts {
		if err := errors.Join(os.RemoveAll(staging), makeDirs(filepath.Dir(staging))); err != nil {
			return false, err
		}
		if err := copyOrMakeEmpty(original, staging); err != nil {
			return false, err
		}
		return true, errors.Join(os.RemoveAll(target), os.Rename(staging, target))
	}
	if err := errors.Join(mounts.UnmountAll(staging), makeDirs(staging)); err != nil {
		return false, err
	}
	if err := m.mountMemory(staging, memoryFS{}); err != nil {
		return false, err
	}
	defer func() { err = errors.Join(err, mounts.UnmountAll(staging), os.Remove(staging)) }()

	const name = "snapshot"
	if err := copyOrMakeEmpty(original, filepath.Join(staging, name)); err != nil {
		return false, err
	}
	return true, bindSubPath(staging, name, target, false)
}

func copyOrMakeEmpty(original, to string) error {
	if original == "" {
		return exactmode.MkdirAll(to, 0o755)
	}
	return copyTree(original, to)
}

// holdsFiles reports whether a file, or a directory that is not empty, is mounted on target.
func (m *Manager) holdsFiles(target string) bool {
	if mounted, _ := mounts.IsPoint(target); !mounted && !m.opts.NoMounts {
		return false
	}
	entries, err := os.ReadDir(target)
	return len(entries) > 0 || errors.Is(err, syscall.ENOTDIR)
}

// projectsBelow reports whether a volume's spec has an item within a directory.
func projectsBelow(spec *v1.Volume, dir string) bool {
	p, _ := projectionOf(spec)
	isBelow := func(item v1.KeyToPath) bool { return strings.HasPrefix(path.Clean(item.Path), dir+"/") }
	// Other sources have no optional items.
	return slices.ContainsFunc(p.Sources, func(source v1.VolumeProjection) bool {
		if source.ConfigMap != nil {
			return slices.ContainsFunc(source.ConfigMap.Items, isBelow)
		}
		return source.Secret != nil && slices.ContainsFunc(source.Secret.Items, isBelow)
	})
}

// copyTree copies a file or directory with its modes and owners.
func copyTree(from, to string) error {
	info, err := os.Stat(from)
	if err != nil {
		return err
	}
	if info.IsDir() {
		err = copyEntries(from, to)
	} else {
		err = copyContent(from, to)
	}
	if err != nil {
		return err
	}
	if user, group := ownerOf(info); user != noID {
		err = os.Chown(to, user, group)
	}
	return errors.Join(err, os.Chmod(to, info.Mode()))
}

func copyEntries(from, to string) error {
	entries, err := os.ReadDir(from)
	if err != nil {
		return err
	}
	if err := os.Mkdir(to, 0o700); err != nil {
		return err
	}
	for _, entry := range entries {
		if err := copyTree(filepath.Join(from, entry.Name()), filepath.Join(to, entry.Name())); err != nil {
			return err
		}
	}
	return nil
}

func copyContent(from, to string) error {
	content, err := os.ReadFile(from)
	if err != nil {
		return err
	}
	return os.WriteFile(to, content, 0o600)
}

// boundAsSubPath reports whether a container has a directory of this tree mounted. Only
// a kubelet or an earlier release makes such a mount, which an update must not empty.
func boundAsSubPath(tree, subPaths string) bool {
	targets, _ := dirlist.AtDepth(subPaths, 2)
	var bound []fs.FileInfo
	for _, target := range targets {
		if info, err := os.Stat(target); err == nil && info.IsDir() {
			bound = append(bound, info)
		}
	}
	if len(bound) == 0 {
		return false
	}
	found := false
	_ = filepath.Walk(tree, func(_ string, info fs.FileInfo, err error) error {
		if err == nil && slices.ContainsFunc(bound, func(b fs.FileInfo) bool { return os.SameFile(b, info) }) {
			found = true
		}
		return nil
	})
	return found
}
