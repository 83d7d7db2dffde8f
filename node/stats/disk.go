package stats

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"time"

	"golang.org/x/sys/unix"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/nodekit/nodekit/internal/fsusage"
)

// maxDepth bounds the descriptors that one walk holds. No path can name anything deeper.
const maxDepth = unix.PathMax / 2

// diskTimeout is how long a filesystem that does not answer holds up the figures of the others.
const diskTimeout = 2 * time.Second

var (
	errTooDeep      = fmt.Errorf("directories are nested over %d deep", maxDepth)
	errTooManyFiles = errors.New("there are too many files")
)

// directoryUsage describes dir's filesystem, with what dir takes as what is used.
// After an error within dir, that is as much as could be counted.
func directoryUsage(ctx context.Context, dir string) (*statsapi.FsStats, error) {
	stats, _, err := walkDirectory(ctx, dir, math.MaxInt)
	return stats, err
}

// walkDirectory is directoryUsage that also says how many files it looked at. Rather than
// look at more than limit, it stops with errTooManyFiles.
func walkDirectory(ctx context.Context, dir string, limit int) (_ *statsapi.FsStats, visited int, _ error) {
	stats, err := fsusage.Of(dir)
	if err != nil {
		return nil, 0, err
	}
	w := walk{limit: limit, linked: map[uint64]bool{}}
	if err = w.visit(ctx, unix.AT_FDCWD, dir, 0); err != nil {
		err = fmt.Errorf("measuring %s: %w", dir, err)
	}
	stats.UsedBytes, stats.InodesUsed = &w.bytes, &w.inodes
	return stats, w.visited, err
}

// A walk counts like du -x. Containers change the tree meanwhile, so it goes from
// descriptor to descriptor, and follows no link.
type walk struct {
	visited, limit int
	device         uint64
	bytes, inodes  uint64
	linked         map[uint64]bool // inodes that have several names
}

func (w *walk) visit(ctx context.Context, parent int, name string, depth int) error {
	if w.visited == w.limit {
		return errTooManyFiles
	}
	w.visited++
	// A pod may have mounted FUSE or NFS here. Its server, which may hang, is not asked.
	const flags = unix.AT_SYMLINK_NOFOLLOW | unix.AT_NO_AUTOMOUNT | unix.AT_STATX_DONT_SYNC
	var stat unix.Statx_t
	if err := unix.Statx(parent, name, flags, unix.STATX_TYPE|unix.STATX_NLINK|unix.STATX_INO|unix.STATX_BLOCKS, &stat); err != nil {
		return unlessGone(err)
	}
	device := unix.Mkdev(stat.Dev_major, stat.Dev_minor)
	if depth == 0 {
		w.device = device
	}
	if device != w.device || w.linked[stat.Ino] {
		return nil
	}
	w.bytes += stat.Blocks * 512
	w.inodes++
	if stat.Mode&unix.S_IFMT != unix.S_IFDIR {
		if stat.Nlink > 1 {
			w.linked[stat.Ino] = true
		}
		return nil
	}
	if depth == maxDepth {
		return errTooDeep
	}
	fd, err := unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) { // it was replaced
		return nil
	} else if err != nil {
		return unlessGone(err)
	}
	dir := os.NewFile(uintptr(fd), name)
	defer dir.Close()
	var failure error // one bad entry must not hide the others
	for ctx.Err() == nil {
		names, err := dir.Readdirnames(256)
		for _, name := range names {
			err := w.visit(ctx, fd, name, depth+1)
			if errors.Is(err, errTooManyFiles) {
				return err
			}
			failure = cmp.Or(failure, err)
		}
		if errors.Is(err, io.EOF) {
			return failure
		} else if err != nil {
			return unlessGone(err)
		}
	}
	return ctx.Err()
}
