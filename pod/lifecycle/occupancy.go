package lifecycle

import (
	"iter"
	"slices"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit"
)

// occupancy knows which pods hold room on the node, and which wait for it. It is
// safe for concurrent use.
type occupancy struct {
	store Store

	mu sync.Mutex
	// admitted pods hold room until they are released.
	admitted sets.Set[types.UID]
	// waiting pods have asked for admission and have not got it. The arriving ones
	// among them are critical, and the room that they wait for is kept for them.
	waiting, arriving sets.Set[types.UID]
	// ending pods will be released, although their sources may still want them.
	ending sets.Set[types.UID]
	// releases counts the times that room was given back.
	releases uint64
}

func (o *occupancy) init(store Store) {
	o.store = store
	o.admitted = sets.New[types.UID]()
	o.waiting = sets.New[types.UID]()
	o.arriving = sets.New[types.UID]()
	o.ending = sets.New[types.UID]()
}

// beginWaiting notes that a pod asks for admission. It returns the count of releases so far.
func (o *occupancy) beginWaiting(uid types.UID) uint64 {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.waiting.Insert(uid)
	return o.releases
}

// keepRoom notes that a critical pod waits for leaving pods, which the victims join.
func (o *occupancy) keepRoom(uid types.UID, victims []types.UID) {
	o.mu.Lock()
	o.arriving.Insert(uid)
	o.mu.Unlock()
	for _, victim := range victims {
		o.markEnding(victim)
	}
}

func (o *occupancy) admit(uid types.UID) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.waiting.Delete(uid)
	o.arriving.Delete(uid)
	o.admitted.Insert(uid)
}

// markEnding notes that a pod will be released. It ignores one that has been.
func (o *occupancy) markEnding(uid types.UID) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.admitted.Has(uid) || o.waiting.Has(uid) {
		o.ending.Insert(uid)
	}
}

// release forgets a pod. If that makes room, it returns the pods that wait.
func (o *occupancy) release(uid types.UID) (waiting []types.UID) {
	o.mu.Lock()
	defer o.mu.Unlock()
	heldRoom := o.admitted.Has(uid) || o.arriving.Has(uid)
	o.admitted.Delete(uid)
	o.waiting.Delete(uid)
	o.arriving.Delete(uid)
	o.ending.Delete(uid)
	if !heldRoom {
		return nil
	}
	o.releases++
	return o.waiting.UnsortedList()
}

func (o *occupancy) isEnding(uid types.UID) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.ending.Has(uid)
}

func (o *occupancy) isArriving(uid types.UID) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.arriving.Has(uid)
}

// othersArriving reports whether room is being kept for any pod but this one.
func (o *occupancy) othersArriving(uid types.UID) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.arriving.Has(uid) {
		return o.arriving.Len() > 1
	}
	return o.arriving.Len() > 0
}

// mayHaveMoreRoom reports whether a pod is leaving, or has left since the given
// count of releases.
func (o *occupancy) mayHaveMoreRoom(releases uint64) bool {
	if slices.ContainsFunc(o.occupants(), func(p occupant) bool { return p.state == occupantLeaving }) {
		return true
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.releases != releases
}

// An occupant is a pod that holds room, or for which room is kept.
type occupant struct {
	*nodekit.PodSnapshot
	state occupantState
}

type occupantState int

const (
	occupantStaying occupantState = iota
	occupantArriving
	occupantLeaving
)

func (o *occupancy) occupants() []occupant {
	o.mu.Lock()
	defer o.mu.Unlock()
	var all []occupant
	for uid := range o.admitted.Union(o.arriving) {
		snapshot := o.store.Get(uid)
		switch {
		case snapshot == nil:
		case snapshot.Removed, snapshot.Pod.DeletionTimestamp != nil, o.ending.Has(uid):
			all = append(all, occupant{snapshot, occupantLeaving})
		case o.arriving.Has(uid):
			all = append(all, occupant{snapshot, occupantArriving})
		default:
			all = append(all, occupant{snapshot, occupantStaying})
		}
	}
	return all
}

// others is [nodekit.AdmitArgs.Active] for a pod. It costs nothing unless a hook asks.
func (o *occupancy) others(uid types.UID, without sets.Set[types.UID]) iter.Seq[*v1.Pod] {
	return func(yield func(*v1.Pod) bool) {
		for _, other := range o.occupants() {
			if other.Pod.UID == uid || without.Has(other.Pod.UID) {
				continue
			}
			if !yield(other.Pod) {
				return
			}
		}
	}
}

// A forecast is the node as a new pod would find it once the leaving pods have gone.
type forecast struct {
	nodekit.ProposeArgs
	// removed is one of the leaving pods that has left its source, or nil.
	removed *v1.Pod
}

func (o *occupancy) forecast(pod *v1.Pod) forecast {
	f := forecast{ProposeArgs: nodekit.ProposeArgs{Pod: pod, Leaving: sets.New[types.UID]()}}
	for _, other := range o.occupants() {
		if other.Pod.UID == pod.UID {
			continue
		}
		switch other.state {
		case occupantLeaving:
			f.Leaving.Insert(other.Pod.UID)
		case occupantArriving:
			f.Arriving = append(f.Arriving, other.Pod)
		case occupantStaying:
		}
		if other.Removed {
			f.removed = other.Pod
		}
	}
	return f
}

// leaveOut counts more pods as leaving.
func (f *forecast) leaveOut(victims []types.UID) {
	f.Leaving.Insert(victims...)
	f.Arriving = slices.DeleteFunc(f.Arriving, func(pod *v1.Pod) bool { return f.Leaving.Has(pod.UID) })
}
