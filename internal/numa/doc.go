// Package numa chooses NUMA nodes by hints, and reads which nodes a machine has.
//
// The kubelet lists every set of nodes for each resource, and tries every combination of
// those. This package finds the same set by searches that prune. On more than 8 nodes a
// search that takes too many steps settles for the best set so far.
package numa
