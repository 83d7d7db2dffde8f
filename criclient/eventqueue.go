package criclient

import (
	"context"
	"sync"

	"github.com/nodekit/nodekit/internal/background"
)

// maxBacklog is room for every event of several hundred pods starting at once.
const maxBacklog = 4096

// An eventQueue stands between the runtime and one reader, and never makes the
// runtime wait.
type eventQueue struct {
	wake chan struct{}

	mu          sync.Mutex
	events      []Event
	interrupted bool // the last event pushed was Interrupted
}

func newEventQueue() *eventQueue {
	return &eventQueue{wake: make(chan struct{}, 1)}
}

// push adds an event, unless it repeats an interruption.
func (q *eventQueue) push(event Event) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.interrupted && event.Type == Interrupted {
		return
	}
	q.interrupted = event.Type == Interrupted

	if len(q.events) == maxBacklog {
		// Either notice makes the reader list, which covers all that is dropped.
		q.events = nil
		if event.Type != Interrupted {
			event = Event{Type: Relist}
		}
	}
	q.events = append(q.events, event)
	background.Notify(q.wake)
}

// pop waits for the oldest event. It returns false once ctx has ended.
func (q *eventQueue) pop(ctx context.Context) (Event, bool) {
	for ctx.Err() == nil {
		if event, ok := q.tryPop(); ok {
			return event, true
		}
		select {
		case <-q.wake:
		case <-ctx.Done():
		}
	}
	return Event{}, false
}

func (q *eventQueue) tryPop() (Event, bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.events) == 0 {
		q.events = nil // let go of a burst's memory
		return Event{}, false
	}
	event := q.events[0]
	q.events = q.events[1:]
	return event, true
}
