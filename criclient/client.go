package criclient

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
)

const defaultRequestTimeout = 2 * time.Minute

// Options configure a [Client]. The zero value works.
type Options struct {
	// ImageEndpoint is where the image service listens, if not with the
	// runtime service.
	ImageEndpoint string

	// RequestTimeout bounds an ordinary call; the package guide lists the
	// exceptions. Zero means two minutes.
	RequestTimeout time.Duration

	// Dial opens connections in place of [net.Dialer]. The network is "unix"
	// or "tcp".
	Dial func(ctx context.Context, network, address string) (net.Conn, error)

	// Observer, if set, sees every call.
	Observer nodekit.Observer
	// OnEvent, if set, is told how long each of the runtime's events took to arrive. It must not block.
	OnEvent func(delay time.Duration)
}

// A Client talks to one container runtime. It is safe for concurrent use.
type Client struct {
	runtimeConn, imageConn *connection // the same, unless the endpoints differ
	observed               observed
	onEvent                func(delay time.Duration) // may be nil

	runtime runtimeapi.RuntimeServiceClient
	images  runtimeapi.ImageServiceClient
}

// New returns a client for the runtime at endpoint, which is unix:///path,
// tcp://host:port, or the absolute path of a socket. CRI has no authentication
// or encryption, over TCP either.
//
// New does not connect, so the runtime need not be up yet. Call [Client.Close]
// when done.
func New(endpoint string, opts Options) (*Client, error) {
	if opts.RequestTimeout < 0 {
		return nil, fmt.Errorf("criclient: request timeout %v is negative", opts.RequestTimeout)
	}
	limits := deadlines{request: cmp.Or(opts.RequestTimeout, defaultRequestTimeout)}
	dial := opts.Dial
	if dial == nil {
		dial = new(net.Dialer).DialContext
	}

	runtimeConn, err := newConnection(endpoint, dial, limits, observed{opts.Observer})
	if err != nil {
		return nil, fmt.Errorf("criclient: runtime endpoint %q: %w", endpoint, err)
	}
	imageConn := runtimeConn
	if opts.ImageEndpoint != "" && opts.ImageEndpoint != endpoint {
		if imageConn, err = newConnection(opts.ImageEndpoint, dial, limits, observed{opts.Observer}); err != nil {
			return nil, errors.Join(fmt.Errorf("criclient: image endpoint %q: %w", opts.ImageEndpoint, err), runtimeConn.close())
		}
	}
	return &Client{
		runtimeConn: runtimeConn,
		imageConn:   imageConn,
		observed:    observed{opts.Observer},
		onEvent:     opts.OnEvent,
		runtime:     runtimeapi.NewRuntimeServiceClient(runtimeConn.grpc),
		images:      runtimeapi.NewImageServiceClient(imageConn.grpc),
	}, nil
}

// RuntimeService returns the runtime service. Its errors are gRPC statuses. For lists
// and events, prefer the Client's own methods.
func (c *Client) RuntimeService() runtimeapi.RuntimeServiceClient { return c.runtime }

// ImageService returns the image service. Its errors are gRPC statuses. For the list
// of images, prefer [Client.Images].
func (c *Client) ImageService() runtimeapi.ImageServiceClient { return c.images }

// RuntimePID returns the process that opened the runtime's socket, which is systemd if
// the runtime is socket-activated. It is 0 while there is no connection, over TCP, off
// Linux, and if the process is outside the caller's PID namespace.
func (c *Client) RuntimePID() int { return int(c.runtimeConn.session.Load().pid.Load()) }

// Close fails the calls in flight, ends [Client.Events] and releases the
// connections. Further calls to it do nothing.
func (c *Client) Close() error {
	return errors.Join(c.runtimeConn.close(), c.imageConn.close())
}
