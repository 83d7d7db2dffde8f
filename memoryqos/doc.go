// Package memoryqos protects the memory that pods request, and slows down those that
// near their limit, with cgroup v2's memory.min, memory.low and memory.high.
//
// A [Policy] is a pure function from pods to values. A [Manager] applies it: it is
// a [nodekit.Hook], needs no CRI, and writes through [Cgroups], which is either
// package node/cgroup or, for use alone, [Files].
//
//	policy := memoryqos.Policy{Reservation: memoryqos.TieredReservation, ThrottlingFactor: 0.9}
//	manager, err := memoryqos.New(policy, cgroups, memoryqos.Options{Containers: runtime})
//	go manager.Run(ctx)
//
// Put the manager among the hooks after the one that makes pods' cgroups.
//
// # Protection
//
// The kernel never reclaims memory below memory.min, and below memory.low only when
// nothing else is left. [TieredReservation] sets them to requests:
//
//	                             memory.min               memory.low
//	Guaranteed container or pod  request
//	Burstable container or pod                            request
//	kubepods/burstable                                    Burstable pods' sum
//	kubepods                     all pods' sum            Burstable pods' sum
//	reserved system cgroup       its reservation
//
// The sums follow as pods come, go and resize. After a restart they stay as they were
// until every running pod's spec is known. If kubepods is not at the top of the
// hierarchy, its ancestors need at least its protection, and that is left to their owner.
//
// # Throttling
//
// With a throttling factor, a container's memory.high is
//
//	request + factor × (limit − request)
//
// rounded down to a page, where the node's allocatable memory stands in for a missing
// limit. A container whose request equals its limit is not throttled. Kernels before
// 5.9 can stall for good at memory.high.
//
// # Switching it off
//
// Run the manager with the zero Policy. It returns what a manager has set to neutral,
// at every level, and new pods cost it nothing. Files that no policy has governed are
// left to whoever else sets them. An extended attribute of kubepods says which those are.
//
// Under any policy, a restart writes only the values that differ.
package memoryqos
