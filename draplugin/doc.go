// Package draplugin is the node's side of Dynamic Resource Allocation. It keeps
// the connections to DRA drivers, and its subpackages do the rest. None of them
// needs the others, and an agent links only those that it imports.
//
//	registration  finds plugins in the kubelet's socket directory
//	claims        prepares ResourceClaims, and gives containers their CDI devices
//	slicesync     publishes the ResourceSlices of drivers that don't do it themselves
//	inventory     what such a driver imports
//
// # Wiring
//
//	slices, _ := slicesync.New(node, resource.ResourceSlices(), core.Nodes(), slicesync.Options{})
//	drivers, _ := draplugin.New(node, draplugin.Options{Publisher: slices})
//	handlers := map[registration.Type]registration.Handler{registration.DRAPlugin: drivers}
//	watcher, _ := registration.New(root, handlers, registration.Options{})
//	hook, _ := claims.New(root, getClaim, drivers, claims.Options{Wake: control.Wake})
//	go slices.Run(ctx)
//	go watcher.Run(ctx)
//
// The hook goes in lifecycle.Options.Hooks. Until a driver registers, nothing
// runs but the watch on the directory.
//
// # Drivers
//
// A driver offers v1.DRAPlugin or v1beta1.DRAPlugin, and may offer
// v1.DRAResourceHealth or v1alpha1.DRAResourceHealth. Of each pair, the first that
// it lists is used.
//
// During an upgrade a driver has two instances. The newer of those that are
// connected gets the calls, and is the one whose health reports and inventory count.
//
// A driver that serves no inventory publishes for itself. It is asked once for
// each registration, and its slices are left alone while it is connected. When an
// inventory stream breaks, the last inventory stays and the stream is reopened,
// backing off to 5 s. An inventory that is invalid or too large is refused with an
// InvalidDeviceInventory event about the Node, and the last good one stays.
package draplugin
