// Package claims gives pods the devices of their ResourceClaims. Its [Manager] is
// a nodekit.Hook, and reaches drivers through the [Drivers] interface, which
// draplugin.Registry implements.
//
// # A claim's life
//
// Before a pod's sandbox is made, its claims are read from the API server and
// checked: each must be allocated, reserved for the pod and, if it was made for
// the pod, owned by it. Then the pod is recorded as a user of each claim, and only
// then does each driver get one call for those that it has not yet prepared. A
// failure leaves the pod Pending with a FailedPrepareDynamicResources event, and is
// retried. The claim that the scheduler makes for extended resources is treated alike.
//
// A container gets the CDI devices of the claims that it names, narrowed by
// request. Their health appears in its allocatedResourcesStatus.
//
// When a claim's last user has stopped, the claim is unprepared, which needs no
// API server. The pod's terminal status waits for that, and so for the driver.
//
// Claims are told apart by UID. One that takes the name of a claim which is still
// prepared waits for it to go, because drivers and the kubelet key state by name.
// Drivers are called side by side, and no lock is held meanwhile, so one that hangs
// delays only its own pods. A call may take 45 s. It goes on if its pod is deleted
// meanwhile, and the next call for the claim waits for it.
//
// # Restarts
//
// The record is <root>/dra_manager_state, in the kubelet's format, so a node can
// change agents in either direction. It does not say that a claim is prepared, for a
// reboot undoes that. The proof is a user whose sandbox still runs (see
// [Options.Runtime]). Without it the driver is asked again, which DRA requires to be safe.
//
// If the record is damaged or missing, its copy in <root>/nodekit stands in, so that
// even a pod that was deleted meanwhile has its claims unprepared.
//
// # Skipped calls
//
// A driver is spared a call for a claim if all of its devices in that claim list the
// call in skipNodeOperations. One that is spared both need not run on the node. Its
// devices have no CDI names or health, and it is left out of the claim's record, so
// that a kubelet which takes over does not wait for it either.
//
// # Claims for CPU and memory
//
// These are prepared like any other. What they add to a pod's requests and limits is in
// its status, where packages pod/allocation, node/cgroup, node/eviction and memoryqos
// read it.
package claims
