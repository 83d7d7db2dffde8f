package criclient

import (
	"context"
	"fmt"
	"iter"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/internal/backoff"
)

const (
	// settleTime is how long a silent stream must last to count as accepted.
	// CRI has no acknowledgement: a refusal arrives as the first message would.
	settleTime = 100 * time.Millisecond

	// maxResubscribeDelay is longer than maxRetryDelay because each stream
	// that is accepted and then breaks costs the reader a relist.
	maxResubscribeDelay = time.Second

	podUIDLabel = "io.kubernetes.pod.uid"
)

// An EventType says what an [Event] reports.
type EventType string

// These two are about the stream of events itself.
const (
	// Relist says that events flow from now on, but that earlier ones may have
	// been missed: list everything once, and stop polling. It follows each
	// connection, and replaces the backlog of a reader that fell far behind.
	Relist EventType = "Relist"
	// Interrupted says that no events will come until the next Relist, because
	// the runtime is away or has none to offer: poll meanwhile.
	Interrupted EventType = "Interrupted"
)

// These are about a container or a sandbox.
const (
	Created EventType = "Created"
	Started EventType = "Started"
	Stopped EventType = "Stopped"
	Deleted EventType = "Deleted"
	// Changed stands for any type of event that is newer than this package.
	Changed EventType = "Changed"
)

// An Event is a hint that something changed. It can be stale, since a runtime
// may replay old events: read the truth from the runtime.
type Event struct {
	Type EventType

	// ContainerID is the runtime's ID of the container or sandbox concerned.
	ContainerID string
	// SandboxID equals ContainerID in an event about a sandbox. It is empty
	// if the runtime gave none, as it may once the sandbox is gone.
	SandboxID string
	// PodUID is empty if the runtime gave none, like SandboxID.
	PodUID types.UID

	// Err is the cause of an Interrupted event. Its gRPC code is
	// Unimplemented if the runtime has no events.
	Err error
}

// Events follows the runtime's container events until ctx ends, the client is
// closed or the reader leaves the loop. The first event is [Relist] or
// [Interrupted], and until then the reader should act as if interrupted.
//
// A broken stream is reopened. A runtime that has no events is asked again
// after it restarts.
//
// The runtime is drained however slow the reader is, because in containerd one
// stalled subscriber blocks every container's creation. Once 4096 events wait,
// a Relist takes their place.
func (c *Client) Events(ctx context.Context) iter.Seq[Event] {
	return func(yield func(Event) bool) {
		var wg sync.WaitGroup
		defer wg.Wait()
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()

		queue := newEventQueue()
		wg.Go(func() {
			defer cancel()
			c.followEvents(ctx, queue)
		})
		for {
			event, ok := queue.pop(ctx)
			if !ok || !yield(event) {
				return
			}
		}
	}
}

// followEvents subscribes again and again, until ctx ends or the client closes.
func (c *Client) followEvents(ctx context.Context, queue *eventQueue) {
	log := logr.FromContextOrDiscard(ctx)
	delay := minRetryDelay
	for {
		session, start := c.runtimeConn.session.Load(), time.Now()
		err := c.drainEvents(ctx, queue)
		select {
		case <-ctx.Done():
			return
		case <-c.runtimeConn.closed:
			return
		default:
		}
		log.V(2).Info("No container events from the runtime", "err", err)
		queue.push(Event{Type: Interrupted, Err: fmt.Errorf("container events: %w", err)})

		if time.Since(start) > maxResubscribeDelay {
			delay = minRetryDelay
		}
		var (
			retry     <-chan time.Time
			restarted <-chan struct{}
		)
		if status.Code(err) == codes.Unimplemented {
			restarted = session.ended
		} else {
			retry = time.After(backoff.Jitter(delay))
			delay = backoff.Policy{Initial: minRetryDelay, Max: maxResubscribeDelay}.Next(delay)
		}
		select {
		case <-retry:
		case <-restarted:
		case <-ctx.Done():
			return
		case <-c.runtimeConn.closed:
			return
		}
	}
}

// drainEvents moves one stream's events to the queue, and returns why it ended.
func (c *Client) drainEvents(ctx context.Context, queue *eventQueue) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	// To an observer, the call lasts until the stream is accepted.
	ctx, endCall := c.observed.begin(ctx, runtimeapi.RuntimeService_GetContainerEvents_FullMethodName, nil)
	stream, err := c.runtime.GetContainerEvents(ctx, &runtimeapi.GetEventsRequest{})
	if err != nil {
		endCall(err)
		return err
	}

	var once sync.Once
	accepted := func() {
		once.Do(func() {
			endCall(nil)
			queue.push(Event{Type: Relist})
		})
	}
	timer := time.AfterFunc(settleTime, accepted)
	defer timer.Stop()

	for {
		response, err := stream.Recv()
		if err != nil {
			// After this, a timer that has just fired can't announce a dead stream.
			once.Do(func() { endCall(err) })
			return err
		}
		accepted()
		queue.push(eventFrom(response))
		if created := response.GetCreatedAt(); c.onEvent != nil && created != 0 {
			c.onEvent(max(time.Since(time.Unix(0, created)), 0)) // The clock may have been set back.
		}
	}
}

func eventFrom(response *runtimeapi.ContainerEventResponse) Event {
	sandbox := response.GetPodSandboxStatus()
	event := Event{
		Type:        Changed,
		ContainerID: response.GetContainerId(),
		SandboxID:   sandbox.GetId(),
		PodUID:      types.UID(sandbox.GetMetadata().GetUid()),
	}
	if containers := response.GetContainersStatuses(); event.PodUID == "" && len(containers) > 0 {
		event.PodUID = types.UID(containers[0].GetLabels()[podUIDLabel])
	}
	switch response.GetContainerEventType() {
	case runtimeapi.ContainerEventType_CONTAINER_CREATED_EVENT:
		event.Type = Created
	case runtimeapi.ContainerEventType_CONTAINER_STARTED_EVENT:
		event.Type = Started
	case runtimeapi.ContainerEventType_CONTAINER_STOPPED_EVENT:
		event.Type = Stopped
	case runtimeapi.ContainerEventType_CONTAINER_DELETED_EVENT:
		event.Type = Deleted
	}
	return event
}
