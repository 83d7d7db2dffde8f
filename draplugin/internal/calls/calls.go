// Package calls says which calls to its driver a device needs from the node.
package calls

import (
	"slices"

	resourcev1 "k8s.io/api/resource/v1"
)

// Need is a set of calls. Each value includes the one before, so max is their union.
type Need uint8

// The sets that the API allows.
const (
	None Need = iota
	PrepareOnly
	Both
)

// Left returns what a skipNodeOperations list leaves to do. Unknown values are ignored,
// as the API requires. So is NodePrepareResources alone, which the API forbids.
func Left(skipped []resourcev1.SkipNodeOperation) Need {
	switch {
	case slices.Contains(skipped, resourcev1.SkipNodeOperationAll):
		return None
	case !slices.Contains(skipped, resourcev1.SkipNodeOperationNodeUnprepareResources):
		return Both
	case slices.Contains(skipped, resourcev1.SkipNodeOperationNodePrepareResources):
		return None
	default:
		return PrepareOnly
	}
}
