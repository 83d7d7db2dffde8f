// Package heartbeat is a node's presence in the cluster. It registers the Node,
// keeps its status true and renews its lease, and it tells the rest of the agent
// what the node is.
//
//	beat, err := heartbeat.New(nodeName, runtime, heartbeat.Options{API: restConfig})
//	go beat.Run(ctx)
//
// The runtime is your own [Runtime] or, for CRI, that of package cristatus.
//
// # What it knows
//
// [New] reads the host's capacity, addresses and identity, so [Heartbeat.Node] and
// [Heartbeat.HostIPs] answer from the start and without an API server. The rest
// comes from a [Runtime], which is asked often while the node isn't ready and
// at the update interval after that. The node is Ready when the runtime and its
// network are, and [Options.Healthy] finds no fault. A runtime that stops
// answering has 30 seconds to come back.
//
// # What it writes
//
// The Node is written when something in it is wrong, whether the facts changed or
// someone edited it, and otherwise once each report interval. If it is deleted,
// it stays away until the agent restarts. Restarting the agent on a healthy node causes no change.
//
// The heartbeat owns the four kubelet conditions, the capacity that it measures,
// allocatable, addresses, images, node info, the daemon endpoint, and the runtime's
// handlers and features. Everything else survives: others' labels, taints,
// conditions and extended resources, and volumesInUse. As with the kubelet, the
// labels and taints in [Options] apply only when the Node is created.
//
// # Amending the Node
//
// Other parts add to the Node through an [Amender]. When what it would add changes,
// [Heartbeat.Wake] has that written at once, and [Heartbeat.Await] also waits until
// the API server has it. [Heartbeat.Require] keeps a new Node from turning Ready too soon.
package heartbeat
