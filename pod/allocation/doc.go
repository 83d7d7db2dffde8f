// Package allocation decides what a node gives its pods: whether a new pod fits,
// which pods make way for a critical one, and how a running pod is resized.
//
// A [Manager] is a hook for package pod/lifecycle. Wherever it stands, the others are
// given each pod with the resources that it was granted.
//
// # Admission
//
// A pod is refused, with the kubelet's reason, if it exceeds the node's allocatable
// resources or pod count (OutOfcpu, OutOfpods and so on), if its selector or affinity
// doesn't match (NodeAffinity), if a host port is taken (NodePorts), or if it doesn't
// tolerate a NoExecute taint and is not static (TaintToleration). An extended resource
// that the Node doesn't offer, or that a claim provides, is ignored. What the scheduler
// has noted in status.nodeAllocatableResourceClaimStatuses counts as requested. Node
// pressure is package node/eviction's concern.
//
// A critical pod (static, or of a system priority class) that lacks only resources
// preempts others: BestEffort before Burstable before Guaranteed, and as few as will do.
// It does so only once every other hook has agreed to it, wherever that stands in the
// order, and only for what the pods that are already stopping will not free. Any pod
// waits for those if it will then fit, and is refused at once if it will not.
// [nodekit.Admitter] describes the steps, which package pod/lifecycle takes.
//
// # Resizing
//
// Each container has three sets of resources. The desired ones are in the spec. They
// become the allocated ones when the whole pod fits, and until then the pod has the
// condition PodResizePending: Deferred if it may fit later, otherwise Infeasible.
// Those become the applied ones when the runtime has accepted them or the container
// has restarted, and until then the pod has PodResizeInProgress.
//
// The pod's own spec.resources is resized in the same way. A container that has no limit
// of its own follows the pod's, in place or by a restart, as its resizePolicy says.
//
// Memory is applied before CPU. The pod's cgroup grows first, then shrinking
// containers change, then growing ones, and the pod's cgroup shrinks last. A memory
// limit is never lowered to or below what is in use: that step is retried. Then the
// runtime is told the new size of the sandbox, and a failure of that is only logged.
//
// # State
//
// Only pods that have been asked to resize are in <root>/nodekit/allocations.json,
// which is written before the change that it describes. Where that file knows nothing
// or is behind, as after a kubelet, the pod's status says what it has.
//
// The kubelet's allocated_pods_state and actuated_pods_state are kept current for those
// pods and for any with the resize policy RestartContainer, so that it can take them back.
package allocation
