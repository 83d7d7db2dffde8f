// Package binddriver is a CSI driver for tests and benchmarks. It runs in the test's own
// process and answers at once, and its volumes are directories that it really mounts.
package binddriver

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	registerapi "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/nodekit/nodekit/test/testbed"
)

// TopologyKey is the label that a driver gives its node, with the value "rack-1".
const TopologyKey = "topology.nodekit.test/rack"

// Options configure a [Driver].
type Options struct {
	// Name is required.
	Name string
	// Dir holds a directory for each volume. The default is a new one.
	Dir string
	// Capabilities are besides staging and stats.
	Capabilities []csi.NodeServiceCapability_RPC_Type
}

// An Interceptor stands before a call, which it makes by calling proceed.
type Interceptor func(ctx context.Context, method string, request proto.Message, proceed func() error) error

// Driver is one instance of the driver.
type Driver struct {
	Options
	server *grpc.Server

	mu          sync.Mutex
	requests    []proto.Message
	interceptor Interceptor
}

var instances atomic.Int32

// Start registers an instance on a node, until the test ends.
func Start(t testbed.TB, node *testbed.Node, opts Options) *Driver {
	t.Helper()
	if opts.Dir == "" {
		opts.Dir = testbed.HostDir(t)
	}
	d := &Driver{Options: opts}
	d.server = grpc.NewServer(grpc.UnaryInterceptor(d.intercept))
	csi.RegisterNodeServer(d.server, &nodeServer{Options: opts, nodeName: node.Name})
	registerapi.RegisterRegistrationServer(d.server, registrar{name: opts.Name})

	dir := filepath.Join(node.RootDir, "plugins_registry")
	mkdirErr := os.MkdirAll(dir, 0o750)
	listener, err := net.Listen("unix", filepath.Join(dir, fmt.Sprint("bind-", instances.Add(1), ".sock")))
	if err := errors.Join(mkdirErr, err); err != nil {
		t.Fatalf("binddriver: %v", err)
	}
	go func() { _ = d.server.Serve(listener) }() // It ends with Stop.
	t.Cleanup(d.Stop)
	return d
}

// Stop ends the instance, and removes its socket. Its mounts stay.
func (d *Driver) Stop() { d.server.Stop() }

// Intercept puts a function before every later call. Nil removes it.
func (d *Driver) Intercept(interceptor Interceptor) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.interceptor = interceptor
}

func (d *Driver) intercept(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (response any, err error) {
	d.mu.Lock()
	d.requests = append(d.requests, request.(proto.Message))
	interceptor := d.interceptor
	d.mu.Unlock()
	if interceptor == nil {
		return handler(ctx, request)
	}
	// If the call is not made, any empty message will do for an answer.
	response = &csi.NodePublishVolumeResponse{}
	err = interceptor(ctx, path.Base(info.FullMethod), request.(proto.Message), func() (err error) {
		response, err = handler(ctx, request)
		return err
	})
	return response, err
}

// Requests returns those of one type that a driver has been sent, in order.
func Requests[R proto.Message](d *Driver) (requests []R) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, request := range slices.Clone(d.requests) {
		if typed, ok := request.(R); ok {
			requests = append(requests, typed)
		}
	}
	return requests
}

type registrar struct {
	registerapi.UnimplementedRegistrationServer
	name string
}

func (r registrar) GetInfo(context.Context, *registerapi.InfoRequest) (*registerapi.PluginInfo, error) {
	return &registerapi.PluginInfo{Type: registerapi.CSIPlugin, Name: r.name, SupportedVersions: []string{"1.0.0"}}, nil
}

func (registrar) NotifyRegistrationStatus(context.Context, *registerapi.RegistrationStatus) (*registerapi.RegistrationStatusResponse, error) {
	return &registerapi.RegistrationStatusResponse{}, nil
}
