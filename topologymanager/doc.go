// Package topologymanager keeps a container's CPUs, memory and devices on the same NUMA
// nodes. It holds no resources itself. It asks the hooks that do for hints, chooses the
// nodes, and has those hooks look up its choice when they admit the pod.
//
//	var cpus *cpumanager.Manager
//	topology, err := topologymanager.New(topologymanager.Config{Policy: "single-numa-node"}, topologymanager.Options{
//		Hinters: func() []nodekit.NUMAHinter { return []nodekit.NUMAHinter{cpus} },
//	})
//	cpus, err = cpumanager.New(policy, runtime, cpumanager.Options{Affinity: topology.Affinity})
//
// Put the [Manager] among the hooks before those. Any hook can give hints, by being a
// [nodekit.NUMAHinter].
//
// # Policies
//
//	none               aligns nothing
//	best-effort        aligns what it can, and refuses no pod for that
//	restricted         refuses a pod unless its resources share a preferred set of nodes
//	single-numa-node   refuses a pod unless that set is one node
//
// A set is preferred if no resource could do with fewer nodes on an empty machine. Of
// several, the one with the lowest numbers wins or, with the option
// prefer-closest-numa-nodes, the one with the least distance between its nodes. A refusal
// has the reason TopologyAffinityError, and says what each resource has free where.
//
// The scope container places the containers one by one, in their order. The scope pod
// places them all together.
//
// # Large machines
//
// The choice is the kubelet's, but it is found without trying every combination. So a
// machine may have up to 64 NUMA nodes, and the option max-allowable-numa-nodes is a limit
// only if it is set. On more than 8 nodes, the search for the closest set ends after a few
// milliseconds with the best so far. The search for any set at all ends after some tens of
// milliseconds, which is rare, and may then have found none.
package topologymanager
