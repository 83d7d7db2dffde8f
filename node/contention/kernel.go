package contention

import "errors"

// ErrUnavailable is wrapped by the error of [New] when this host or process can't
// run the monitor. The rest of the error says what is missing.
var ErrUnavailable = errors.New("eBPF contention monitoring is unavailable")

// The kernel knows pods and instances of containers by serial numbers. These
// start at 1 and are never used twice.
type (
	podSerial      uint64
	instanceSerial uint64
)

// cgroupID is the inode number of a cgroup in the v2 tree.
type cgroupID uint64

// cpuStats is what the kernel has counted for one instance.
type cpuStats struct {
	waits                           Histogram
	self, neighbours, system, quota Cost
}

// pair is an instance that was made to wait, and the pod that made it.
type pair struct {
	victim   instanceSerial
	offender podSerial
}

// kernel is the eBPF programs and their tables.
type kernel interface {
	// attach starts the programs. They run until close.
	attach() error
	close()
	// track says whose a cgroup is. The instance is 0 for a pod's own cgroup.
	track(id cgroupID, pod podSerial, instance instanceSerial) error
	untrack(id cgroupID, instance instanceSerial) error
	cpuStats(instance instanceSerial) (cpuStats, error)
	offences() (map[pair]Cost, error)
	forget(p pair) error
}
