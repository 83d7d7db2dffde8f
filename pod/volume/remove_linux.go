package volume

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/nodekit/nodekit/internal/dirlist"
	"github.com/nodekit/nodekit/internal/mounts"
)

// maxOpenDirs bounds the descriptors that one removal holds. A container can nest
// directories without end, so deeper ones are moved up and removed from there.
const maxOpenDirs = 64

// removeTree is os.RemoveAll, except that it stops at a mount.
func removeTree(ctx context.Context, path string) error {
	return removeAt(ctx, nil, path, path)
}

// removeAt removes a name from the last of the open directories, or from the
// working directory if there is none. path is only for errors.
func removeAt(ctx context.Context, open []int, name, path string) error {
	parent := unix.AT_FDCWD
	if len(open) > 0 {
		parent = open[len(open)-1]
	}
	err := unix.Unlinkat(parent, name, 0)
	if errors.Is(err, unix.EISDIR) {
		// This fails with EBUSY on a mount point, empty or not, without entering it.
		err = unix.Unlinkat(parent, name, unix.AT_REMOVEDIR)
	}
	for progress := true; progress && errors.Is(err, unix.ENOTEMPTY); {
		if len(open) == maxOpenDirs {
			err = unix.Renameat(parent, name, open[0], rand.Text())
			break
		}
		if progress, err = emptyDirAt(ctx, open, parent, name, path); err != nil {
			return err
		}
		err = unix.Unlinkat(parent, name, unix.AT_REMOVEDIR)
	}
	switch {
	case err == nil, errors.Is(err, unix.ENOENT):
		return nil
	case errors.Is(err, unix.EBUSY):
		return foreignMountError(path)
	default:
		return fmt.Errorf("removing %q: %w", path, err)
	}
}

// emptyDirAt removes a directory's entries, and reports whether it had any.
func emptyDirAt(ctx context.Context, open []int, parent int, name, path string) (found bool, err error) {
	dir, err := openAt(parent, name, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return false, fmt.Errorf("removing %q: %w", path, withoutPath(err))
	}
	defer dir.Close()
	fd := int(dir.Fd())
	// Something may have been mounted since the attempt to remove the directory.
	if mounted, _ := mounts.IsRoot(fd, ""); mounted {
		return false, foreignMountError(path)
	}
	err = dirlist.EachName(ctx, dir, func(entry string) error {
		found = true
		return removeAt(ctx, append(open, fd), entry, filepath.Join(path, entry))
	})
	return found, err
}
