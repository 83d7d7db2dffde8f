package csi

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"

	"github.com/nodekit/nodekit/internal/mounts"
)

// presence is how much there is of a volume at a path. More is greater.
type presence int

const (
	missing presence = iota
	emptyDirectory
	// content is a file, a link or a directory with entries. Not every driver mounts.
	content
	mounted
)

// presenceAt does not enter a mount, which may hang.
func presenceAt(path string) (presence, error) {
	if isMounted, err := mounts.IsPoint(path); isMounted || err != nil {
		return mounted, err
	}
	info, err := os.Lstat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return missing, nil
	case err != nil, !info.IsDir():
		return content, err
	}
	dir, err := os.Open(path)
	if err != nil {
		return content, err
	}
	defer dir.Close()
	if _, err = dir.Readdirnames(1); errors.Is(err, io.EOF) {
		return emptyDirectory, nil
	}
	return content, err
}

// isVacant reports whether it is certain that no volume is at the path.
func isVacant(path string) bool {
	found, err := presenceAt(path)
	return err == nil && found <= emptyDirectory
}

// persistsAt reports whether what was once found at a path is still there, and works.
func (was presence) persistsAt(path string) bool {
	if was == missing {
		return true
	}
	// A file server may deny root what it allows the pod.
	if _, err := os.Stat(path); err != nil && !errors.Is(err, fs.ErrPermission) {
		return false
	}
	found, err := presenceAt(path)
	return err != nil || found >= was
}

// checkUnmounted holds a driver to its word that it has undone a mount.
func checkUnmounted(path string, call step, driver string) error {
	isMounted, err := mounts.IsPoint(path)
	if isMounted {
		return fmt.Errorf("%s of CSI driver %s succeeded, but %s is still mounted", call, driver, path)
	}
	return err
}

// mountTable is what the kernel has mounted, with the topmost mounts last.
type mountTable []*mountinfo.Info

func readMountTable() (mountTable, error) { return mountinfo.GetMounts(nil) }

// at returns the mount on a path, or nil.
func (t mountTable) at(path string) *mountinfo.Info {
	// The table has no links, and the root directory may be one.
	parent, err := filepath.EvalSymlinks(filepath.Dir(path))
	if err != nil {
		return nil
	}
	path = filepath.Join(parent, filepath.Base(path))
	for _, mount := range slices.Backward(t) {
		if mount.Mountpoint == path {
			return mount
		}
	}
	return nil
}

// referencesTo returns the other mount points that show all or part of what is mounted on a path.
func (t mountTable) referencesTo(path string) (points []string) {
	original := t.at(path)
	if original == nil {
		return nil
	}
	for _, mount := range t {
		sameFileSystem := mount.Major == original.Major && mount.Minor == original.Minor
		within := strings.HasPrefix(mount.Root+"/", strings.TrimSuffix(original.Root, "/")+"/")
		if sameFileSystem && within && mount.Mountpoint != original.Mountpoint {
			points = append(points, mount.Mountpoint)
		}
	}
	return points
}
