package topologymanager

import (
	"cmp"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strconv"

	"github.com/nodekit/nodekit/internal/numa"
)

// Policy is a topologyManagerPolicy.
type Policy string

// The package's guide describes the policies.
const (
	None           Policy = "none"
	BestEffort     Policy = "best-effort"
	Restricted     Policy = "restricted"
	SingleNUMANode Policy = "single-numa-node"
)

// Scope is a topologyManagerScope.
type Scope string

// What is placed as one.
const (
	ContainerScope Scope = "container"
	PodScope       Scope = "pod"
)

const (
	optionClosest  = "prefer-closest-numa-nodes"
	optionMaxNodes = "max-allowable-numa-nodes"
	leastMaxNodes  = 8
)

// Config is the part of a KubeletConfiguration that is about topology. The zero value aligns nothing.
type Config struct {
	Policy Policy
	Scope  Scope
	// Options is topologyManagerPolicyOptions.
	Options map[string]string
}

// settings are a Config that has been checked.
type settings struct {
	policy  Policy
	scope   Scope
	closest bool
	// maxNodes is 0 if there is no limit.
	maxNodes int
}

func (c Config) parse() (s settings, err error) {
	s.policy, s.scope = cmp.Or(c.Policy, None), cmp.Or(c.Scope, ContainerScope)
	if policies := []Policy{None, BestEffort, Restricted, SingleNUMANode}; !slices.Contains(policies, s.policy) {
		return s, fmt.Errorf("topologyManagerPolicy: %q is not one of %q", s.policy, policies)
	}
	if s.scope != ContainerScope && s.scope != PodScope {
		return s, fmt.Errorf("topologyManagerScope: %q is neither %q nor %q", s.scope, ContainerScope, PodScope)
	}
	for _, name := range slices.Sorted(maps.Keys(c.Options)) {
		switch value := c.Options[name]; name {
		case optionClosest:
			if s.closest, err = strconv.ParseBool(value); err != nil {
				return s, fmt.Errorf("topologyManagerPolicyOptions: %s must be true or false, not %q", name, value)
			}
		case optionMaxNodes:
			if s.maxNodes, err = strconv.Atoi(value); err != nil || s.maxNodes < leastMaxNodes {
				return s, fmt.Errorf("topologyManagerPolicyOptions: %s must be a number of at least %d, not %q", name, leastMaxNodes, value)
			}
		default:
			return s, fmt.Errorf("topologyManagerPolicyOptions: %q is neither %s nor %s", name, optionClosest, optionMaxNodes)
		}
	}
	return s, nil
}

// chooser reads the machine.
func (s settings) chooser(sysfs fs.FS) (c numa.Chooser, err error) {
	if c.Nodes, err = numa.ReadNodes(sysfs); err != nil {
		return c, fmt.Errorf("topologymanager: %w", err)
	}
	if count := c.Nodes.Count(); s.maxNodes > 0 && count > s.maxNodes {
		return c, fmt.Errorf("topologyManagerPolicyOptions: %s is %d, but the machine has %d", optionMaxNodes, s.maxNodes, count)
	}
	// The kubelet too takes the first single node that will do, however far it is from itself.
	if s.closest && s.policy != SingleNUMANode && c.Nodes.Count() > 1 {
		if c.Distances, err = numa.ReadDistances(sysfs, c.Nodes); err != nil {
			return c, fmt.Errorf("topologymanager: %w", err)
		}
	}
	return c, nil
}
