package podwatch

import (
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/types"
	podsapi "k8s.io/kubelet/pkg/apis/pods/v1alpha1"

	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/unixsocket"
)

const (
	readsPerSecond = 100
	readBurst      = 10
	// handshakeTimeout is also how long a silent client can delay a shutdown.
	handshakeTimeout = 3 * time.Second
)

// SocketPath returns where the kubelet serves the API, given its root directory,
// which is usually /var/lib/kubelet.
func SocketPath(rootDir string) string {
	return filepath.Join(rootDir, "pods-api", "pods-api.sock")
}

// server is the Pods gRPC API.
type server struct {
	podsapi.UnimplementedPodsServer
	broadcaster *Broadcaster
	reads       *rate.Limiter
	grpc        *grpc.Server
	serving     sync.WaitGroup
	failed      chan error
}

func serve(b *Broadcaster) (*server, error) {
	listener, err := unixsocket.Listen(b.socket)
	if err != nil {
		return nil, fmt.Errorf("podwatch: %w", err)
	}
	s := &server{
		broadcaster: b,
		reads:       rate.NewLimiter(readsPerSecond, readBurst),
		grpc: grpc.NewServer(
			grpc.WaitForHandlers(true),
			grpc.ConnectionTimeout(handshakeTimeout),
			grpc.ForceServerCodecV2(newCodec()),
		),
		failed: make(chan error, 1),
	}
	podsapi.RegisterPodsServer(s.grpc, s)
	s.serving.Go(func() {
		if err := s.grpc.Serve(listener); err != nil {
			s.failed <- fmt.Errorf("podwatch: serving %s: %w", b.socket, err)
		}
	})
	return s, nil
}

func (s *server) stop() {
	s.grpc.Stop()
	s.serving.Wait()
}

func (s *server) checkSynced() error {
	if !background.IsClosed(s.broadcaster.store.AllSynced()) {
		return status.Error(codes.FailedPrecondition, "the node has not yet heard from all its sources of pods")
	}
	return nil
}

func (s *server) admitRead() error {
	if err := s.checkSynced(); err != nil {
		return err
	}
	if !s.reads.Allow() {
		return status.Errorf(codes.ResourceExhausted, "over %d reads a second: use WatchPods", readsPerSecond)
	}
	return nil
}

func (s *server) WatchPods(_ *podsapi.WatchPodsRequest, stream grpc.ServerStreamingServer[podsapi.WatchPodsEvent]) error {
	if err := s.checkSynced(); err != nil {
		return err
	}
	for d := range s.broadcaster.deliveries(stream.Context(), nil) {
		event := &wireEvent{eventType: d.eventType}
		if d.snapshot != nil {
			var err error
			if event.pod, err = d.life.encode(d.snapshot); err != nil {
				return err
			}
		}
		if err := stream.SendMsg(event); err != nil {
			return err
		}
	}
	return status.FromContextError(stream.Context().Err()).Err()
}

func (s *server) ListPods(context.Context, *podsapi.ListPodsRequest) (*podsapi.ListPodsResponse, error) {
	if err := s.admitRead(); err != nil {
		return nil, err
	}
	b := s.broadcaster
	b.mu.Lock()
	lives := slices.Collect(maps.Values(b.lives))
	b.mu.Unlock()

	response := &podsapi.ListPodsResponse{}
	for _, l := range sortedByUID(lives) {
		if snapshot := l.current(b.store); snapshot != nil {
			encoded, err := l.encode(snapshot)
			if err != nil {
				return nil, err
			}
			response.Pods = append(response.Pods, encoded)
		}
	}
	return response, nil
}

func (s *server) GetPod(_ context.Context, request *podsapi.GetPodRequest) (*podsapi.GetPodResponse, error) {
	if err := s.admitRead(); err != nil {
		return nil, err
	}
	b := s.broadcaster
	b.mu.Lock()
	l := b.lives[types.UID(request.GetPodUID())]
	b.mu.Unlock()

	if l != nil {
		if snapshot := l.current(b.store); snapshot != nil {
			encoded, err := l.encode(snapshot)
			return &podsapi.GetPodResponse{Pod: encoded}, err
		}
	}
	return nil, status.Errorf(codes.NotFound, "no pod with UID %.128q", request.GetPodUID())
}
