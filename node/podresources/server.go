package podresources

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"path"
	"path/filepath"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"
	"k8s.io/utils/cpuset"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/observe"
	"github.com/nodekit/nodekit/internal/unixsocket"
)

const (
	callsPerSecond = 100
	callBurst      = 10
	// handshakeTimeout is also how long a silent client can delay a shutdown.
	handshakeTimeout = 3 * time.Second
)

// Pods are the node's pods. A *store.Store is one.
type Pods interface {
	All() iter.Seq[*nodekit.PodSnapshot]
}

// CPUs tells of exclusive CPUs. A *cpumanager.Manager is one, and documents the methods.
type CPUs interface {
	ExclusiveCPUs(pod *v1.Pod, container *v1.Container) cpuset.CPUSet
	AllocatableCPUs() cpuset.CPUSet
}

// Claims tells of dynamically allocated resources.
type Claims interface {
	// DynamicResources returns the prepared claims that a container uses. It must not
	// block. The caller keeps the result.
	DynamicResources(pod *v1.Pod, container *v1.Container) []*podresourcesapi.DynamicResource
}

// Devices tells of device plugins' devices. A *deviceplugin.Manager is one, and documents the methods.
type Devices interface {
	AllocatedDevices(pod *v1.Pod, container *v1.Container) []nodekit.PluginDevice
	AllocatableDevices() []nodekit.PluginDevice
}

// Memory tells of pinned memory. A *memorymanager.Manager is one, and documents the methods.
type Memory interface {
	PinnedMemory(pod *v1.Pod, container *v1.Container) []nodekit.MemoryBlock
	AllocatableMemory() []nodekit.MemoryBlock
}

// Options configure a [Server]. What is nil is left out of the answers.
type Options struct {
	CPUs    CPUs
	Claims  Claims
	Devices Devices
	Memory  Memory

	// Observer, if set, sees each call that is within the rate limit.
	Observer nodekit.Observer
}

// Server serves the API on a Unix socket.
type Server struct {
	socket string
	lister lister
}

// SocketPath returns where the kubelet serves the API, given its root directory,
// which is usually /var/lib/kubelet.
func SocketPath(rootDir string) string {
	return filepath.Join(rootDir, "pod-resources", "kubelet.sock")
}

// New returns a server. Clients look for its socket at [SocketPath]. Nothing
// happens until [Server.Run].
func New(socket string, pods Pods, opts Options) (*Server, error) {
	if socket == "" || pods == nil {
		return nil, errors.New("podresources: a socket and pods are required")
	}
	if err := unixsocket.Check(socket); err != nil {
		return nil, fmt.Errorf("podresources: %w", err)
	}
	return &Server{socket: socket, lister: lister{pods: pods, opts: opts}}, nil
}

// CheckStart returns why [Server.Run] could not make its socket. It changes nothing.
func (s *Server) CheckStart(context.Context) error { return unixsocket.CheckListen(s.socket) }

// Run serves until ctx ends, and then removes the socket and returns nil. It replaces
// a socket that an earlier agent left, but fails if that agent still serves it.
func (s *Server) Run(ctx context.Context) error {
	listener, err := unixsocket.Listen(s.socket)
	if err != nil {
		return fmt.Errorf("podresources: %w", err)
	}
	server := grpc.NewServer(grpc.WaitForHandlers(true), grpc.ConnectionTimeout(handshakeTimeout), grpc.ChainUnaryInterceptor(rateLimit(), s.observeCall))
	podresourcesapi.RegisterPodResourcesListerServer(server, &s.lister)
	defer server.Stop()
	defer context.AfterFunc(ctx, server.Stop)()
	if err := server.Serve(listener); ctx.Err() == nil {
		return fmt.Errorf("podresources: serving %s: %w", s.socket, err)
	}
	return nil
}

func rateLimit() grpc.UnaryServerInterceptor {
	calls := rate.NewLimiter(callsPerSecond, callBurst)
	return func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
		if !calls.Allow() {
			return nil, status.Errorf(codes.ResourceExhausted, "over %d calls a second", callsPerSecond)
		}
		return handle(ctx, request)
	}
}

func (s *Server) observeCall(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	op := nodekit.Operation{Kind: nodekit.OperationPodResources, Name: path.Base(info.FullMethod)}
	ctx, end := observe.Begin(ctx, s.lister.opts.Observer, op)
	response, err := handle(ctx, request)
	end(err)
	return response, err
}
