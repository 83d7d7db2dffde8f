package sim

import (
	"context"
	"net"
	"time"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/test/bufconn"

	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/registration"
)

const driverEndpoint = "/plugins/disks/csi.sock"

// driverProcess is one run of the driver.
type driverProcess struct {
	server   *grpc.Server
	listener *bufconn.Listener
	// registrar ends when the registration socket goes. It may outlast the process.
	registrar     context.Context
	stopRegistrar context.CancelFunc
}

// start runs the driver, and its registrar if that has ended.
func (d *driver) start() {
	p := &driverProcess{server: grpc.NewServer(grpc.UnaryInterceptor(d.intercept)), listener: bufconn.Listen(1 << 14)}
	csiapi.RegisterNodeServer(p.server, d)
	go func() { _ = p.server.Serve(p.listener) }()

	d.mu.Lock()
	defer d.mu.Unlock()
	if old := d.process; old != nil && old.registrar.Err() == nil {
		p.registrar, p.stopRegistrar = old.registrar, old.stopRegistrar
	} else {
		p.registrar, p.stopRegistrar = context.WithCancel(context.Background())
	}
	d.process = p
}

func (d *driver) lastProcess() *driverProcess {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.process
}

// supervise has the driver go away now and then during the storm, until ctx ends.
func (d *driver) supervise(ctx context.Context) {
	for background.Sleep(ctx, time.Duration(d.w.intN(400))*time.Second) == nil {
		if !d.w.stormy.Load() {
			continue
		}
		p, withRegistrar := d.lastProcess(), d.w.intN(2) == 0
		d.w.noteFault("the driver goes away; with its registrar: %t", withRegistrar)
		p.server.Stop()
		if withRegistrar {
			p.stopRegistrar()
		}
		time.Sleep(time.Duration(1+d.w.intN(40)) * time.Second)
		d.start()
	}
	d.lastProcess().server.Stop()
}

func (d *driver) dial(ctx context.Context, _, _ string) (net.Conn, error) {
	return d.lastProcess().listener.DialContext(ctx)
}

// pluginWatcher stands in for package registration, which needs real sockets.
type pluginWatcher struct {
	driver  *driver
	handler registration.Handler
}

func (p pluginWatcher) Run(ctx context.Context) error {
	for {
		if registrar := p.driver.lastProcess().registrar; registrar.Err() == nil {
			p.register(ctx, registrar)
		}
		if background.Sleep(ctx, time.Second) != nil {
			return nil
		}
	}
}

// register returns when the driver has been refused, or either context has ended.
func (p pluginWatcher) register(ctx, registrar context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(registrar, cancel)()
	plugin := registration.Plugin{Name: driverName, Endpoint: driverEndpoint, Versions: []string{"1.0.0"}, Since: time.Now()}
	if deregister, err := p.handler.Register(ctx, plugin); err == nil {
		<-ctx.Done()
		deregister()
	}
}
