package criclient

import (
	"context"
	"errors"
	"io"
	"path"
	"sync"

	"google.golang.org/grpc"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/observe"
)

// observed shows every call on a connection to an observer.
type observed struct {
	observer nodekit.Observer
}

func (o observed) begin(ctx context.Context, method string, request any) (context.Context, func(error)) {
	op := nodekit.Operation{Kind: nodekit.OperationCRI, Name: path.Base(method)}
	if sandbox, ok := request.(*runtimeapi.RunPodSandboxRequest); ok {
		op.Provider = sandbox.GetRuntimeHandler()
	}
	return observe.Begin(ctx, o.observer, op)
}

func (o observed) interceptUnary(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	ctx, end := o.begin(ctx, method, request)
	err := invoke(ctx, method, request, reply, cc, opts...)
	end(err)
	return err
}

// interceptStream takes a streamed list for one call. The stream of events is drainEvents's to show.
func (o observed) interceptStream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	if o.observer == nil || method == runtimeapi.RuntimeService_GetContainerEvents_FullMethodName {
		return open(ctx, desc, cc, method, opts...)
	}
	ctx, end := o.begin(ctx, method, nil)
	stream, err := open(ctx, desc, cc, method, opts...)
	if err != nil {
		end(err)
		return nil, err
	}
	s := &observedStream{ClientStream: stream, end: end}
	// A reader that has seen enough only cancels.
	s.stopWaiting = context.AfterFunc(ctx, func() { s.finish(nil) })
	return s, nil
}

type observedStream struct {
	grpc.ClientStream
	once        sync.Once
	end         func(error)
	stopWaiting func() bool
}

func (s *observedStream) finish(err error) { s.once.Do(func() { s.end(err) }) }

func (s *observedStream) RecvMsg(m any) error {
	err := s.ClientStream.RecvMsg(m)
	if err == nil {
		return nil
	}
	s.stopWaiting()
	if errors.Is(err, io.EOF) {
		s.finish(nil)
	} else {
		s.finish(err)
	}
	return err
}
