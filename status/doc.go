// Package status works out a pod's status and writes it to the API server. Each
// half can be used without the other, and neither needs a container runtime.
//
// # Computing
//
// [Compute] is a pure function from a pod, its previous status and what was
// observed to a whole [v1.PodStatus], as the kubelet would report it. A provider
// that runs pods elsewhere describes its containers in a [nodekit.PodState], and
// gets the phase, conditions, transition times and last states. Hand each result
// back as [Input.Previous], and compute again whenever the pod changes, for a
// readiness gate may have opened.
//
// The phase is the first of these that applies:
//
//	as before  a terminal phase was shown already
//	Failed     there is a [Failure], or an init container failed for good
//	Succeeded  every app container succeeded, and none will restart
//	Failed     no app container will run again
//	Pending    the pod is initializing, or a container has yet to run
//	Running    otherwise, in a crash loop too
//
// A terminal phase is kept back while any container runs or [Input.Held] is set.
// The phase before it stays meanwhile, but the pod is no longer Ready.
//
// # Writing
//
// A [Manager] takes statuses without blocking and makes the API server agree with
// the newest. It writes at once, with one request in flight for each pod, so a
// burst of changes costs two writes and a failing pod delays no other. Past 128
// requests at once, pods take turns. A write is a patch of the node's own fields
// that holds only for the pod's UID. Nothing is read: the manager compares with
// the watched copies that it is given.
//
// Whatever it is handed, the manager sees to it that
//
//   - a terminal phase is final, and a terminal pod is not Ready;
//   - others' conditions and fields survive;
//   - outside edits of the node's fields are undone;
//   - nothing is written for an unchanged status, nor again for a field that the
//     server drops;
//   - a static pod's status goes to its mirror, whenever that turns up.
//
// A failed write is retried within four seconds, with the newest status, whatever the
// answer was: a proxy or a passing policy may have given it. One that the server has
// refused for a minute is retried within thirty seconds.
//
// In an agent, the manager shares a store (package pod/store) with the other
// packages. Used alone, it is fed by [Manager.Observe] and [Manager.Forget] from
// a watch of the node's pods.
package status
