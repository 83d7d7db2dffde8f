package eviction

import (
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"
)

func readKernel(node statsapi.NodeStats) readings {
	values := readings{}
	values.addMemory(MemoryAvailable, node.Memory)
	for _, c := range node.SystemContainers {
		if c.Name == statsapi.SystemContainerPods {
			values.addMemory(AllocatableMemoryAvailable, c.Memory)
		}
	}
	if r := node.Rlimit; r != nil && r.MaxPID != nil && r.NumOfRunningProcesses != nil {
		values[PIDAvailable] = reading{*r.MaxPID - *r.NumOfRunningProcesses, *r.MaxPID}
	}
	return values
}

func (values readings) addMemory(signal Signal, m *statsapi.MemoryStats) {
	if m != nil && m.AvailableBytes != nil && m.WorkingSetBytes != nil {
		values.add(signal, m.AvailableBytes, new(*m.AvailableBytes+*m.WorkingSetBytes))
	}
}

// add ignores a capacity of 0, by which a filesystem says that it has no limit.
func (values readings) add(signal Signal, available, capacity *uint64) {
	if available != nil && amount(capacity) > 0 {
		values[signal] = reading{amount(available), amount(capacity)}
	}
}

// amount is 0 for a missing figure, and leaves room for sums.
func amount(figure *uint64) int64 { return int64(min(ptr.Deref(figure, 0), 1<<60)) }

// disks are the node's filesystems, which are often one. Any may be nil.
type disks struct{ node, images, layers *statsapi.FsStats }

func (d disks) readings() readings {
	values := readings{}
	if fs := d.node; fs != nil {
		values.add(NodeFSAvailable, fs.AvailableBytes, fs.CapacityBytes)
		values.add(NodeFSInodesFree, fs.InodesFree, fs.Inodes)
	}
	if fs := d.images; fs != nil {
		values.add(ImageFSAvailable, fs.AvailableBytes, fs.CapacityBytes)
		values.add(ImageFSInodesFree, fs.InodesFree, fs.Inodes)
	}
	return values
}

// contents are the kinds of data that lie on a filesystem.
type contents struct{ volumesAndLogs, images, layers bool }

// behind returns what lies on the filesystem of a signal.
func (d disks) behind(signal Signal) contents {
	fs := d.node
	if signal == ImageFSAvailable || signal == ImageFSInodesFree {
		fs = d.images
	}
	return contents{maybeSame(fs, d.node), maybeSame(fs, d.images), maybeSame(fs, d.layers)}
}

// maybeSame tells filesystems apart by their figures, since Stats name no devices.
// The two were read at different moments, so their free space may differ a little.
func maybeSame(a, b *statsapi.FsStats) bool {
	if a == nil || b == nil {
		return true
	}
	capacity, gap := amount(a.CapacityBytes), amount(a.AvailableBytes)-amount(b.AvailableBytes)
	return capacity == amount(b.CapacityBytes) && max(gap, -gap) <= max(capacity/100, 256<<20)
}
