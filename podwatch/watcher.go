package podwatch

import (
	"container/list"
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

	mu      sync.Mutex
	entries map[*life]*entry // the lives that are queued or claimed
	queue   list.List        // of *entry; one without a life stands for Synced
}

type entry struct {
	life   *life
	queued *list.Element
	// claimed means that the reader knows of the life, or may be about to.
	claimed bool
	// sent is the revision that the reader has, or 0. Only its goroutine uses it.
	sent uint64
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
	w.queue.PushBack(&entry{})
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
	e := w.entries[l]
	if l.tombstone.Load() != nil && (e == nil || !e.claimed) {
		// Dropping the lives that passed unseen is what bounds the queue.
		if e != nil {
			w.queue.Remove(e.queued)
			delete(w.entries, l)
		}
		return
	}
	if e == nil {
		e = &entry{life: l}
		w.entries[l] = e
	}
	if e.queued == nil {
		e.queued = w.queue.PushBack(e)
	}
}

// next returns the next event, or false if there is none for now.
func (w *watcher) next() (delivery, bool) {
	for e := w.claim(); e != nil; e = w.claim() {
		if e.life == nil {
			return delivery{eventType: Synced}, true
		}
		d, ok := w.decide(e)
		if e.sent == 0 {
			w.release(e)
		}
		if ok {
			return d, true
		}
	}
	return delivery{}, false
}

func (w *watcher) claim() *entry {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.queue.Len() == 0 {
		return nil
	}
	e := w.queue.Remove(w.queue.Front()).(*entry)
	e.queued, e.claimed = nil, true
	return e
}

func (w *watcher) release(e *entry) {
	w.mu.Lock()
	defer w.mu.Unlock()
	e.claimed = false
	if e.queued == nil {
		delete(w.entries, e.life)
	}
}

// decide works out what the reader must be told of a life, and records it as sent.
func (w *watcher) decide(e *entry) (delivery, bool) {
	// Read before the snapshot, changed can only be older than it.
	known, changed := e.sent != 0, e.life.changed.Load()
	snapshot := e.life.current(w.store)
	if snapshot == nil {
		// If the tombstone is not yet set, the life is about to be queued again.
		last := e.life.tombstone.Load()
		if last != nil {
			e.sent = 0
		}
		return delivery{Deleted, e.life, last}, known && last != nil
	}
	if known && changed <= e.sent {
		return delivery{}, false
	}
	if w.filter != nil && !w.filter(view(snapshot)) {
		e.sent = 0
		return delivery{Deleted, e.life, snapshot}, known
	}
	e.sent = snapshot.Revision
	if known {
		return delivery{Modified, e.life, snapshot}, true
	}
	return delivery{Added, e.life, snapshot}, true
}
