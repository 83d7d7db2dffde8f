// Package memorymanager keeps the memory and huge pages of Guaranteed pods on as few NUMA
// nodes as can hold them. It needs no CRI: a [Manager] is a [nodekit.Hook] that sets each
// container's cpuset.mems, and keeps count of what it has promised on each node.
//
//	manager, err := memorymanager.New(memorymanager.Config{Policy: "Static", ReservedMemory: reserved}, memorymanager.Options{
//		RootDir: "/var/lib/kubelet", Affinity: topology.Affinity,
//	})
//
// It is a [nodekit.NUMAHinter], so package topologymanager can align it with CPUs and devices.
//
// # The Static policy
//
// Every container of a Guaranteed pod is pinned, unless the pod has spec.resources. A node
// offers its memory less its huge pages and its part of reservedMemory. Pods that are not
// pinned may use any node.
//
// A container that spans several nodes makes them a group. The kernel does not say from
// which of them it takes the memory, so for as long as the group lasts its nodes serve only
// together. Likewise, a node that serves alone joins no group.
//
// A container takes over the memory of its pod's init containers on the same nodes. What
// is left of that is freed when the init containers are done.
//
// # Restarts
//
// The state file has the format of kubelet 1.34, so either agent can take over from the
// other. It never needs editing. What is free is worked out from the containers' entries
// and the machine as it is now, so a node's memory may differ after a reboot. Pods keep
// their nodes as far as those still exist and have room. The others are placed afresh and
// moved, or left as they are if they fit nowhere. So are all pods if the file is damaged
// or from another policy.
//
// Without package pod/lifecycle, call RestorePod, ListLeftovers and ReleasePod after a
// restart, as the guide of package cpumanager shows.
package memorymanager
