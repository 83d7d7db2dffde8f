package slicesync

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// wantedPools has the content of each slice of a driver, by pool.
type wantedPools map[string][]content

// heldSlice is a slice that the API server has.
type heldSlice struct {
	meta    metav1.ObjectMeta
	pool    resourcev1.ResourcePool
	content content
	owned   bool
}

// change writes one slice. It creates one if held is nil, and deletes held if the pool has no name.
type change struct {
	held    *heldSlice
	pool    resourcev1.ResourcePool
	index   int
	content content
}

// namePrefix begins with the slice's place in its pool, because the scheduler tries
// slices in the order of their names. It is the form that drivers use themselves.
func namePrefix(index int, driver, node string) string {
	return fmt.Sprintf("%05x-%s-%s-", index, driver, node)
}

func (s *heldSlice) index() (int, bool) {
	digits, _, _ := strings.Cut(s.meta.Name, "-")
	index, err := strconv.ParseUint(digits, 16, 31)
	return int(index), err == nil
}

// diff returns the changes that turn a driver's held slices into the wanted ones.
func diff(wanted wantedPools, held map[string]*heldSlice) []change {
	byPool := map[string][]*heldSlice{}
	for _, name := range slices.Sorted(maps.Keys(held)) {
		pool := held[name].pool.Name
		byPool[pool] = append(byPool[pool], held[name])
	}
	var changes []change
	// Unwanted pools go first, so that a device which has moved is never offered twice.
	for _, pool := range slices.Sorted(maps.Keys(byPool)) {
		if _, isWanted := wanted[pool]; !isWanted {
			changes = append(changes, diffPool(pool, nil, byPool[pool])...)
		}
	}
	for _, pool := range slices.Sorted(maps.Keys(wanted)) {
		changes = append(changes, diffPool(pool, wanted[pool], byPool[pool])...)
	}
	return changes
}

func diffPool(name string, wanted []content, held []*heldSlice) []change {
	pool := resourcev1.ResourcePool{Name: name, Generation: 1, ResourceSliceCount: int64(len(wanted))}
	for _, slice := range held {
		pool.Generation = max(pool.Generation, slice.pool.Generation)
	}

	placed := make([]*heldSlice, len(wanted))
	var deletions []change
	for _, slice := range held {
		if i, ok := slice.index(); ok && i < len(placed) && placed[i] == nil {
			placed[i] = slice
		} else {
			deletions = append(deletions, change{held: slice})
		}
	}
	isCurrent := func(i int) bool {
		return placed[i] != nil && placed[i].pool == pool && placed[i].content == wanted[i]
	}

	// Between two writes, the scheduler would see a mix of two inventories. It ignores
	// a new generation until that is complete.
	visible := 0
	for i := range wanted {
		if !isCurrent(i) {
			visible++
		}
	}
	for _, deletion := range deletions {
		if deletion.held.pool.Generation == pool.Generation {
			visible++
		}
	}
	if visible > 1 && len(held) > 0 {
		pool.Generation++
	}

	var changes []change
	for i := range wanted {
		if !isCurrent(i) || !placed[i].owned {
			changes = append(changes, change{held: placed[i], pool: pool, index: i, content: wanted[i]})
		}
	}
	return append(changes, deletions...)
}
