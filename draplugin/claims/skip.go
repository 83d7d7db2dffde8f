package claims

import (
	"slices"

	"github.com/nodekit/nodekit/draplugin/internal/calls"
)

// callsByDriver returns what each driver of an allocation needs. A call is skipped
// only if all of the driver's devices skip it.
func callsByDriver(allocation []allocated) map[string]calls.Need {
	needs := map[string]calls.Need{}
	for _, device := range allocation {
		needs[device.driver] = max(needs[device.driver], device.need)
	}
	return needs
}

// needsUnprepare reports whether the driver is owed a call once the claim has no user.
func (p *part) needsUnprepare() bool { return p.state != unprepared && !p.skipsUnprepare }

// partsCalledUnder returns the claim's parts, less those whose drivers the allocation
// exempts from both calls. Only a record that a kubelet wrote has such parts.
func (c *claim) partsCalledUnder(allocation []allocated) []*part {
	needs := callsByDriver(allocation)
	return slices.DeleteFunc(slices.Clone(c.parts), func(p *part) bool {
		need, isAllocated := needs[p.driver]
		return isAllocated && need == calls.None
	})
}

// learnAllocation completes a claim from the state file with what the API server says
// of it. The caller holds the lock, and has checked that the two are the same claim.
func (m *Manager) learnAllocation(known, read *claim) {
	if known.allocation != nil {
		return
	}
	known.allocation = read.allocation
	known.parts = known.partsCalledUnder(read.allocation)
	for i, part := range known.parts {
		part.skipsUnprepare = read.parts[i].skipsUnprepare
	}
	m.revision++
}
