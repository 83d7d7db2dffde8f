package mounts

import (
	"errors"
	"io/fs"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// Mount is mount(2), with an error that names the target.
func Mount(source, target, fsType string, flags uintptr, data string) error {
	if err := unix.Mount(source, target, fsType, flags, data); err != nil {
		return &fs.PathError{Op: "mount", Path: target, Err: err}
	}
	return nil
}

// Bind shows source at target too.
func Bind(source, target string) error { return Mount(source, target, "", unix.MS_BIND, "") }

// unmount is never lazy, which would take the mounts beneath along.
func unmount(target string) error {
	if err := unix.Unmount(target, unix.UMOUNT_NOFOLLOW); err != nil {
		return &fs.PathError{Op: "unmount", Path: target, Err: err}
	}
	return nil
}

// UnmountAll removes every mount that is stacked on target.
func UnmountAll(target string) error {
	return UnmountWhile(target, func() bool { return true })
}

// UnmountWhile removes the mounts on target for as long as the topmost is owned.
func UnmountWhile(target string, owned func() bool) error {
	for {
		if mounted, err := IsPoint(target); !mounted || !owned() {
			return err
		}
		if err := unmount(target); err != nil {
			return err
		}
	}
}

// IsPoint also finds bind mounts. A path that does not exist is none.
func IsPoint(path string) (bool, error) {
	mounted, known := IsRoot(unix.AT_FDCWD, path)
	if known {
		return mounted, nil
	}
	mounted, err := mountinfo.Mounted(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return mounted, err
}

// IsRoot asks about a name in dir, or about dir itself if name is empty.
// Linux knows from 5.8 on.
func IsRoot(dir int, name string) (mounted, known bool) {
	var stat unix.Statx_t
	err := unix.Statx(dir, name, unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT|unix.AT_STATX_DONT_SYNC, 0, &stat)
	if err != nil {
		return false, errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR)
	}
	return stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0, stat.Attributes_mask&unix.STATX_ATTR_MOUNT_ROOT != 0
}
