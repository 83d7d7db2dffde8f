package image

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// usage knows when images were last used, and which are about to be. It decides
// the race between a pod that takes an image and a collection that removes it: the
// runtime's list of containers can't, being out of date as soon as it is made.
type usage struct {
	mu      sync.Mutex
	records map[string]record               // by image ID
	holds   map[types.UID]map[holder]string // to image ID
	wanted  map[string]int                  // full names that are being looked up or pulled

	// removing is the ID of the image being removed, and removed is closed after that.
	removing string
	removed  chan struct{}
	removals uint64
}

// holder is what in a pod needs an image.
type holder struct{ container, reference string }

type record struct {
	// lastUsed is zero if the image was not seen in use.
	firstSeen, lastUsed time.Time
}

// unusedImage is an image that nothing used when it was listed.
type unusedImage struct {
	*runtimeapi.Image
	record
}

func newUsage() *usage {
	return &usage{records: map[string]record{}, holds: map[types.UID]map[holder]string{}, wanted: map[string]int{}}
}

// want protects the image of that name, whose ID is not known yet, until done.
func (u *usage) want(fullName string) (done func()) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.wanted[fullName]++
	return func() {
		u.mu.Lock()
		defer u.mu.Unlock()
		if u.wanted[fullName]--; u.wanted[fullName] == 0 {
			delete(u.wanted, fullName)
		}
	}
}

func (u *usage) removalCount() uint64 {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.removals
}

// hold protects an image that was looked up after removalCount returned removals.
// It reports false if the image may have gone since, and must be looked up again.
func (u *usage) hold(ctx context.Context, pod types.UID, h holder, id string, removals uint64) (bool, error) {
	u.mu.Lock()
	if u.removed != nil && u.removing == id {
		removed := u.removed
		u.mu.Unlock()
		select {
		case <-removed:
		case <-ctx.Done():
		}
		return false, ctx.Err()
	}
	defer u.mu.Unlock()
	if u.removals != removals {
		return false, nil
	}
	if u.holds[pod] == nil {
		u.holds[pod] = map[holder]string{}
	}
	u.holds[pod][h] = id
	u.touch(id, time.Now())
	return true, nil
}

// isHeld reports whether that is the image that the holder was last given.
func (u *usage) isHeld(pod types.UID, h holder, id string) bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	held, ok := u.holds[pod][h]
	return ok && held == id
}

func (u *usage) release(pod types.UID) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, id := range u.holds[pod] {
		u.touch(id, time.Now())
	}
	delete(u.holds, pod)
}

// touch records a use. The caller holds u.mu.
func (u *usage) touch(id string, now time.Time) {
	r, known := u.records[id]
	if !known {
		r.firstSeen = now
	}
	r.lastUsed = now
	u.records[id] = r
}

// observe takes in a whole list of images, begun at listed, and returns the unused
// ones. inUse has the IDs and digests that the runtime's containers refer to.
func (u *usage) observe(images []*runtimeapi.Image, inUse map[string]bool, listed time.Time) []unusedImage {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, holds := range u.holds {
		for _, id := range holds {
			inUse[id] = true
		}
	}
	var unused []unusedImage
	present := make(map[string]bool, len(images))
	for _, image := range images {
		id := image.GetId()
		present[id] = true
		if image.GetPinned() || inUse[id] || slices.ContainsFunc(image.GetRepoDigests(), func(d string) bool { return inUse[d] }) {
			u.touch(id, time.Now())
			continue
		}
		r, known := u.records[id]
		if !known {
			r.firstSeen = listed
			u.records[id] = r
		}
		// A pod that came and went during the listing has left a container behind.
		if !r.lastUsed.After(listed) {
			unused = append(unused, unusedImage{image, r})
		}
	}
	maps.DeleteFunc(u.records, func(id string, r record) bool { return !present[id] && r.lastUsed.Before(listed) })
	return unused
}

// removeIfUnused calls remove, unless the image was taken or asked for since it was
// observed. Pods that ask meanwhile wait. Calls must not overlap.
func (u *usage) removeIfUnused(image unusedImage, remove func() error) (removed bool, err error) {
	u.mu.Lock()
	names := slices.Concat(image.GetRepoTags(), image.GetRepoDigests())
	if u.records[image.GetId()] != image.record || slices.ContainsFunc(names, func(n string) bool { return u.wanted[n] > 0 }) {
		u.mu.Unlock()
		return false, nil
	}
	u.removing, u.removed = image.GetId(), make(chan struct{})
	u.mu.Unlock()

	err = remove()

	u.mu.Lock()
	defer u.mu.Unlock()
	if err == nil {
		delete(u.records, image.GetId())
	}
	u.removals++
	close(u.removed)
	u.removed = nil
	return err == nil, err
}
