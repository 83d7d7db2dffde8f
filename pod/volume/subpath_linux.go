package volume

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nodekit/nodekit/internal/exactmode"
	"github.com/nodekit/nodekit/internal/mounts"
)

var errLinkSwappedIn = errors.New("a part of it was replaced by a symbolic link")

// bindSubPath mounts a part of a volume on target, where no container can
// interfere with it before the runtime mounts it in turn.
func bindSubPath(volume, subPath, target string, propagates bool) error {
	source, err := openSubPath(volume, subPath)
	if err != nil {
		return err
	}
	defer source.Close()
	info, err := source.Stat()
	if err != nil {
		return err
	}

	if old, err := os.Lstat(target); !errors.Is(err, fs.ErrNotExist) {
		if err == nil && os.SameFile(old, info) {
			return nil
		}
		// Since the container's last start the file has been replaced, or the mount has
		// gone stale, as those of NFS and FUSE do.
		if err := mounts.UnmountAll(target); err != nil {
			return err
		}
		if err := os.Remove(target); err != nil {
			return err
		}
	}
	if info.IsDir() {
		err = makeDirs(target)
	} else if err = makeDirs(filepath.Dir(target)); err == nil {
		err = exactmode.Touch(target, 0o640)
	}
	if err != nil {
		return err
	}
	if err := mounts.Mount("/proc/self/fd/"+strconv.Itoa(int(source.Fd())), target, "", unix.MS_BIND, ""); err != nil || propagates {
		return err
	}
	// Or the host's later mounts beneath the source would be copied here, and pin this one.
	return mounts.Mount("", target, "", unix.MS_PRIVATE, "")
}

// openSubPath returns an O_PATH handle of a part of a volume. What is missing of
// the path is made, as directories with the mode of the volume's.
//
// Links are allowed if they end within the volume. They are resolved first,
// which a container can race with, and the result is then walked without
// following any, which it can't.
func openSubPath(volume, subPath string) (*os.File, error) {
	volume, err := filepath.EvalSymlinks(volume)
	if err != nil {
		return nil, err
	}
	resolved, err := resolveWithin(volume, subPath)
	if err != nil {
		return nil, err
	}
	return openWithoutLinks(volume, resolved)
}

func openWithoutLinks(volume, local string) (*os.File, error) {
	current, err := openAt(unix.AT_FDCWD, volume, unix.O_PATH)
	if err != nil {
		return nil, err
	}
	var top unix.Stat_t
	if err := unix.Fstat(int(current.Fd()), &top); err != nil {
		current.Close()
		return nil, err
	}
	for name := range strings.SplitSeq(local, "/") {
		next, err := openOrMakeDir(int(current.Fd()), name, top.Mode&^unix.S_IFMT)
		current.Close()
		if err != nil {
			return nil, err
		}
		current = next
	}
	return current, nil
}

// openOrMakeDir opens an entry of parent that is not a link.
func openOrMakeDir(parent int, name string, mode uint32) (*os.File, error) {
	entry, err := openAt(parent, name, unix.O_PATH)
	if errors.Is(err, fs.ErrNotExist) {
		if err := makeDirAt(parent, name, mode); err != nil && !errors.Is(err, fs.ErrExist) {
			return nil, err
		}
		entry, err = openAt(parent, name, unix.O_PATH)
	}
	if err != nil {
		return nil, err
	}
	info, err := entry.Stat()
	if err == nil && info.Mode().Type() == fs.ModeSymlink {
		err = errLinkSwappedIn
	}
	if err != nil {
		entry.Close()
		return nil, err
	}
	return entry, nil
}

// makeDirAt makes a directory with exactly this mode, whatever the umask.
func makeDirAt(parent int, name string, mode uint32) error {
	if err := unix.Mkdirat(parent, name, mode); err != nil {
		return err
	}
	dir, err := openAt(parent, name, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer dir.Close()
	return unix.Fchmod(int(dir.Fd()), mode)
}

// openAt does not follow name if it is a link.
func openAt(parent int, name string, flags int) (*os.File, error) {
	fd, err := unix.Openat(parent, name, flags|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: name, Err: err}
	}
	return os.NewFile(uintptr(fd), name), nil
}
