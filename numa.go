package nodekit

import (
	"context"
	"iter"
	"math/bits"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/cpuset"
)

// NUMANodes is a set of NUMA nodes, of which node n is bit n. So there are at most 64.
type NUMANodes uint64

// NUMANode returns the set of one node, which is empty if there can be no such node.
func NUMANode(id int) NUMANodes {
	if id < 0 {
		return 0
	}
	return 1 << id
}

// Count returns the number of nodes.
func (n NUMANodes) Count() int { return bits.OnesCount64(uint64(n)) }

// All yields the nodes' numbers in rising order.
func (n NUMANodes) All() iter.Seq[int] {
	return func(yield func(int) bool) {
		for rest := uint64(n); rest != 0 && yield(bits.TrailingZeros64(rest)); {
			rest &= rest - 1
		}
	}
}

// String has the kernel's form, such as "0-2,5".
func (n NUMANodes) String() string { return cpuset.New(slices.Collect(n.All())...).String() }

// NUMAAffinity says where a container's resources belong. The zero value is anywhere.
type NUMAAffinity struct {
	Nodes NUMANodes
	// Preferred means that no resource could do with fewer nodes, even on an empty machine.
	Preferred bool
}

// NUMAHinter is a hook whose resources are to be on the same NUMA nodes as a container's
// others. Package topologymanager asks it at admission, and tells it the result.
type NUMAHinter interface {
	// NUMAHints returns a hint for each resource about whose place it cares. It must be
	// quick, and reserve nothing. An error is that of admission, and is for a container in
	// args.Placed that can't have its resources there.
	NUMAHints(ctx context.Context, args NUMAArgs) ([]NUMAHint, error)
}

// NUMAArgs are the arguments of [NUMAHinter]. All are read-only.
type NUMAArgs struct {
	ProposeArgs
	// Container is the one to be placed. It is nil for the pod as a whole, which needs the
	// most that its containers do at one time.
	Container *v1.Container
	// Placed has the pod's containers that come before, by name. Count them as admitted.
	Placed map[string]NUMAAffinity
}

// A NUMAHint says which sets of NUMA nodes could serve a request. It describes them rather
// than lists them, for a large machine has too many. Most hints have only a resource and one need.
//
// A set is preferred if it is as small as any that could meet the needs on an empty machine.
type NUMAHint struct {
	// Resource is for messages.
	Resource v1.ResourceName
	// Needs must all be met by what is free in the set.
	Needs []NUMANeed
	// Near are places of which the set must each include a node, such as those of the
	// devices that a container takes over from an init container.
	Near []NUMANodes
	// Excluded nodes are in no set but the Groups.
	Excluded NUMANodes
	// Groups are further sets that can serve the request, just as they are.
	Groups []NUMANodes
	// Sockets, if given, also make a set preferred if it is in as few of them as can be.
	Sockets []NUMANodes
}

// A NUMANeed is an amount of one kind of thing, and where that is.
type NUMANeed struct {
	Amount int64
	Supply []NUMASupply
}

// NUMASupply is what a set of NUMA nodes has if it includes any of Nodes, which is usually one.
type NUMASupply struct {
	Nodes       NUMANodes
	Free, Total int64
}

// A MemoryBlock is memory or huge pages on some NUMA nodes.
type MemoryBlock struct {
	Type  v1.ResourceName
	Bytes int64
	Nodes NUMANodes
}

// PluginDevice is a device that a device plugin offers.
type PluginDevice struct {
	Resource v1.ResourceName
	ID       string
	// Nodes is empty if the plugin does not say where the device is.
	Nodes NUMANodes
}
