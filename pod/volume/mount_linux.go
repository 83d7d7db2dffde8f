package volume

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

func mountMemory(dir string, memory memoryFS) error {
	if memory.hugePageSize > 0 {
		return mount("nodev", dir, "hugetlbfs", 0, fmt.Sprintf("pagesize=%d", memory.hugePageSize))
	}
	var size string
	if memory.size > 0 {
		size = fmt.Sprintf("size=%d", memory.size)
	}
	// noswap keeps secrets off the disk. It needs Linux 6.4 and the host's user namespace.
	err := mount("tmpfs", dir, "tmpfs", 0, strings.TrimPrefix(size+",noswap", ","))
	if errors.Is(err, unix.EINVAL) {
		err = mount("tmpfs", dir, "tmpfs", 0, size)
	}
	return err
}

// bindFlags are the mount options that mean something for a bind mount. The
// others are for file systems, and mount(8) ignores them here too.
var bindFlags = map[string]uintptr{
	"ro": unix.MS_RDONLY, "nosuid": unix.MS_NOSUID, "nodev": unix.MS_NODEV, "noexec": unix.MS_NOEXEC,
	"noatime": unix.MS_NOATIME, "nodiratime": unix.MS_NODIRATIME, "relatime": unix.MS_RELATIME,
	"strictatime": unix.MS_STRICTATIME, "nosymfollow": unix.MS_NOSYMFOLLOW,
}

func mountFlags(options []string) (flags uintptr) {
	for option := range strings.SplitSeq(strings.Join(options, ","), ",") {
		flags |= bindFlags[option]
	}
	return flags
}

// applyMountOptions adds options to a bind mount, which keeps the restrictions of
// its source. It can be repeated.
func applyMountOptions(target string, options []string) error {
	flags := mountFlags(options)
	if flags == 0 {
		return nil
	}
	var stat unix.Statfs_t
	if err := unix.Statfs(target, &stat); err != nil {
		return &fs.PathError{Op: "statfs", Path: target, Err: err}
	}
	// These four have the same values as their ST_ namesakes.
	flags |= uintptr(stat.Flags) & (unix.MS_RDONLY | unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC)
	return mount("", target, "", unix.MS_BIND|unix.MS_REMOUNT|flags, "")
}

func mount(source, target, fsType string, flags uintptr, data string) error {
	if err := unix.Mount(source, target, fsType, flags, data); err != nil {
		return &fs.PathError{Op: "mount", Path: target, Err: err}
	}
	return nil
}

// unmount is never lazy, which would take the mounts beneath along.
func unmount(target string) error {
	if err := unix.Unmount(target, unix.UMOUNT_NOFOLLOW); err != nil {
		return &fs.PathError{Op: "unmount", Path: target, Err: err}
	}
	return nil
}

// unmountAll removes every mount that is stacked on target.
func unmountAll(target string) error {
	return unmountWhile(target, func() bool { return true })
}

// unmountMemory removes what mountMemory may have mounted on target.
func unmountMemory(target string) error {
	return unmountWhile(target, func() bool {
		var stat unix.Statfs_t
		return unix.Statfs(target, &stat) == nil && (stat.Type == unix.TMPFS_MAGIC || uint32(stat.Type) == unix.HUGETLBFS_MAGIC)
	})
}

func unmountWhile(target string, owned func() bool) error {
	for {
		if mounted, err := isMountPoint(target); !mounted || !owned() {
			return err
		}
		if err := unmount(target); err != nil {
			return err
		}
	}
}

// isMountPoint also finds bind mounts. A path that does not exist is none.
func isMountPoint(path string) (bool, error) {
	mounted, known := isMountRoot(unix.AT_FDCWD, path)
	if known {
		return mounted, nil
	}
	mounted, err := mountinfo.Mounted(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return mounted, err
}

// isMountRoot asks about a name in dir, or about dir itself if name is empty.
// Linux knows from 5.8 on.
func isMountRoot(dir int, name string) (mounted, known bool) {
	var stat unix.Statx_t
	err := unix.Statx(dir, name, unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT|unix.AT_STATX_DONT_SYNC, 0, &stat)
	if err != nil {
		return false, errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR)
	}
	return stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0, stat.Attributes_mask&unix.STATX_ATTR_MOUNT_ROOT != 0
}

func bind(source, target string) error { return mount(source, target, "", unix.MS_BIND, "") }

func hasReadOnlyOption(options []string) bool { return mountFlags(options)&unix.MS_RDONLY != 0 }
