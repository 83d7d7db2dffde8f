package nodekit_test

import (
	"slices"
	"testing"

	"github.com/nodekit/nodekit"
)

func TestNUMANodes(t *testing.T) {
	var set nodekit.NUMANodes
	for _, id := range []int{63, 5, -1, 0, 1, 64, 2} {
		set |= nodekit.NUMANode(id)
	}
	if got := slices.Collect(set.All()); !slices.Equal(got, []int{0, 1, 2, 5, 63}) {
		t.Errorf("All yields %v", got)
	}
	if set.Count() != 5 || set.String() != "0-2,5,63" {
		t.Errorf("got %d nodes, %q", set.Count(), set)
	}
	for range set.All() {
		break // The runtime panics if All goes on.
	}
}
