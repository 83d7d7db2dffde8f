package podwatch

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"net"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	podsapi "k8s.io/kubelet/pkg/apis/pods/v1alpha1"

	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/backoff"
)

const (
	firstRetry = 50 * time.Millisecond
	lastRetry  = 2 * time.Second
	// maxEventBytes is well above the largest pod that an API server stores.
	maxEventBytes = 64 << 20
)

// Follow watches the Pods API at a Unix socket, nodekit's or a kubelet's, until the
// loop is left or ctx ends.
//
// An error, which comes with an empty event, says that the watch could not begin or
// has broken. If the loop goes on, Follow tries again, at gaps of up to 2 s. It then
// yields just the difference from what it last saw, and another [Synced], so each
// pod's events still run from Added to Deleted. A UID that went and came back in the
// gap is only Modified. A Deleted that was missed has the last known state.
//
// Events of types that this package doesn't know are skipped. The pods are the
// caller's to change.
func Follow(ctx context.Context, socket string) iter.Seq2[Event, error] {
	return func(yield func(Event, error) bool) {
		f := follower{known: map[types.UID][]byte{}}
		retries := backoff.Policy{Initial: firstRetry, Max: lastRetry}
		for retry := firstRetry; ; retry = retries.Next(retry) {
			for event, err := range f.reconcile(receive(ctx, socket)) {
				if err != nil {
					err = fmt.Errorf("watching pods at %s: %w", socket, err)
				}
				if ctx.Err() != nil || !yield(event, err) {
					return
				}
				if event.Type == Synced {
					retry = firstRetry
				}
			}
			if background.Sleep(ctx, backoff.Jitter(retry)) != nil {
				return
			}
		}
	}
}

// receive yields what comes over one connection, and last the error that ended it.
func receive(ctx context.Context, socket string) iter.Seq2[*podsapi.WatchPodsEvent, error] {
	return func(yield func(*podsapi.WatchPodsEvent, error) bool) {
		// The path is kept out of the target, where it would be read as a URL.
		conn, err := grpc.NewClient("passthrough:///localhost",
			grpc.WithTransportCredentials(insecure.NewCredentials()),
			grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
				return new(net.Dialer).DialContext(ctx, "unix", socket)
			}),
		)
		if err != nil {
			yield(nil, err)
			return
		}
		defer conn.Close()
		stream, err := podsapi.NewPodsClient(conn).WatchPods(ctx, &podsapi.WatchPodsRequest{}, grpc.MaxCallRecvMsgSize(maxEventBytes))
		if err != nil {
			yield(nil, err)
			return
		}
		for {
			if event, err := stream.Recv(); !yield(event, err) || err != nil {
				return
			}
		}
	}
}

// follower turns the events of successive connections into one watch.
type follower struct {
	// known has the encoding of each pod that the caller was told of.
	known map[types.UID][]byte
	// unconfirmed are those that the present connection has yet to mention.
	unconfirmed map[types.UID][]byte
}

// reconcile yields the changes that one connection brings, and last its error.
func (f *follower) reconcile(received iter.Seq2[*podsapi.WatchPodsEvent, error]) iter.Seq2[Event, error] {
	return func(yield func(Event, error) bool) {
		f.unconfirmed = maps.Clone(f.known)
		for wire, err := range received {
			var events []Event
			if err == nil {
				events, err = f.apply(wire)
			}
			for _, event := range events {
				if !yield(event, nil) {
					return
				}
			}
			if err != nil {
				yield(Event{}, err)
				return
			}
		}
	}
}

func (f *follower) apply(wire *podsapi.WatchPodsEvent) ([]Event, error) {
	switch wire.GetType() {
	case podsapi.EventType_ADDED, podsapi.EventType_MODIFIED:
		return f.applyPod(wire.GetPod(), false)
	case podsapi.EventType_DELETED:
		return f.applyPod(wire.GetPod(), true)
	case podsapi.EventType_INITIAL_SYNC_COMPLETE:
		var events []Event
		for _, uid := range slices.Sorted(maps.Keys(f.unconfirmed)) {
			deleted, _ := f.applyPod(f.known[uid], true) // It was decoded before.
			events = append(events, deleted...)
		}
		return append(events, Event{Type: Synced}), nil
	default:
		return nil, nil
	}
}

// applyPod trusts its own record over the event's type, since a replay calls every
// pod new, and a kubelet may send one change twice.
func (f *follower) applyPod(encoded []byte, deleted bool) ([]Event, error) {
	pod := &v1.Pod{}
	if err := pod.Unmarshal(encoded); err != nil {
		return nil, fmt.Errorf("decoding a pod: %w", err)
	}
	if pod.UID == "" {
		return nil, errors.New("received a pod without a UID")
	}
	last, known := f.known[pod.UID]
	delete(f.unconfirmed, pod.UID)
	switch {
	case deleted && known:
		delete(f.known, pod.UID)
		return []Event{{Deleted, pod}}, nil
	case deleted || bytes.Equal(last, encoded):
		return nil, nil
	case known:
		f.known[pod.UID] = encoded
		return []Event{{Modified, pod}}, nil
	default:
		f.known[pod.UID] = encoded
		return []Event{{Added, pod}}, nil
	}
}
