package cgroup

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Options configure a [Manager]. The zero value has the kubelet's defaults.
type Options struct {
	// Systemd makes cgroups as slices. It must match the runtime's cgroup driver.
	Systemd bool
	// Root is the cgroup that holds kubepods, "/" if empty. It must exist. With
	// Systemd, "/a/b" stands for /a.slice/a-b.slice.
	Root string
	// ContainersOnly makes no cgroup for pods or above them, like cgroupsPerQOS: false.
	ContainersOnly bool
	// RequireV2 has [New] fail on a host with cgroup v1.
	RequireV2 bool

	// System and Kube are set aside for the operating system and for the agent and runtime.
	System, Kube Reservation
	// Enforce lists where the reservations become limits. Nil means [Pods].
	Enforce []Enforcement

	// QOSReservedMemory is a percentage. That part of the memory which Guaranteed pods request
	// is kept from all others, and of that which Burstable ones request, from BestEffort ones.
	QOSReservedMemory int

	// PodPIDLimit, if positive, is the number of processes and threads that a pod may have.
	PodPIDLimit int64
	// NoCPUQuota leaves CPU limits unenforced.
	NoCPUQuota bool
	// CPUPeriod is the period of CPU quotas, from 1 ms to 1 s. Zero means 100 ms.
	CPUPeriod time.Duration
	// HasExclusiveCPUs reports whether a container of an admitted pod has CPUs of its
	// own. Such a pod gets no quota, which could only throttle it by mistake.
	HasExclusiveCPUs func(*v1.Pod) bool
	// SingleProcessOOMKill spares a container's other processes when one is killed
	// for lack of memory. On cgroup v1 that is always so.
	SingleProcessOOMKill bool
	// LimitedSwap gives Burstable containers a share of the host's swap, in
	// proportion to their memory requests. Without it, or on cgroup v1, none may swap.
	LimitedSwap bool
}

// Reservation is a part of the node that is not for pods.
type Reservation struct {
	// Resources may have cpu, memory and "pid". Others are ignored.
	Resources v1.ResourceList
	// Cgroup holds the processes that it is for. It matters only if the reservation
	// is enforced, and must then exist. With Systemd it is a slice. If both
	// reservations name one cgroup, it gets their sum.
	Cgroup string
}

// Enforcement is an entry of the kubelet's enforceNodeAllocatable.
type Enforcement string

const (
	// None enforces nothing: pods may use the whole capacity.
	None Enforcement = "none"
	// Pods limits all pods together to the capacity less both reservations.
	Pods Enforcement = "pods"
	// SystemReserved limits the cgroup of [Options.System] to its reservation.
	SystemReserved Enforcement = "system-reserved"
	// SystemReservedCompressible gives it only its CPU shares.
	SystemReservedCompressible Enforcement = "system-reserved-compressible"
	// KubeReserved limits the cgroup of [Options.Kube] to its reservation.
	KubeReserved Enforcement = "kube-reserved"
	// KubeReservedCompressible gives it only its CPU shares.
	KubeReservedCompressible Enforcement = "kube-reserved-compressible"
)

// Manager makes, sizes and removes cgroups. It is safe for concurrent use.
type Manager struct {
	opts   Options
	host   host
	kernel kernel
	names  names
	// memory is the node's capacity, in bytes.
	memory int64
	// allocatable is for kubepods, and reserved for the enforced reservations, by path.
	allocatable controls
	reserved    map[string]controls
	// limitsSwap is whether the kernel accounts for swap. Setup finds out.
	limitsSwap bool

	// podLocks has a *sync.Mutex for each pod's UID, which makes reading its limits
	// and writing them one step.
	podLocks sync.Map
	// overLimit is set while kubepods lacks its memory limit; see Run.
	overLimit atomic.Bool
	burstable burstableClass
	reserve   memoryReserve
	cpusets   cpusetWatch
	running   runningPods
}

// New returns a manager for a node of the given capacity, which needs cpu and memory
// and may have huge pages. It looks at the host and changes nothing.
func New(capacity v1.ResourceList, opts Options) (*Manager, error) {
	host, err := inspectHost()
	if err != nil {
		return nil, fmt.Errorf("cgroup: %w", err)
	}
	m, err := newManager(capacity, opts, host, newCgroupFS(host.v2, opts.Systemd))
	if err != nil {
		return nil, fmt.Errorf("cgroup: %w", err)
	}
	return m, nil
}

func newManager(capacity v1.ResourceList, opts Options, host host, kernel kernel) (*Manager, error) {
	opts.CPUPeriod = cmp.Or(opts.CPUPeriod, 100*time.Millisecond)
	if opts.Enforce == nil && !opts.ContainersOnly {
		opts.Enforce = []Enforcement{Pods}
	}
	switch {
	case capacity.Cpu().Sign() <= 0 || capacity.Memory().Sign() <= 0:
		return nil, errors.New("the node's capacity needs cpu and memory")
	case opts.CPUPeriod < time.Millisecond || opts.CPUPeriod > time.Second:
		return nil, fmt.Errorf("the CPU period must be from 1ms to 1s, not %v", opts.CPUPeriod)
	case opts.QOSReservedMemory < 0 || opts.QOSReservedMemory > 100:
		return nil, fmt.Errorf("the memory that is reserved by class must be from 0%% to 100%%, not %d%%", opts.QOSReservedMemory)
	case opts.RequireV2 && !host.v2:
		return nil, errors.New("the host has cgroup v1, which the configuration refuses (failCgroupV1)")
	case opts.Systemd && !host.systemd && !opts.ContainersOnly:
		return nil, errors.New("the cgroup driver is systemd, but the host does not run systemd")
	}
	names, err := newNames(opts.Root, opts.Systemd)
	if err != nil {
		return nil, fmt.Errorf("the cgroup root: %w", err)
	}
	m := &Manager{
		opts: opts, host: host, kernel: kernel, names: names, memory: amount(*capacity.Memory()),
		burstable: burstableClass{requests: map[types.UID]int64{}},
		running:   runningPods{pods: map[types.UID]runningPod{}},
	}
	m.reserve = memoryReserve{
		allocatable: m.memory - amount(opts.System.Resources[v1.ResourceMemory]) - amount(opts.Kube.Resources[v1.ResourceMemory]),
		unmet:       make(chan struct{}, 1),
		requests:    map[types.UID]classRequest{},
		written:     map[v1.PodQOSClass]int64{},
	}
	return m, m.planNode(capacity)
}

// HookName implements [nodekit.Hook].
func (*Manager) HookName() string { return "cgroup" }

// IsV2 reports whether the host has cgroup v2.
func (m *Manager) IsV2() bool { return m.host.v2 }
