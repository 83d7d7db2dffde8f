package heartbeat

import (
	"io/fs"

	"golang.org/x/sys/unix"
)

func totalMemory(fs.FS) (int64, error) {
	memory, err := unix.SysctlUint64("hw.memsize")
	return int64(memory), err
}

func diskSize(dir string) (int64, error) {
	var stat unix.Statfs_t
	err := unix.Statfs(dir, &stat)
	return int64(stat.Blocks * uint64(stat.Bsize)), err
}
