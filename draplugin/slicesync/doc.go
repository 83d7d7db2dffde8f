// Package slicesync keeps the ResourceSlices of a node's DRA drivers, with no more
// than the node's own rights. Inventories come from drivers over gRPC, through
// package draplugin, or straight from code in the agent:
//
//	controller, _ := slicesync.New(node, resource.ResourceSlices(), core.Nodes(), slicesync.Options{})
//	go controller.Run(ctx)
//	err := controller.Publish(ctx, "gpu.example.com", inventory.Split(node, devices))
//
// # Writes
//
// Slices are owned by the Node, and matched to an inventory's by their place in
// the pool. A change within one slice takes one write. A larger one raises the
// pool's generation, and so rewrites all of that pool. An unchanged inventory takes
// none, also after a restart. What others edit or delete is repaired within seconds.
//
// Each new or changed slice first goes to the API server as a dry run, so an
// inventory is published either whole or not at all. Fields that the server drops,
// because a feature is off there, are logged and left out. A taint without a date
// keeps the one that it got when it was first published.
//
// # Removal
//
// A driver's slices are deleted once it has been away for the grace period,
// whoever published them. The start of the agent counts as the departure of every
// driver. So, unlike the kubelet, a restart never removes a live driver's slices.
// A pool stays if all of its devices skip both node operations: it needs no driver here.
//
// Without a driver, the controller makes one request, to list the node's slices
// when the first grace period ends. It watches only those that it publishes.
package slicesync
