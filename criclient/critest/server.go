package critest

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/test/bufconn"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/criclient"
)

// Endpoint is an endpoint to give a client that connects by [Runtime.Dial].
const Endpoint = "unix:///critest"

const pipeSize = 64 << 10

var errDown = errors.New("critest: the runtime is down")

// server is the part of a Runtime that a restart replaces.
type server struct {
	mu        sync.Mutex
	grpc      *grpc.Server // nil while down
	memory    *bufconn.Listener
	addresses []net.Addr
	serving   *sync.WaitGroup
	clients   []*criclient.Client
}

// Client returns a new client with default options, connected in memory.
// [Runtime.Close] closes it.
func (r *Runtime) Client() *criclient.Client {
	client, err := criclient.New(Endpoint, criclient.Options{Dial: r.Dial})
	if err != nil {
		panic(err) // the arguments are constant
	}
	r.server.mu.Lock()
	defer r.server.mu.Unlock()
	r.server.clients = append(r.server.clients, client)
	return client
}

// Dial connects in memory, whatever the network and address. It fits
// [criclient.Options].
func (r *Runtime) Dial(ctx context.Context, _, _ string) (net.Conn, error) {
	r.server.mu.Lock()
	memory := r.server.memory
	r.server.mu.Unlock()
	if memory == nil {
		return nil, errDown
	}
	return memory.DialContext(ctx)
}

// Listen serves on a real "unix" or "tcp" socket too, and returns its endpoint.
// It is not for use in a synctest bubble.
func (r *Runtime) Listen(network, address string) (endpoint string, err error) {
	s := &r.server
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.grpc == nil {
		return "", errDown
	}
	listener, err := net.Listen(network, address)
	if err != nil {
		return "", err
	}
	s.serve(listener)
	addr := listener.Addr()
	s.addresses = append(s.addresses, addr)
	return addr.Network() + "://" + addr.String(), nil
}

func (s *server) serve(listener net.Listener) {
	grpcServer := s.grpc
	s.serving.Go(func() { _ = grpcServer.Serve(listener) }) // it ends when Down stops it
}

// Down cuts every connection and refuses new ones, as if the runtime's process
// had died. Containers carry on, but events are lost until [Runtime.Up]. It
// waits for the calls in flight, whose contexts it cancels, so a [Before] or
// [After] function must not call it.
func (r *Runtime) Down() {
	s := &r.server
	s.mu.Lock()
	grpcServer, serving := s.grpc, s.serving
	s.grpc, s.memory = nil, nil
	s.mu.Unlock()
	if grpcServer != nil {
		grpcServer.Stop()
		serving.Wait()
	}
}

// Up serves again after [Runtime.Down]. It panics if an address given to
// [Runtime.Listen] has been taken meanwhile.
func (r *Runtime) Up() {
	s := &r.server
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.grpc != nil {
		return
	}
	r.mu.Lock()
	r.events.unheard = nil
	r.mu.Unlock()

	s.grpc = grpc.NewServer(
		grpc.MaxSendMsgSize(r.opts.MaxMessageSize),
		grpc.MaxRecvMsgSize(r.opts.MaxMessageSize),
		grpc.WaitForHandlers(true),
		grpc.UnaryInterceptor(r.interceptUnary),
		grpc.StreamInterceptor(r.interceptStream),
	)
	runtimeapi.RegisterRuntimeServiceServer(s.grpc, runtimeService{Runtime: r})
	runtimeapi.RegisterImageServiceServer(s.grpc, imageService{Runtime: r})
	s.serving = new(sync.WaitGroup)
	s.memory = bufconn.Listen(pipeSize)
	s.serve(s.memory)
	for _, addr := range s.addresses {
		listener, err := net.Listen(addr.Network(), addr.String())
		if err != nil {
			panic(fmt.Sprintf("critest: %v", err))
		}
		s.serve(listener)
	}
}

// Close stops the runtime, its timers and the clients that it made.
func (r *Runtime) Close() {
	r.server.mu.Lock()
	clients := r.server.clients
	r.server.clients = nil
	r.server.mu.Unlock()
	for _, client := range clients {
		_ = client.Close() // closing a pipe cannot fail
	}
	r.Down()

	r.mu.Lock()
	defer r.mu.Unlock()
	for _, c := range r.containers.byID {
		c.stopTimers()
	}
}
