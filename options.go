package nodekit

import (
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/cpuset"
)

// SandboxOptions are the parts of a sandbox that do not follow from the pod's
// spec alone. Hooks fill them in, and the runtime applies them.
type SandboxOptions struct {
	// Hostname is the pod's host name. It is unused on the host's network.
	Hostname string
	// DNS is the content of resolv.conf. Nil leaves it to the runtime.
	DNS *DNSConfig
	// RuntimeHandler is the handler of the pod's RuntimeClass.
	RuntimeHandler string
	// CgroupParent is the path of the pod's cgroup, in the form of the cgroup driver.
	CgroupParent string
	// UserNamespace maps the IDs of a pod with hostUsers: false. Such a pod does not
	// start without it.
	UserNamespace *IDMappings
	// SupplementalGroups are for all processes of the pod, besides those of its spec.
	SupplementalGroups []int64
	// Resources are the sum of the containers' and Overhead is the pod's own,
	// for runtimes that size a virtual machine.
	Resources, Overhead *CgroupValues
	// Annotations are laid over the pod's. Hooks get a map that is not nil.
	Annotations map[string]string
}

// IDMappings say which of the host's users and groups those of a user namespace are.
type IDMappings struct {
	UIDs, GIDs []IDRange
}

// IDRange maps consecutive IDs.
type IDRange struct {
	ContainerID, HostID, Length uint32
}

// DNSConfig is the content of a resolv.conf.
type DNSConfig struct {
	Servers, Searches, Options []string
}

// ContainerOptions are the parts of a container that do not follow from its
// spec alone. Hooks fill them in, and the runtime applies them.
type ContainerOptions struct {
	// Image is what to run. It starts as the spec's name.
	Image Image
	// Command and Args start as the spec's, unexpanded. They share memory with the
	// spec: replace them, don't change them.
	Command, Args []string
	// Env is the environment, with each name once. It may hold secrets.
	Env    []EnvVar
	Mounts []Mount
	// Devices are device nodes, such as block volumes and those of device plugins.
	Devices []Device
	// CDIDevices are fully qualified CDI names, such as "vendor.com/gpu=0".
	CDIDevices []string
	// Annotations are for the runtime. Hooks get a map that is not nil.
	Annotations map[string]string
	// Cgroup is filled in last, by the [CgroupConfigurer] hooks. Without such a
	// hook, nothing enforces requests and limits.
	Cgroup CgroupValues
}

// Image is an image that the runtime has.
type Image struct {
	// Ref is the name or, better, the ID under which the runtime finds it.
	Ref string
	// User is the user that the image runs as: a number, a name, or "" for root.
	User string
}

// EnvVar is an environment variable.
type EnvVar struct {
	Name, Value string
}

// Mount makes a path of the host, or an image, visible in a container.
type Mount struct {
	ContainerPath string
	// HostPath is what to mount, unless Image is set.
	HostPath string
	// Image is the [Image.Ref] of an image volume, and ImageSubPath the part to mount.
	Image, ImageSubPath string
	// ImageName is that image as the pod's spec names it. A runtime's signature
	// policy goes by this name.
	ImageName string

	ReadOnly          bool
	RecursiveReadOnly bool
	// NoExec, NoDev and NoSUID are the mount options of those names.
	NoExec, NoDev, NoSUID bool
	// Propagation is private if empty.
	Propagation v1.MountPropagationMode
	// SELinuxRelabel has the runtime give the files the container's label.
	SELinuxRelabel bool
}

// Device makes a device node of the host usable in a container.
type Device struct {
	ContainerPath, HostPath string
	// Permissions has one or more of r, w and m, for read, write and mknod.
	Permissions string
}

// CgroupValues are the resource controls of a container or pod. A zero field
// leaves the runtime's default, which is no limit.
type CgroupValues struct {
	CPUShares int64
	// CPUQuota is the CPU time allowed in each CPUPeriod. Negative lifts a quota.
	CPUQuota, CPUPeriod time.Duration
	// CPUs and MemoryNodes confine the processes.
	CPUs, MemoryNodes cpuset.CPUSet
	// MemoryLimit is in bytes. MemorySwapLimit covers memory and swap together.
	MemoryLimit, MemorySwapLimit int64
	// HugePageLimits maps a page size, as cgroup files spell it ("2MB"), to bytes.
	HugePageLimits map[string]uint64
	OOMScoreAdj    int64
	// Unified maps cgroup v2 file names to their content. Hooks get a map that is not nil.
	Unified map[string]string
}

// MemoryQoS is a cgroup's memory.min, memory.low and memory.high, in bytes. Zero is
// neutral for each, so a zero High is the kernel's "max".
type MemoryQoS struct {
	Min, Low, High int64
}
