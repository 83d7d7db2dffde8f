// Package localgrpc connects to plugins' Unix sockets.
package localgrpc

import (
	"context"
	"net"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"
)

// DialFunc is [net.Dialer.DialContext], or stands in for it.
type DialFunc = func(ctx context.Context, network, address string) (net.Conn, error)

// NewClient returns a connection that never closes for idleness, and finds a
// restarted server within a few seconds. The path is not read as a URL, so it
// may hold any character.
func NewClient(path string) (*grpc.ClientConn, error) { return NewClientOver(nil, path) }

// NewClientOver is [NewClient] with another way to connect, unless dial is nil.
func NewClientOver(dial DialFunc, path string) (*grpc.ClientConn, error) {
	if dial == nil {
		dial = new(net.Dialer).DialContext
	}
	return grpc.NewClient("passthrough:///localhost",
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return dial(ctx, "unix", path) }),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithIdleTimeout(0),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 2, Jitter: 0.2, MaxDelay: 5 * time.Second},
			MinConnectTimeout: 20 * time.Second,
		}))
}

// KeepConnected keeps the connection up until ctx ends, and reports each of its states.
func KeepConnected(ctx context.Context, conn *grpc.ClientConn, report func(connected bool)) {
	for {
		state := conn.GetState()
		report(state == connectivity.Ready)
		if state == connectivity.Idle {
			conn.Connect()
		}
		if !conn.WaitForStateChange(ctx, state) {
			return
		}
	}
}
