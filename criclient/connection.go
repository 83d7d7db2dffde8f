package criclient

import (
	"context"
	"errors"
	"net"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
)

const (
	// maxMessageSize is well above containerd's 16 MiB, so that an operator
	// who raises the runtime's limit gains by it.
	maxMessageSize = 64 << 20

	// window bounds what the runtime may send ahead of a reader: enough for a
	// list's next batch to arrive while one is decoded. Left to itself, gRPC
	// would grow it to 16 MiB, and probe the link with pings.
	window = 8 << 20

	// The runtime is local and retrying is cheap, while every moment of
	// back-off after it returns is a moment in which no pod starts.
	minRetryDelay  = 50 * time.Millisecond
	maxRetryDelay  = 500 * time.Millisecond
	connectTimeout = 5 * time.Second
)

type dialFunc = func(ctx context.Context, network, address string) (net.Conn, error)

// A connection is a gRPC channel that notices when its socket is lost.
type connection struct {
	endpoint string
	grpc     *grpc.ClientConn
	session  atomic.Pointer[session]
	closed   chan struct{}
	close    func() error
}

// A session is what is known of the process behind one socket. A call takes
// the session before it starts, so that what it learns from one runtime is
// never held against the next.
type session struct {
	unimplemented sync.Map // set of full method names
	ended         chan struct{}
	pid           atomic.Int32 // 0 if unknown
}

func newConnection(endpoint string, dial dialFunc, limits deadlines, calls observed) (*connection, error) {
	network, address, err := parseEndpoint(endpoint)
	if err != nil {
		return nil, err
	}
	c := &connection{endpoint: endpoint, closed: make(chan struct{})}
	c.session.Store(&session{ended: make(chan struct{})})

	// The address goes round gRPC's target, which would read it as a URL.
	c.grpc, err = grpc.NewClient("passthrough:///localhost",
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			conn, err := dial(ctx, network, address)
			if err != nil {
				return nil, err
			}
			c.session.Load().pid.Store(peerPID(conn))
			return &watchedConn{Conn: conn, onClose: sync.OnceFunc(c.endSession)}, nil
		}),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: minRetryDelay, Multiplier: 1.6, Jitter: 0.2, MaxDelay: maxRetryDelay},
			MinConnectTimeout: connectTimeout,
		}),
		grpc.WithIdleTimeout(0), // an open socket is how a restart is noticed
		grpc.WithStaticStreamWindowSize(window),
		grpc.WithStaticConnWindowSize(window),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessageSize)),
		grpc.WithChainUnaryInterceptor(calls.interceptUnary, limits.interceptUnary),
		grpc.WithChainStreamInterceptor(calls.interceptStream, limits.interceptStream),
	)
	if err != nil {
		return nil, err
	}
	c.close = sync.OnceValue(func() error {
		close(c.closed)
		return c.grpc.Close()
	})
	return c, nil
}

func (c *connection) endSession() {
	close(c.session.Swap(&session{ended: make(chan struct{})}).ended)
}

// A watchedConn reports that gRPC has given up on it.
type watchedConn struct {
	net.Conn
	onClose func()
}

func (c *watchedConn) Close() error {
	c.onClose()
	return c.Conn.Close()
}

// parseEndpoint takes what follows the scheme literally: '%', '?' and '#' are
// ordinary characters in a socket's path.
func parseEndpoint(endpoint string) (network, address string, err error) {
	if address, ok := strings.CutPrefix(endpoint, "tcp://"); ok {
		if _, port, err := net.SplitHostPort(address); err != nil || port == "" {
			return "", "", errors.New("want tcp://host:port")
		}
		return "tcp", address, nil
	}
	if path := strings.TrimPrefix(endpoint, "unix://"); filepath.IsAbs(path) {
		return "unix", path, nil
	}
	return "", "", errors.New("want unix:///absolute/path or tcp://host:port")
}
