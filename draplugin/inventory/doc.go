// Package inventory lets a DRA driver hand its devices to the node agent, which
// then keeps the driver's ResourceSlices. The driver needs no rights on
// ResourceSlices, and this package links no API client.
//
// An inventory is a list of [Pool]s. [Split] makes a pool from any number of
// devices, and a [Server] streams the latest inventory to the agent:
//
//	var server inventory.Server
//	err := server.Set(inventory.Split(nodeName, devices)) // again after each change
//
// A driver with a gRPC server of its own calls [Server.Register]. One that is
// built on k8s.io/dynamic-resource-allocation/kubeletplugin can't add a service
// to its socket, and opens a second one before it calls kubeletplugin.Start:
//
//	stop, err := server.ServeBeside(filepath.Join(pluginDir, "dra.sock"))
//
// The stock kubelet never asks for an inventory. A driver that must work there
// too has to publish for itself.
package inventory
