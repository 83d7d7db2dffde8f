package draplugin

import (
	"context"
	"time"

	"github.com/go-logr/logr"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/nodekit/nodekit/internal/backoff"
)

// streamBackOff starts afresh once a stream has lasted as long as its longest delay.
var streamBackOff = backoff.Policy{Initial: 50 * time.Millisecond, Max: 5 * time.Second}

// stream is a server-streaming call of a driver's that is reopened whenever it ends.
type stream[Message any] struct {
	name    string
	open    func(context.Context) (grpc.ServerStreamingClient[Message], error)
	receive func(*Message)
	// broken, if not nil, is told why the stream ended.
	broken func(error)
}

// follow returns when ctx ends, or when it finds that the driver lacks the service.
func (s stream[Message]) follow(ctx context.Context) (unimplemented bool) {
	for retries := streamBackOff.Retrier(); ; {
		opened := time.Now()
		err := s.read(ctx)
		switch {
		case ctx.Err() != nil:
			return false
		case status.Code(err) == codes.Unimplemented:
			return true
		case time.Since(opened) > streamBackOff.Max:
			retries.Reset()
		}
		if retries.Fresh() {
			logr.FromContextOrDiscard(ctx).Info("A DRA driver's stream ended, and will be reopened", "stream", s.name, "err", err)
		}
		if s.broken != nil {
			s.broken(err)
		}
		if retries.Wait(ctx) != nil {
			return false
		}
	}
}

func (s stream[Message]) read(ctx context.Context) error {
	messages, err := s.open(ctx)
	for err == nil {
		var message *Message
		if message, err = messages.Recv(); err == nil {
			s.receive(message)
		}
	}
	return err
}
