package stats

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/moby/sys/mountinfo"
	"github.com/prometheus/procfs/blockdevice"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/nodekit/nodekit/internal/fsusage"
)

// diskFilesystems are the types that are measured. None needs a server to answer, which could hang.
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

// filesystems returns those on disks, each once.
func (p *Provider) filesystems(devices blockDevices) (found []filesystem, _ error) {
	table, err := os.Open(filepath.Join(p.opts.ProcMount, "self/mountinfo"))
	if err != nil {
		return nil, err
	}
	defer table.Close()
	mounts, err := mountinfo.GetMountsFromReader(table, mountinfo.FSTypeFilter(diskFilesystems...))
	errs := []error{err}
	for _, mount := range mounts {
		if slices.ContainsFunc(found, func(f filesystem) bool { return f.source == mount.Source }) {
			continue
		}
		space, err := fsusage.Of(mount.Mountpoint)
		if err == nil {
			io := devices[fmt.Sprintf("%d:%d", mount.Major, mount.Minor)]
			found = append(found, filesystem{mount.Source, space, io})
		} else if !errors.Is(err, os.ErrPermission) { // Another user's mounts are not the agent's concern.
			errs = append(errs, unlessGone(err))
		}
	}
	return found, errors.Join(errs...)
}
