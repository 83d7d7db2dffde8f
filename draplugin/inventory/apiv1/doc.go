// Package apiv1 is version 1 of the gRPC service through which a DRA driver hands
// its devices to the node agent. inventory.proto defines it. Drivers written in
// Go need only package inventory.
package apiv1

//go:generate ./generate.sh
