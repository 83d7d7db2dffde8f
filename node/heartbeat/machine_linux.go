package heartbeat

import (
	"errors"
	"io/fs"

	"golang.org/x/sys/unix"
)

func totalMemory(root fs.FS) (int64, error) {
	memory := readKibibytes(root, "MemTotal")
	if memory == 0 {
		return 0, errors.New("/proc/meminfo has no MemTotal")
	}
	return memory, nil
}

func diskSize(dir string) (int64, error) {
	var stat unix.Statfs_t
	err := unix.Statfs(dir, &stat)
	return int64(stat.Blocks * uint64(stat.Frsize)), err
}
