package critest

import (
	"context"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/internal/background"
)

const (
	// replayWindow is how long an event waits for a first subscriber.
	replayWindow = 5 * time.Minute
	// stallBacklog is about how many unread events block containerd.
	stallBacklog = 400
)

// eventHub is guarded by Runtime.mu.
type eventHub struct {
	dropping    bool
	subscribers []*subscriber
	unheard     []*runtimeapi.ContainerEventResponse
	progress    chan struct{} // if not nil, closed when a backlog shrinks
}

type subscriber struct {
	backlog []*runtimeapi.ContainerEventResponse
	broken  bool
	wake    chan struct{}
}

// DropEvents makes the runtime lose new events silently, or stop doing so.
func (r *Runtime) DropEvents(drop bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.events.dropping = drop
}

// BreakEvents ends every open event stream with Unavailable, losing the events
// that it had not yet sent.
func (r *Runtime) BreakEvents() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, s := range r.events.subscribers {
		s.broken = true
		s.notify()
	}
}

func (s *subscriber) notify() {
	background.Notify(s.wake)
}

// publish sends an event about a container of s, or about s. The caller holds mu.
func (r *Runtime) publish(kind runtimeapi.ContainerEventType, id string, s *sandbox) {
	hub := &r.events
	if r.legacy || hub.dropping {
		return
	}
	event := &runtimeapi.ContainerEventResponse{ContainerId: id, ContainerEventType: kind, CreatedAt: r.now(), PodSandboxStatus: s.status()}
	for _, c := range s.containers {
		event.ContainersStatuses = append(event.ContainersStatuses, c.status(r.legacy))
	}
	if len(hub.subscribers) == 0 {
		hub.expire()
		hub.unheard = append(hub.unheard, event)
	}
	for _, subscriber := range hub.subscribers {
		subscriber.backlog = append(subscriber.backlog, event)
		subscriber.notify()
	}
}

func (h *eventHub) expire() {
	oldest := time.Now().Add(-replayWindow).UnixNano()
	for len(h.unheard) > 0 && h.unheard[0].GetCreatedAt() < oldest {
		h.unheard = h.unheard[1:]
	}
}

func (h *eventHub) progressed() {
	if h.progress != nil {
		close(h.progress)
		h.progress = nil
	}
}

// awaitSubscribers blocks while any subscriber is far behind.
func (r *Runtime) awaitSubscribers(ctx context.Context) error {
	for {
		r.mu.Lock()
		if !slices.ContainsFunc(r.events.subscribers, func(s *subscriber) bool { return len(s.backlog) > stallBacklog }) {
			r.mu.Unlock()
			return nil
		}
		if r.events.progress == nil {
			r.events.progress = make(chan struct{})
		}
		progress := r.events.progress
		r.mu.Unlock()
		select {
		case <-progress:
		case <-ctx.Done():
			return status.FromContextError(ctx.Err()).Err()
		}
	}
}

func (r runtimeService) GetContainerEvents(_ *runtimeapi.GetEventsRequest, stream grpc.ServerStreamingServer[runtimeapi.ContainerEventResponse]) error {
	s := r.subscribe()
	defer r.unsubscribe(s)
	for {
		event, err := r.nextEvent(s)
		if err != nil {
			return err
		}
		if event != nil {
			if err := stream.Send(event); err != nil {
				return err
			}
			continue
		}
		select {
		case <-s.wake:
		case <-stream.Context().Done():
			return status.FromContextError(stream.Context().Err()).Err()
		}
	}
}

func (r *Runtime) subscribe() *subscriber {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.events.expire()
	s := &subscriber{backlog: r.events.unheard, wake: make(chan struct{}, 1)}
	r.events.unheard = nil
	r.events.subscribers = append(r.events.subscribers, s)
	return s
}

func (r *Runtime) unsubscribe(s *subscriber) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.events.subscribers = slices.DeleteFunc(r.events.subscribers, func(other *subscriber) bool { return other == s })
	r.events.progressed()
}

// nextEvent returns nil if no event waits.
func (r *Runtime) nextEvent(s *subscriber) (*runtimeapi.ContainerEventResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if s.broken {
		return nil, status.Error(codes.Unavailable, "critest: the event stream was broken")
	}
	if len(s.backlog) == 0 {
		s.backlog = nil
		return nil, nil
	}
	event := s.backlog[0]
	s.backlog = s.backlog[1:]
	r.events.progressed()
	return event, nil
}
