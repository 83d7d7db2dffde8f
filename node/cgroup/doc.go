// Package cgroup enforces requests and limits. It keeps the kubelet's tree of
// cgroups, on cgroup v2 or v1, directly or through systemd:
//
//	kubepods                 the node's capacity, less its reservations
//	├── pod<uid>             a Guaranteed pod
//	├── burstable            CPU shares for the sum of its pods' requests
//	│   └── pod<uid>
//	└── besteffort           the fewest shares
//	    └── pod<uid>
//
// The runtime adds a cgroup for each container, with the values that a [Manager]
// computes. The manager is a [nodekit.Hook]. Give it before any hook that edits
// those values or needs the pod's cgroup:
//
//	cgroups, err := cgroup.New(node.Status.Capacity, cgroup.Options{Systemd: true})
//	...
//	err = cgroups.Setup(ctx)
//	...
//	hooks = append(hooks, cgroups, cpus)
//	go cgroups.Run(ctx)
//
// It has no state of its own. Names and values are the kubelet's and the kernel is
// the record, so either agent can take over the other's running pods.
//
// # One writer
//
// systemd reverts what is written behind its back, so nothing else should write to
// a pod's cgroup or above. Others get paths to read, such as [Manager.PodPath], and
// hand values over, as with [Manager.SetMemoryQoS].
//
// # CPU hotplug
//
// On cgroup v1, the manager keeps the cpusets of this tree as wide as that of
// [Options.Root], so that a CPU which comes back online can be used again. To keep
// pods off some CPUs, narrow the root. The cpusets of containers are left alone.
//
// # Resizing a pod
//
// A pod's cgroup must hold its containers at every moment. For memory and then for
// CPU, call [Manager.GrowPod], update the containers, and call [Manager.ShrinkPod].
// The manager also grows the cgroup itself before each container is created, so
// one that was resized while it was down does not start under the old limit.
package cgroup
