// Package compat keeps a node from pretending. A pod that asks for something that
// the node can't provide is refused, with a reason that names the field.
//
// A [Guard] is a hook. It knows the fields that no nodekit package implements, and
// asks other hooks, [Options.Vetters], about theirs. docs/compatibility.md has the list.
//
// # Pods that already run
//
// An agent that takes over from a kubelet may find pods that it would have
// refused. The Guard leaves those running and says so in an event. It holds back
// their restarts, for a new container would lack what its predecessor had.
package compat
