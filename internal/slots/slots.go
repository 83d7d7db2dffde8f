// Package slots limits how many of something are under way, and serves those who wait by priority.
package slots

import (
	"container/heap"
	"sync"
)

// A Queue hands out a limited number of slots: to the highest priority first, and within a
// priority in the order of arrival. It is safe for concurrent use.
type Queue struct {
	limit int

	mu       sync.Mutex
	taken    int
	arrivals uint64
	waiting  line
}

// NewQueue returns a queue with that many slots.
func NewQueue(limit int) *Queue { return &Queue{limit: limit} }

type state int

const (
	waiting state = iota
	holding
	left
)

// A Ticket is a place in a [Queue], and then a slot.
type Ticket struct {
	queue   *Queue
	arrival uint64
	granted chan struct{}

	// These are guarded by queue.mu.
	state    state
	priority int
	index    int // in queue.waiting
}

// Join takes a place in the queue without blocking. The caller must call [Ticket.Leave].
func (q *Queue) Join(priority int) *Ticket {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.arrivals++
	t := &Ticket{queue: q, arrival: q.arrivals, granted: make(chan struct{}), priority: priority}
	heap.Push(&q.waiting, t)
	q.fill()
	return t
}

// Take returns a ticket that has a slot at once, beyond the limit if need be.
func (q *Queue) Take() *Ticket {
	q.mu.Lock()
	defer q.mu.Unlock()
	t := &Ticket{queue: q, granted: make(chan struct{})}
	q.grant(t)
	return t
}

// Waiting returns how many tickets have no slot yet.
func (q *Queue) Waiting() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.waiting)
}

// GrantExtra gives the next in line, if there is one, a slot beyond the limit.
func (q *Queue) GrantExtra() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.waiting) > 0 {
		q.grantNext()
	}
}

// fill hands out the free slots. The caller holds q.mu.
func (q *Queue) fill() {
	for q.taken < q.limit && len(q.waiting) > 0 {
		q.grantNext()
	}
}

func (q *Queue) grantNext() { q.grant(heap.Pop(&q.waiting).(*Ticket)) }

func (q *Queue) grant(t *Ticket) {
	t.state = holding
	q.taken++
	close(t.granted)
}

// Granted is closed once the ticket has a slot.
func (t *Ticket) Granted() <-chan struct{} { return t.granted }

// Raise gives a ticket that still waits at least that priority.
func (t *Ticket) Raise(priority int) {
	t.queue.mu.Lock()
	defer t.queue.mu.Unlock()
	if t.state == waiting && priority > t.priority {
		t.priority = priority
		heap.Fix(&t.queue.waiting, t.index)
	}
}

// Leave gives up the place or the slot. Further calls do nothing.
func (t *Ticket) Leave() {
	q := t.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	switch t.state {
	case waiting:
		heap.Remove(&q.waiting, t.index)
	case holding:
		q.taken--
		q.fill()
	case left:
	}
	t.state = left
}

// line is a [heap.Interface] whose least ticket is the next to be served.
type line []*Ticket

func (l *line) Len() int { return len(*l) }

func (l *line) Less(i, j int) bool {
	a, b := (*l)[i], (*l)[j]
	if a.priority != b.priority {
		return a.priority > b.priority
	}
	return a.arrival < b.arrival
}

func (l *line) Swap(i, j int) {
	tickets := *l
	tickets[i], tickets[j] = tickets[j], tickets[i]
	tickets[i].index, tickets[j].index = i, j
}

func (l *line) Push(ticket any) {
	t := ticket.(*Ticket)
	t.index = len(*l)
	*l = append(*l, t)
}

func (l *line) Pop() any {
	last := len(*l) - 1
	t := (*l)[last]
	(*l)[last] = nil
	*l = (*l)[:last]
	return t
}
