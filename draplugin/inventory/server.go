package inventory

import (
	"fmt"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/nodekit/nodekit/draplugin/inventory/apiv1"
	"github.com/nodekit/nodekit/internal/unixsocket"
)

// Server streams a driver's inventory to the agent. The zero value is ready for
// use, and safe for concurrent use. It sends nothing before the first
// [Server.Set], so a driver's slices stay while it looks for its devices.
type Server struct {
	mu      sync.Mutex
	latest  *apiv1.ListAndWatchResourcesResponse
	changed chan struct{} // closed by the next change; nil if nobody waits
}

// Set replaces the whole inventory. It does not wait for the agent, which may
// skip to a later one. If the pools fail [Validate], the last inventory stays.
// The caller may change them afterwards.
func (s *Server) Set(pools ...Pool) error {
	if err := Validate(pools); err != nil {
		return err
	}
	message, err := encode(pools)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if proto.Equal(s.latest, message) {
		return nil
	}
	s.latest = message
	if s.changed != nil {
		close(s.changed)
		s.changed = nil
	}
	return nil
}

// Register adds the service to the gRPC server of the driver's DRA endpoint.
func (s *Server) Register(registrar grpc.ServiceRegistrar) {
	apiv1.RegisterInventoryServer(registrar, service{server: s})
}

// ServeBeside serves the inventory on the [SiblingSocket] of the driver's DRA
// endpoint, until stop is called. Call it before the driver registers: an agent
// that finds no sibling takes the driver to publish for itself.
func (s *Server) ServeBeside(endpoint string) (stop func(), err error) {
	path := SiblingSocket(endpoint)
	if err := unixsocket.Check(path); err != nil {
		return nil, fmt.Errorf("inventory socket: %w", err)
	}
	listener, err := unixsocket.Listen(path)
	if err != nil {
		return nil, fmt.Errorf("inventory socket: %w", err)
	}
	server := grpc.NewServer(grpc.WaitForHandlers(true))
	s.Register(server)
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) }) // It outlasts every error but that of a closed listener.
	return func() {
		server.Stop()
		serving.Wait()
	}, nil
}

func (s *Server) current() (latest *apiv1.ListAndWatchResourcesResponse, changed <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.changed == nil {
		s.changed = make(chan struct{})
	}
	return s.latest, s.changed
}

// service keeps the gRPC method out of Server's API.
type service struct {
	apiv1.UnimplementedInventoryServer
	server *Server
}

func (s service) ListAndWatchResources(_ *apiv1.ListAndWatchResourcesRequest, stream apiv1.Inventory_ListAndWatchResourcesServer) error {
	for {
		latest, changed := s.server.current()
		if latest != nil {
			if err := stream.Send(latest); err != nil {
				return err
			}
		}
		select {
		case <-changed:
		case <-stream.Context().Done():
			return nil
		}
	}
}
