// Package criclient is a client for container runtimes that speak the
// Kubernetes Container Runtime Interface (CRI), such as containerd and CRI-O.
//
// [New] checks an endpoint and returns a [Client], which connects on first use
// and reconnects by itself. While the runtime is away, calls fail at once with
// gRPC's Unavailable.
//
// # Calls
//
// [Client.RuntimeService] and [Client.ImageService] are the generated gRPC clients,
// with a deadline added to each call. A caller's earlier deadline always wins.
//
//	StopContainer         its grace period plus the request timeout
//	CheckpointContainer   its own timeout plus the request timeout
//	ExecSync              its own timeout plus the request timeout; with none, the caller's
//	PullImage             the caller's
//	RunPodSandbox         twice the request timeout
//	a streamed list       the request timeout, counting only time spent waiting for the runtime
//	GetContainerEvents    none
//	all others            the request timeout
//
// # Lists
//
// [Client.Containers], [Client.Sandboxes], [Client.ContainerStats],
// [Client.SandboxStats], [Client.SandboxMetrics] and [Client.Images] are
// iterators:
//
//	for container, err := range client.Containers(ctx, filter) {
//		if err != nil {
//			return err // the items so far are true, but there may be more
//		}
//		...
//	}
//
// A list is one streaming call, of which one batch is held at a time. If the
// runtime lacks that call, the client uses the unary one until the connection
// is next lost, since the runtime may come back upgraded.
//
// A list that ends without an error is whole: it has every item that matched
// from its start to its end, once. An error is always the last pair, and comes
// with a nil item. Items belong to the caller, who may use the client inside
// the loop and may leave the loop early.
//
// A runtime refuses to send a message over its size limit (16 MiB in
// containerd, which fills a batch by count, so streaming is no cure). The
// client then asks for the list in parts, by state and sandbox by sandbox. If a
// part is still too large, it yields all that can be had and ends with
// [ErrPartialList]. Act on what such a list holds, never on what it lacks.
//
// # Events
//
// [Client.Events] follows container events across runtime restarts. It says
// when events may have been missed, so that the reader lists again, and when
// none are coming, so that the reader polls.
//
// # Start-up
//
// Ask [Client.CgroupDriver] before making any cgroup: an agent and its runtime
// must use the same driver.
//
// # Tests
//
// Package [github.com/nodekit/nodekit/criclient/critest] is a fake
// runtime with injectable faults.
package criclient
