// Package cpumanager gives containers CPUs of their own, and keeps all others off
// them. It needs no CRI: a [Manager] is a [nodekit.Hook], and reaches running
// containers through a [nodekit.ContainerUpdater].
//
//	policy, err := cpumanager.NewPolicy(cpumanager.PolicyConfig{Name: "static", ReservedMilliCPU: 500})
//	manager, err := cpumanager.New(policy, runtime, cpumanager.Options{RootDir: "/var/lib/kubelet"})
//	go manager.Run(ctx)
//
// Put the manager among the hooks after the one that sets CPU quotas.
//
// # The static policy
//
// A container of a Guaranteed pod whose CPU request is a whole number gets that many
// CPUs, and no CFS quota. Pods with spec.resources get none. All other containers
// share what is left, which includes the reserved CPUs and is never empty.
//
// CPUs are packed as by the kubelet: whole sockets and NUMA nodes, then whole cores,
// then threads, each from the fullest part of the machine. These options change that:
//
//	full-pcpus-only                   only whole cores, or SMTAlignmentError
//	strict-cpu-reservation            no container runs on a reserved CPU
//	prefer-align-cpus-by-uncorecache  as few L3 caches as possible
//	distribute-cpus-across-numa       evenly over the fewest NUMA nodes that have room
//	distribute-cpus-across-cores      one thread of each core in a socket before a second
//	align-by-socket                   as few sockets as possible
//
// Init containers borrow the CPUs of those that start after them, so a pod holds no
// more than the scheduler charged for it. Other containers have left a CPU before its
// owner starts. If one can't be moved, the owner does not start.
//
// # NUMA nodes
//
// The manager is a [nodekit.NUMAHinter], and takes CPUs where [Options.Affinity] says. So
// package topologymanager can align them with memory and devices, under any [Policy].
//
// # Restarts and hotplug
//
// The state file has the format of kubelet 1.34, so either agent can take over from
// the other. A later kubelet's is read too, unless it gives CPUs to a pod as a whole.
//
// Package pod/lifecycle tells the manager what has become of the file's pods. Without it,
// do so yourself after a restart, before admitting new pods:
//
//	for _, pod := range stillWanted {
//		manager.RestorePod(ctx, nodekit.RestoreArgs{Pod: pod})
//	}
//	gone, err := manager.ListLeftovers(ctx)
//	for _, uid := range gone {
//		err = manager.ReleasePod(ctx, nodekit.EndArgs{UID: uid})
//	}
//
// Until then, a pod of the file keeps its CPUs while it has a live container, and a new
// pod that needs them is told to wait. One with none loses them to that pod.
//
// The file never needs editing. After a change of policy or reservation, or a CPU
// going offline, every assignment that is still valid stays. The other containers, and
// all after damage to the file, get new CPUs, or else share, under their quota, until
// some are free. Events on the pod say which.
//
// CPUs that are reserved by count are picked anew when CPUs come or go, and that can
// move a container. A list of reserved CPUs stays put.
//
// # A policy of your own
//
// A [Policy] makes three pure decisions: how the machine is divided, how many CPUs a
// container gets, and which. The manager does the rest. See the example of Policy.
package cpumanager
