package stats

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/moby/sys/mountinfo"
	"github.com/prometheus/procfs/blockdevice"
	"k8s.io/apimachinery/pkg/util/sets"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/nodekit/nodekit/internal/background"
)

// diskFilesystems are the types that are measured.
var diskFilesystems = []string{"btrfs", "ext2", "ext3", "ext4", "f2fs", "xfs", "zfs"}

// deviceIO is what a block device has done.
type deviceIO = blockdevice.Diskstats

// blockDevices are the machine's disks and partitions, by numbers such as "8:0".
type blockDevices map[string]*deviceIO

func (p *Provider) blockDevices() (blockDevices, error) {
	kernel, err := blockdevice.NewFS(p.opts.ProcMount, p.opts.SysMount)
	if err != nil {
		return nil, err
	}
	all, err := kernel.ProcDiskstats()
	devices := make(blockDevices, len(all))
	for i := range all {
		devices[fmt.Sprintf("%d:%d", all[i].MajorNumber, all[i].MinorNumber)] = &all[i]
	}
	return devices, err
}

// path is empty for a device that has gone.
func (b blockDevices) path(numbers string) string {
	if device := b[numbers]; device != nil {
		return "/dev/" + device.DeviceName
	}
	return ""
}

// A filesystem is one that is mounted on the node.
type filesystem struct {
	// source is what was mounted, such as /dev/sda1.
	source string
	space  *statsapi.FsStats
	// io is nil unless it lies on one block device.
	io *deviceIO
}

// filesystems returns those on disks, each once. It leaves out one that does not answer.
func (p *Provider) filesystems(devices blockDevices) ([]filesystem, error) {
	mounts, err := p.diskMounts()
	found, errs := make([]filesystem, len(mounts)), make([]error, len(mounts))
	var measurements sync.WaitGroup
	for i, mount := range mounts {
		measurements.Go(func() {
			found[i] = filesystem{source: mount.Source, io: devices[fmt.Sprintf("%d:%d", mount.Major, mount.Minor)]}
			found[i].space, errs[i] = p.spaceOf(mount)
		})
	}
	measurements.Wait()
	return slices.DeleteFunc(found, func(f filesystem) bool { return f.space == nil }), errors.Join(append(errs, err)...)
}

// spaceOf returns nil for a mount that has gone, or is another user's.
func (p *Provider) spaceOf(mount *mountinfo.Info) (*statsapi.FsStats, error) {
	space, err := background.Within(&p.hungFilesystems, mount.Source, diskTimeout, func() (*statsapi.FsStats, error) {
		return p.statfs(mount.Mountpoint)
	})
	if err == nil || isGone(err) || errors.Is(err, os.ErrPermission) {
		return space, nil
	}
	return nil, fmt.Errorf("measuring %s: %w", mount.Source, err)
}

// diskMounts returns a mount for each filesystem that is on a disk.
func (p *Provider) diskMounts() (mounts []*mountinfo.Info, _ error) {
	table, err := os.Open(filepath.Join(p.opts.ProcMount, "self/mountinfo"))
	if err != nil {
		return nil, err
	}
	defer table.Close()
	all, err := mountinfo.GetMountsFromReader(table, nil)
	sources := sets.New[string]()
	for _, mount := range all {
		if !slices.Contains(diskFilesystems, mount.FSType) || sources.Has(mount.Source) {
			continue
		}
		// The path of a mount that is covered leads to the figures of the one on top.
		covers := func(m *mountinfo.Info) bool {
			return m != mount && m.Parent == mount.ID && m.Mountpoint == mount.Mountpoint
		}
		if !slices.ContainsFunc(all, covers) {
			sources.Insert(mount.Source)
			mounts = append(mounts, mount)
		}
	}
	return mounts, err
}
