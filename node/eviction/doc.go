// Package eviction keeps a node from running out of memory, disk, inodes or
// process IDs, and holds pods to their limits on local storage.
//
// A [Manager] reads [Stats], which package node/stats provides on Linux, and ends
// pods through an [Ender], such as lifecycle.Control. Give it to the lifecycle as
// a hook, so that it can refuse pods, and give it the heartbeat's SetPressure.
//
// # Thresholds
//
// A [Threshold] is crossed when its signal is strictly below it. The node is under
// pressure from then until the transition period has passed without a crossing.
// Under memory pressure it refuses BestEffort pods that don't tolerate that, and
// under any other pressure all pods. Critical pods are never refused or evicted:
// those are static pods and pods of the system priority classes.
//
// A hard threshold is acted on at once, and a soft one when it has been crossed
// for its grace period. One pod is evicted. The manager waits until that is
// cleaned up, but at most 30 seconds longer than its grace, and looks again at once.
//
// For disk, finished containers and then unused images go first. A pod is charged
// for all its containers, dead or alive. So the manager waits up to 12 seconds for the
// runtime to measure writable layers afresh, or two minutes if the runtime is away.
// Before a pod is evicted, the other pods lose their crashed containers too.
//
// Pods that use more than they requested go first, then those of lower priority,
// then those with the greater excess. For process IDs only priority and then the
// count matter. QoS classes and disruption budgets play no part.
//
// Nothing less urgent holds up a hard threshold. It doesn't wait for a soft
// eviction, and memory doesn't wait for the disk or the container runtime.
//
// None of this needs the API server.
//
// # Storage limits
//
// A pod that exceeds an emptyDir's sizeLimit or an ephemeral-storage limit is
// evicted with or without pressure, unless removing its finished containers is
// enough. That is the pod's own fault, so it gets no
// DisruptionTarget condition.
//
// # Cost
//
// While all is well, the manager reads the node's totals every ten seconds, and
// measures only pods that have a storage limit. With a [MemoryNotifier], the
// kernel reports a shortage of memory in between. It keeps no files.
package eviction
