package critest

import (
	"context"
	"fmt"
	"path"
	"slices"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Before runs f ahead of each call whose request has type R, until remove is
// called. If f returns an error, the call fails with it and has no effect:
//
//	critest.Before(runtime, func(ctx context.Context, r *runtimeapi.ContainerStatusRequest) error {
//		if r.ContainerId == stuck {
//			return critest.Hang(ctx)
//		}
//		return nil
//	})
//
// With R as [proto.Message], f sees every call. It runs on the call's own
// goroutine and may use the Runtime. It may block, but only until ctx ends.
// Use [status.Error] to choose the error's gRPC code.
func Before[R proto.Message](r *Runtime, f func(ctx context.Context, request R) error) (remove func()) {
	return r.faults.add(&r.faults.before, hookFor(f))
}

// After is like [Before], but runs f once a call has succeeded, so that an
// error is a lost reply. In a stream it runs after each message is sent, and an
// error breaks the stream there.
func After[R proto.Message](r *Runtime, f func(ctx context.Context, request R) error) (remove func()) {
	return r.faults.add(&r.faults.after, hookFor(f))
}

// Hang blocks until the caller gives up. Return its result from a [Before] or
// [After] function.
func Hang(ctx context.Context) error {
	<-ctx.Done()
	return status.FromContextError(ctx.Err()).Err()
}

// Calls returns how many calls of the named methods, such as "CreateContainer",
// have arrived, whatever their outcome. With no names it counts all calls. It
// panics on a name that CRI lacks.
func (r *Runtime) Calls(methods ...string) int {
	r.faults.mu.Lock()
	defer r.faults.mu.Unlock()
	total := 0
	if len(methods) == 0 {
		for _, n := range r.faults.calls {
			total += n
		}
	}
	for _, method := range methods {
		n, known := r.faults.calls[method]
		if !known {
			panic(fmt.Sprintf("critest: CRI has no method %q", method))
		}
		total += n
	}
	return total
}

type hook func(ctx context.Context, request any) error

func hookFor[R proto.Message](f func(context.Context, R) error) hook {
	return func(ctx context.Context, request any) error {
		if typed, ok := request.(R); ok {
			return f(ctx, typed)
		}
		return nil
	}
}

type faults struct {
	mu            sync.Mutex
	calls         map[string]int
	before, after []*hook // never changed in place
}

func newFaults() *faults {
	f := &faults{calls: map[string]int{}}
	for _, service := range []grpc.ServiceDesc{runtimeapi.RuntimeService_ServiceDesc, runtimeapi.ImageService_ServiceDesc} {
		for _, method := range service.Methods {
			f.calls[method.MethodName] = 0
		}
		for _, stream := range service.Streams {
			f.calls[stream.StreamName] = 0
		}
	}
	return f
}

func (f *faults) add(hooks *[]*hook, h hook) (remove func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	*hooks = append(slices.Clip(*hooks), &h)
	return func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		*hooks = slices.DeleteFunc(slices.Clone(*hooks), func(other *hook) bool { return other == &h })
	}
}

func (f *faults) run(ctx context.Context, hooks *[]*hook, request any) error {
	f.mu.Lock()
	current := *hooks
	f.mu.Unlock()
	for _, h := range current {
		if err := (*h)(ctx, request); err != nil {
			return err
		}
	}
	return nil
}

// admit counts a call and decides whether it goes ahead.
func (r *Runtime) admit(ctx context.Context, fullMethod string, request any) error {
	method := path.Base(fullMethod)
	r.faults.mu.Lock()
	r.faults.calls[method]++
	r.faults.mu.Unlock()
	if err := r.faults.run(ctx, &r.faults.before, request); err != nil {
		return err
	}

	switch method {
	case "CreateContainer", "StartContainer", "RemoveContainer":
		return r.awaitSubscribers(ctx)
	case "StreamContainers", "StreamPodSandboxes", "StreamContainerStats", "StreamPodSandboxStats",
		"StreamPodSandboxMetrics", "StreamImages", "ListPodSandboxMetrics", "ListMetricDescriptors",
		"GetContainerEvents", "RuntimeConfig", "UpdatePodSandboxResources":
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.legacy {
			return status.Errorf(codes.Unimplemented, "unknown method %s", method)
		}
	}
	return nil
}

func (r *Runtime) interceptUnary(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	if err := r.admit(ctx, info.FullMethod, request); err != nil {
		return nil, err
	}
	response, err := handle(ctx, request)
	if err != nil {
		return nil, err
	}
	return response, r.faults.run(ctx, &r.faults.after, request)
}

func (r *Runtime) interceptStream(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
	return handle(service, &faultyStream{ServerStream: stream, runtime: r, method: info.FullMethod})
}

// A faultyStream runs the hooks of a call with one request and many responses.
type faultyStream struct {
	grpc.ServerStream
	runtime *Runtime
	method  string
	request any
}

func (s *faultyStream) RecvMsg(request any) error {
	if err := s.ServerStream.RecvMsg(request); err != nil {
		return err
	}
	s.request = request
	return s.runtime.admit(s.Context(), s.method, request)
}

func (s *faultyStream) SendMsg(response any) error {
	if err := s.ServerStream.SendMsg(response); err != nil {
		return err
	}
	return s.runtime.faults.run(s.Context(), &s.runtime.faults.after, s.request)
}
