package podwatch

import (
	"cmp"
	"context"
	"iter"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/internal/background"
)

// Watch yields events until the loop is left, ctx ends or Run returns. It first
// waits for Run, and for the store's sources to sync. Each loop over the result is
// a new watch.
//
// If filter is not nil, only pods that it accepts are seen: one that begins to
// match is Added, and one that ceases to is Deleted. It runs on the loop's goroutine.
func (b *Broadcaster) Watch(ctx context.Context, filter func(*v1.Pod) bool) iter.Seq[Event] {
	return func(yield func(Event) bool) {
		for d := range b.deliveries(ctx, filter) {
			event := Event{Type: d.eventType}
			if d.snapshot != nil {
				event.Pod = view(d.snapshot)
			}
			if !yield(event) {
				return
			}
		}
	}
}

func (b *Broadcaster) deliveries(ctx context.Context, filter func(*v1.Pod) bool) iter.Seq[delivery] {
	return func(yield func(delivery) bool) {
		await := func(c <-chan struct{}) bool {
			select {
			case <-c:
				return true
			case <-ctx.Done():
			case <-b.stopped:
			}
			return false
		}
		if !await(b.subscribed) || !await(b.store.AllSynced()) {
			return
		}
		w := b.register(filter)
		defer b.unregister(w)
		for ctx.Err() == nil && !background.IsClosed(b.stopped) {
			if d, ok := w.next(); !ok {
				await(w.wake)
			} else if !yield(d) {
				return
			}
		}
	}
}

func (b *Broadcaster) register(filter func(*v1.Pod) bool) *watcher {
	w := newWatcher(b.store, filter)
	// Holding the watcher's lock keeps changes out until its queue is filled,
	// without making the store wait for that.
	w.mu.Lock()
	defer w.mu.Unlock()
	b.mu.Lock()
	lives := slices.Collect(maps.Values(b.lives))
	b.watchers = append(b.watchers, w)
	b.mu.Unlock()
	w.begin(sortedByUID(lives))
	return w
}

func (b *Broadcaster) unregister(w *watcher) {
	b.mu.Lock()
	defer b.mu.Unlock()
	i := slices.Index(b.watchers, w)
	b.watchers = slices.Concat(b.watchers[:i], b.watchers[i+1:])
}

func sortedByUID(lives []*life) []*life {
	slices.SortFunc(lives, func(a, b *life) int { return cmp.Compare(a.uid, b.uid) })
	return lives
}
