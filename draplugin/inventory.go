package draplugin

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/go-logr/logr"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/nodekit/nodekit/draplugin/inventory"
	"github.com/nodekit/nodekit/draplugin/inventory/apiv1"
	"github.com/nodekit/nodekit/internal/backoff"
	"github.com/nodekit/nodekit/internal/localgrpc"
)

// inventorySource is where an instance serves its inventory.
type inventorySource uint8

const (
	notLookedFor inventorySource = iota
	onEndpoint
	onSibling
	nowhere
)

// publishTimeout is enough to have the largest inventory validated at the usual rate of requests.
const publishTimeout = time.Minute

var refusalBackOff = backoff.Policy{Initial: 2 * time.Second, Max: 5 * time.Minute}

type inventoryMessage = apiv1.ListAndWatchResourcesResponse

// followInventory passes the instance's inventories on to the publisher until ctx ends.
func (r *Registry) followInventory(ctx context.Context, in *instance) {
	if r.publisher == nil {
		return
	}
	if in.inventory == notLookedFor {
		in.inventory = locateInventory(in.plugin.Endpoint)
	}
	if in.inventory != nowhere && r.streamInventory(ctx, in) {
		logr.FromContextOrDiscard(ctx).V(2).Info("The DRA driver publishes its own ResourceSlices")
		in.inventory = nowhere
	}
	if in.inventory == nowhere && ctx.Err() == nil {
		r.publisher.Cede(in.plugin.Name)
	}
}

// locateInventory passes over a sibling socket that an earlier version of the driver left behind.
func locateInventory(endpoint string) inventorySource {
	conn, err := net.Dial("unix", inventory.SiblingSocket(endpoint))
	switch {
	case err == nil:
		conn.Close()
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, syscall.EINVAL): // The last is a path too long.
		return onEndpoint
	}
	return onSibling
}

func (r *Registry) streamInventory(ctx context.Context, in *instance) (unimplemented bool) {
	refusals := refusalLog{registry: r, driver: in.plugin.Name}
	conn := in.conn
	if in.inventory == onSibling {
		var err error
		if conn, err = localgrpc.NewClient(inventory.SiblingSocket(in.plugin.Endpoint)); err != nil {
			refusals.add(ctx, err)
			return false
		}
		defer conn.Close()
	}

	// Publishing waits for the API server. Meanwhile, each message replaces the last.
	latest := make(chan *inventoryMessage, 1)
	ctx, cancel := context.WithCancel(ctx)
	var publishing sync.WaitGroup
	defer publishing.Wait()
	defer cancel()
	publishing.Go(func() {
		publishEach(ctx, latest, func(ctx context.Context, message *inventoryMessage) error {
			err := r.publish(ctx, in.plugin.Name, message)
			refusals.add(ctx, err)
			return err
		})
	})

	return stream[inventoryMessage]{
		name: "inventory",
		open: func(ctx context.Context) (grpc.ServerStreamingClient[inventoryMessage], error) {
			return apiv1.NewInventoryClient(conn).ListAndWatchResources(ctx, &apiv1.ListAndWatchResourcesRequest{}, grpc.MaxCallRecvMsgSize(inventory.MaxBytes))
		},
		receive: func(message *inventoryMessage) {
			select {
			case <-latest:
			default:
			}
			latest <- message
		},
		broken: func(err error) {
			if s := status.Convert(err); s.Code() == codes.ResourceExhausted {
				refusals.add(ctx, fmt.Errorf("the inventory is too large: %s", s.Message()))
			}
		},
	}.follow(ctx)
}

// publishEach calls publish for one message at a time, until ctx ends. A call that
// is stuck gives way to a later message, which the API server may not forbid. One that
// fails is repeated, because the policy that refused it may pass.
func publishEach(ctx context.Context, latest chan *inventoryMessage, publish func(context.Context, *inventoryMessage) error) {
	var message *inventoryMessage
	var delay time.Duration // zero unless the message was refused
	for {
		var retry <-chan time.Time
		if delay > 0 {
			retry = time.After(backoff.Jitter(delay))
		}
		select {
		case message = <-latest:
			delay = 0
		case <-retry:
		case <-ctx.Done():
			return
		}
		attempt, cancel := context.WithCancel(ctx)
		var call sync.WaitGroup
		call.Go(func() {
			defer cancel()
			if publish(attempt, message) == nil {
				delay = 0
			} else {
				delay = refusalBackOff.Next(delay)
			}
		})
		for attempt.Err() == nil {
			select {
			case <-attempt.Done():
			case <-time.After(publishTimeout):
				if len(latest) > 0 {
					cancel()
				}
			}
		}
		call.Wait()
	}
}

func (r *Registry) publish(ctx context.Context, driver string, message *inventoryMessage) error {
	pools, err := inventory.Decode(message)
	if err != nil {
		return err
	}
	return r.publisher.Publish(ctx, driver, pools...)
}

// refusalLog reports why a driver's inventory was refused, but not twice in a row.
type refusalLog struct {
	registry *Registry
	driver   string

	mu   sync.Mutex
	last string
}

// add takes the outcome for one inventory, which is nil if it was accepted.
func (l *refusalLog) add(ctx context.Context, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case err == nil:
		l.last = ""
	case ctx.Err() == nil && err.Error() != l.last:
		l.last = err.Error()
		logr.FromContextOrDiscard(ctx).Error(err, "Refused a DRA driver's inventory; the last good one stays")
		l.registry.node.Warningf("InvalidDeviceInventory", "Refused the inventory of DRA driver %s: %v", l.driver, err)
	}
}
