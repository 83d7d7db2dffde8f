package podwatch

import (
	"container/list"
	"maps"
	"sync"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
)

// watcher is one watch's queue of lives to look at. What to send is decided only
// when a life's turn comes, from the store, which is how changes merge.
type watcher struct {
	store  Store
	filter func(*v1.Pod) bool
	wake   chan struct{}

	mu     sync.Mutex
	queue  list.List // of *life; a nil one stands for Synced
	queued map[*life]*list.Element
	// claimed has the revision that the reader has of each life. A life that is being offered
	// to it for the first time has 0. There is an entry for each watcher and pod, so they hold
	// no pointers for the garbage collector to follow.
	claimed map[serial]uint64
}

func newWatcher(store Store, filter func(*v1.Pod) bool) *watcher {
	return &watcher{
		store:   store,
		filter:  filter,
		wake:    make(chan struct{}, 1),
		queued:  map[*life]*list.Element{},
		claimed: map[serial]uint64{},
	}
}

// delivery is an event before it is given the form that its reader wants.
type delivery struct {
	eventType EventType
	life      *life
	snapshot  *nodekit.PodSnapshot
}

// begin queues the initial replay. The caller holds mu.
func (w *watcher) begin(lives []*life) {
	for _, l := range lives {
		w.push(l)
	}
	w.queue.PushBack((*life)(nil))
}

func (w *watcher) enqueue(lives []*life) {
	w.mu.Lock()
	for _, l := range lives {
		w.push(l)
	}
	w.mu.Unlock()
	background.Notify(w.wake)
}

func (w *watcher) push(l *life) {
	place, isQueued := w.queued[l]
	passedUnseen := l.tombstone.Load() != nil && !w.hasClaimed(l)
	switch {
	case passedUnseen && isQueued:
		// This is what bounds the queue.
		w.queue.Remove(place)
		delete(w.queued, l)
	case !passedUnseen && !isQueued:
		w.queued[l] = w.queue.PushBack(l)
	}
}

func (w *watcher) hasClaimed(l *life) bool {
	_, ok := w.claimed[l.serial]
	return ok
}

// next returns the next event, or false if there is none for now.
func (w *watcher) next() (delivery, bool) {
	for {
		l, sent, ok := w.claim()
		if !ok {
			return delivery{}, false
		}
		if l == nil {
			return delivery{eventType: Synced}, true
		}
		d, sent := w.decide(l, sent)
		w.record(l, sent)
		if d.eventType != "" {
			return d, true
		}
	}
}

// claim takes the next life from the queue, and returns the revision that the reader has of it.
func (w *watcher) claim() (l *life, sent uint64, ok bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.queue.Len() == 0 {
		return nil, 0, false
	}
	l = w.queue.Remove(w.queue.Front()).(*life)
	if l == nil {
		w.queued = maps.Collect(maps.All(w.queued)) // The old map has room for the whole replay.
		return nil, 0, true
	}
	delete(w.queued, l)
	sent = w.claimed[l.serial]
	w.claimed[l.serial] = sent // With the key in place, push keeps the end of a new life too.
	return l, sent, true
}

// record notes the revision that the reader has. With 0, it does not know of the life.
func (w *watcher) record(l *life, sent uint64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if sent == 0 {
		delete(w.claimed, l.serial)
	} else {
		w.claimed[l.serial] = sent
	}
}

// decide works out what a reader who has that revision must be told of a life, if anything,
// and which revision it then has.
func (w *watcher) decide(l *life, sent uint64) (delivery, uint64) {
	// Read before the snapshot, changed can only be older than it.
	known, changed := sent != 0, l.changed.Load()
	snapshot := l.current(w.store)
	if snapshot == nil {
		// If the tombstone is not yet set, the life is about to be queued again.
		if last := l.tombstone.Load(); known && last != nil {
			return delivery{Deleted, l, last}, 0
		}
		return delivery{}, sent
	}
	if known && changed <= sent {
		return delivery{}, sent
	}
	matches := w.filter == nil || w.filter(view(snapshot))
	switch {
	case matches && known:
		return delivery{Modified, l, snapshot}, snapshot.Revision
	case matches:
		return delivery{Added, l, snapshot}, snapshot.Revision
	case known:
		return delivery{Deleted, l, snapshot}, 0
	default:
		return delivery{}, 0
	}
}
