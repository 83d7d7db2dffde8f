// Package zeroplugin is a device plugin for tests and benchmarks. It runs in the test's own
// process and answers at once. Each of its devices is /dev/zero, as /dev/<ID>.
//
// The nodes of a bed share the plugins' directory, so only one of them may run beside it.
package zeroplugin

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	registerapi "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/nodekit/nodekit/test/testbed"
)

const (
	// Resource is what every instance offers.
	Resource v1.ResourceName = "nodekit.test/zero"
	// Variable lists a container's devices, with commas.
	Variable = "ZERO_DEVICES"
	// Checkpoint is the agent's record of devices.
	Checkpoint = pluginapi.DevicePluginPath + "kubelet_internal_checkpoint"
)

// Options configure a [Plugin].
type Options struct {
	// IDs are its devices. One that begins with "n0-" or "n1-" is on that NUMA node.
	IDs []string
	// RegistryOf is a node in whose plugins_registry it appears, in place of registering on kubelet.sock.
	RegistryOf *testbed.Node
	// PreStart asks for PreStartContainer.
	PreStart bool
	// Amend edits each answer.
	Amend func(*pluginapi.ContainerAllocateResponse)
}

// An Interceptor stands before Allocate and PreStartContainer. Its error is the call's.
type Interceptor func(ctx context.Context, method string, ids []string) error

// Plugin is one instance. Given the choice, it prefers the last of its devices.
type Plugin struct {
	Options
	// Stop ends the instance, and removes its socket.
	Stop func()

	mu          sync.Mutex
	unhealthy   []string
	changed     chan struct{}
	calls       []string
	interceptor Interceptor
}

var instances atomic.Int32

// Start runs an instance until the test ends. As real plugins do, it registers again when its socket is deleted.
func Start(t testbed.TB, opts Options) *Plugin {
	p := &Plugin{Options: opts, changed: make(chan struct{})}
	socket := filepath.Join(pluginapi.DevicePluginPath, fmt.Sprint("zero-", instances.Add(1), ".sock"))
	if opts.RegistryOf != nil {
		socket = filepath.Join(opts.RegistryOf.RootDir, "plugins_registry", filepath.Base(socket))
	}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(pollPeriod) {
			_ = p.serve(ctx, socket) // The agent may be down.
		}
	})
	p.Stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(p.Stop)
	return p
}

const pollPeriod = 50 * time.Millisecond

func (p *Plugin) serve(ctx context.Context, socket string) error {
	listener, err := net.Listen("unix", socket)
	if err != nil {
		return err
	}
	server := grpc.NewServer()
	pluginapi.RegisterDevicePluginServer(server, service{Plugin: p})
	registerapi.RegisterRegistrationServer(server, service{Plugin: p})
	go func() { _ = server.Serve(listener) }() // It ends with Stop.
	defer listener.Close()
	defer server.Stop()
	if p.RegistryOf == nil {
		err = register(ctx, socket)
	}
	for ; err == nil && ctx.Err() == nil; time.Sleep(pollPeriod) {
		_, err = os.Stat(socket)
	}
	return err
}

func register(ctx context.Context, socket string) error {
	conn, err := grpc.NewClient("unix://"+pluginapi.KubeletSocket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	_, err = pluginapi.NewRegistrationClient(conn).Register(ctx, &pluginapi.RegisterRequest{
		Version: pluginapi.Version, Endpoint: filepath.Base(socket), ResourceName: string(Resource),
	})
	return errors.Join(err, conn.Close())
}

// SetUnhealthy makes just these devices unhealthy.
func (p *Plugin) SetUnhealthy(ids ...string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unhealthy = ids
	close(p.changed)
	p.changed = make(chan struct{})
}

// Intercept puts a function before later calls. Nil removes it.
func (p *Plugin) Intercept(interceptor Interceptor) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.interceptor = interceptor
}

// Calls returns those of Allocate and PreStartContainer so far, such as "Allocate a,b".
func (p *Plugin) Calls() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.calls)
}

func (p *Plugin) intercept(ctx context.Context, ids []string) error {
	method, _ := grpc.Method(ctx)
	method = path.Base(method)
	p.mu.Lock()
	p.calls = append(p.calls, method+" "+strings.Join(ids, ","))
	interceptor := p.interceptor
	p.mu.Unlock()
	if interceptor == nil {
		return nil
	}
	return interceptor(ctx, method, ids)
}

// Ask has a container ask for devices, besides what it asks for already.
func Ask(c v1.Container, count int) v1.Container {
	c.Resources = *c.Resources.DeepCopy()
	if c.Resources.Limits == nil {
		c.Resources.Limits = v1.ResourceList{}
	}
	c.Resources.Limits[Resource] = *resource.NewQuantity(int64(count), resource.DecimalSI)
	return c
}

// WaitRegistered waits until the agent that runs has so many healthy devices. The Node may
// still show those of an earlier agent.
func WaitRegistered(t testbed.TB, node *testbed.Node, count int) {
	t.Helper()
	client := node.PodResources(t)
	testbed.Eventually(t, "the device plugin to register", func(ctx context.Context) error {
		offered, err := client.GetAllocatableResources(ctx, &podresourcesapi.AllocatableResourcesRequest{})
		if len(offered.GetDevices()) != count {
			return errors.Join(err, fmt.Errorf("the devices are %v", offered.GetDevices()))
		}
		return nil
	})
}

// WaitOffered waits until a node has so many devices, of which so many are healthy.
func WaitOffered(t testbed.TB, node *testbed.Node, capacity, allocatable int) {
	t.Helper()
	node.Wait(t, fmt.Sprintf("with %d of %d devices", allocatable, capacity), func(n *v1.Node) bool {
		return n.Status.Capacity.Name(Resource, "").Value() == int64(capacity) && n.Status.Allocatable.Name(Resource, "").Value() == int64(allocatable)
	})
}
