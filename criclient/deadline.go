package criclient

import (
	"context"
	"math"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// deadlines bounds every call on a connection.
type deadlines struct {
	request time.Duration
}

// timeout returns how long a unary call may take, or false if only its caller
// can know.
func (d deadlines) timeout(request any) (time.Duration, bool) {
	switch r := request.(type) {
	case *runtimeapi.PullImageRequest:
		return 0, false
	case *runtimeapi.ExecSyncRequest:
		return d.after(r.GetTimeout()), r.GetTimeout() > 0
	case *runtimeapi.StopContainerRequest:
		return d.after(r.GetTimeout()), true
	case *runtimeapi.CheckpointContainerRequest:
		return d.after(r.GetTimeout()), true
	case *runtimeapi.RunPodSandboxRequest:
		return saturatingAdd(d.request, d.request), true
	default:
		return d.request, true
	}
}

// after returns the timeout of a call in which the runtime first waits for
// some seconds. They come from a pod's spec, and can be any int64.
func (d deadlines) after(seconds int64) time.Duration {
	seconds = min(max(seconds, 0), int64(math.MaxInt64/time.Second))
	return saturatingAdd(time.Duration(seconds)*time.Second, d.request)
}

func saturatingAdd(a, b time.Duration) time.Duration {
	return a + min(b, math.MaxInt64-a)
}

func (d deadlines) interceptUnary(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	if timeout, ok := d.timeout(request); ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	return invoke(ctx, method, request, reply, cc, opts...)
}

func (d deadlines) interceptStream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	if method == runtimeapi.RuntimeService_GetContainerEvents_FullMethodName {
		return open(ctx, desc, cc, method, opts...)
	}
	ctx, cancel := context.WithCancel(ctx)
	s := &timedStream{left: d.request, cancel: cancel}
	err := s.wait(func() (err error) {
		s.ClientStream, err = open(ctx, desc, cc, method, opts...)
		return err
	})
	if err != nil {
		return nil, err
	}
	return s, nil
}

// A timedStream has a clock that runs only while the runtime keeps the reader
// waiting. A plain deadline would fail a reader that does slow work between
// batches, such as removing thousands of dead containers.
type timedStream struct {
	grpc.ClientStream
	left   time.Duration
	cancel context.CancelFunc
}

func (s *timedStream) RecvMsg(m any) error {
	return s.wait(func() error { return s.ClientStream.RecvMsg(m) })
}

func (s *timedStream) wait(step func() error) error {
	start := time.Now()
	timer := time.AfterFunc(s.left, s.cancel)
	err := step()
	if !timer.Stop() {
		return status.Error(codes.DeadlineExceeded, "the runtime did not finish the list within the request timeout")
	}
	s.left -= time.Since(start)
	if err != nil {
		s.cancel()
	}
	return err
}
