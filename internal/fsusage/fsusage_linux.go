package fsusage

import (
	"io/fs"
	"syscall"

	"golang.org/x/sys/unix"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// Of describes the filesystem that holds path.
func Of(path string) (*statsapi.FsStats, error) {
	var stat unix.Statfs_t
	if err := unix.Statfs(path, &stat); err != nil {
		return nil, &fs.PathError{Op: "statfs", Path: path, Err: err}
	}
	block := uint64(stat.Bsize)
	stats := &statsapi.FsStats{
		Time:          metav1.Now(),
		CapacityBytes: new(stat.Blocks * block), AvailableBytes: new(stat.Bavail * block), UsedBytes: new((stat.Blocks - min(stat.Blocks, stat.Bfree)) * block),
	}
	if stat.Files > 0 { // btrfs has no fixed number, which is not to have none free
		stats.Inodes, stats.InodesFree, stats.InodesUsed = &stat.Files, &stat.Ffree, new(stat.Files-min(stat.Files, stat.Ffree))
	}
	return stats, nil
}

// Allocated returns the disk that a file takes, given what [os.Lstat] says of it.
func Allocated(info fs.FileInfo) uint64 { return uint64(info.Sys().(*syscall.Stat_t).Blocks) * 512 }
