package volume

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nodekit/nodekit/internal/mounts"
)

func mountMemory(dir string, memory memoryFS) error {
	if memory.hugePageSize > 0 {
		return mounts.Mount("nodev", dir, "hugetlbfs", 0, fmt.Sprintf("pagesize=%d", memory.hugePageSize))
	}
	var size string
	if memory.size > 0 {
		size = fmt.Sprintf("size=%d", memory.size)
	}
	// noswap keeps secrets off the disk. It needs Linux 6.4 and the host's user namespace.
	err := mounts.Mount("tmpfs", dir, "tmpfs", 0, strings.TrimPrefix(size+",noswap", ","))
	if errors.Is(err, unix.EINVAL) {
		err = mounts.Mount("tmpfs", dir, "tmpfs", 0, size)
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
	return mounts.Mount("", target, "", unix.MS_BIND|unix.MS_REMOUNT|flags, "")
}

// unmountMemory removes what mountMemory may have mounted on target.
func unmountMemory(target string) error {
	return mounts.UnmountWhile(target, func() bool {
		var stat unix.Statfs_t
		return unix.Statfs(target, &stat) == nil && (stat.Type == unix.TMPFS_MAGIC || uint32(stat.Type) == unix.HUGETLBFS_MAGIC)
	})
}

func hasReadOnlyOption(options []string) bool { return mountFlags(options)&unix.MS_RDONLY != 0 }
