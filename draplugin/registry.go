package draplugin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/go-logr/logr"
	drav1 "k8s.io/kubelet/pkg/apis/dra/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/draplugin/inventory"
	"github.com/nodekit/nodekit/internal/event"
	"github.com/nodekit/nodekit/internal/localgrpc"
	"github.com/nodekit/nodekit/registration"
)

// Publisher keeps drivers' ResourceSlices. slicesync.Controller is one, and has
// the contract of each method. Only Publish may block.
type Publisher interface {
	Arrived(driver string)
	Publish(ctx context.Context, driver string, pools ...inventory.Pool) error
	Cede(driver string)
	Departed(driver string)
}

// Options configure a [Registry].
type Options struct {
	// Publisher is told of drivers and their inventories. Without it, no driver is
	// asked for an inventory and no slice is removed.
	Publisher Publisher
	// Recorder gets an event for each inventory that is refused.
	Recorder nodekit.EventRecorder
}

// Registry holds the connections to a node's DRA drivers. It is the
// [registration.Handler] for them, and safe for concurrent use. It has no Run
// method, because each of its goroutines belongs to a registration.
type Registry struct {
	publisher Publisher
	node      event.Subject
	health    healthTable

	mu        sync.Mutex
	drivers   map[string]*driver
	observers []func(driver string)
}

// driver is the instances that are registered under one name.
type driver struct {
	instances []*instance // in the order of their registration
	// leader is the instance in use, or nil if none is connected.
	leader *instance
	// depose ends the leader's streams, and deposed is closed when they have ended.
	depose  context.CancelFunc
	deposed chan struct{}
}

// New returns a registry with no drivers.
func New(nodeName string, opts Options) (*Registry, error) {
	if nodeName == "" {
		return nil, errors.New("draplugin: the node name is empty")
	}
	r := &Registry{publisher: opts.Publisher, node: event.Node(opts.Recorder, nodeName), drivers: map[string]*driver{}}
	r.health = healthTable{changed: r.announce, drivers: map[string]*driverHealth{}}
	return r, nil
}

// Register adds an instance of a driver, and connects to it for as long as ctx
// lasts. An agent that finds its drivers in some other way may call it too.
func (r *Registry) Register(ctx context.Context, plugin registration.Plugin) (deregister func(), err error) {
	in, err := newInstance(plugin)
	if err != nil {
		return nil, fmt.Errorf("DRA driver %.253q: %w", plugin.Name, err)
	}
	ctx, cancel := context.WithCancel(logr.NewContext(ctx, logr.FromContextOrDiscard(ctx).WithValues("driver", plugin.Name)))
	in.ctx = ctx
	r.change(plugin.Name, func(d *driver) { d.instances = append(d.instances, in) })
	in.running.Go(func() {
		localgrpc.KeepConnected(ctx, in.conn, func(connected bool) {
			r.change(plugin.Name, func(*driver) { in.connected = connected })
		})
		r.change(plugin.Name, func(d *driver) {
			d.instances = slices.DeleteFunc(d.instances, func(other *instance) bool { return other == in })
		})
	})
	return func() {
		cancel()
		in.running.Wait()
		in.conn.Close()
	}, nil
}

// Client returns a client for the driver's instance in use, whichever version of
// the service that has. It fails if no instance is connected. Ask for a client
// for each call.
func (r *Registry) Client(driver string) (drav1.DRAPluginClient, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch d := r.drivers[driver]; {
	case d == nil:
		return nil, fmt.Errorf("DRA driver %s is not registered", driver)
	case d.leader == nil:
		return nil, fmt.Errorf("DRA driver %s is registered, but its endpoint does not answer", driver)
	default:
		return d.leader.client, nil
	}
}

// OnChange adds a function to call when a driver's instance in use or the health
// of its devices has changed. It must not block, and may use the registry.
func (r *Registry) OnChange(observer func(driver string)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.observers = append(r.observers, observer)
}

func (r *Registry) announce(driver string) {
	r.mu.Lock()
	observers := r.observers
	r.mu.Unlock()
	for _, observer := range observers {
		observer(driver)
	}
}

// change edits a driver's instances, and acts on the outcome.
func (r *Registry) change(name string, edit func(*driver)) {
	r.mu.Lock()
	d := r.drivers[name]
	if d == nil {
		d = &driver{}
		r.drivers[name] = d
	}
	edit(d)
	leader := newestConnected(d.instances)
	changed := leader != d.leader
	if changed {
		r.handOver(name, d, leader)
	}
	if len(d.instances) == 0 {
		delete(r.drivers, name)
	}
	r.mu.Unlock()
	if changed {
		r.announce(name)
	}
}

func newestConnected(instances []*instance) (newest *instance) {
	for _, in := range instances {
		if in.connected && (newest == nil || !in.plugin.Since.Before(newest.plugin.Since)) {
			newest = in
		}
	}
	return newest
}

// handOver moves the driver's streams to another instance, or to none.
func (r *Registry) handOver(name string, d *driver, leader *instance) {
	if d.leader != nil {
		d.depose()
	}
	d.leader = leader
	if leader == nil {
		if r.publisher != nil {
			r.publisher.Departed(name)
		}
		return
	}
	if r.publisher != nil {
		r.publisher.Arrived(name)
	}
	ctx, depose := context.WithCancel(leader.ctx)
	previous, deposed := d.deposed, make(chan struct{})
	d.depose, d.deposed = depose, deposed
	leader.running.Go(func() {
		defer close(deposed)
		if previous != nil {
			<-previous
		}
		var streams sync.WaitGroup
		streams.Go(func() { r.followHealth(ctx, leader) })
		r.followInventory(ctx, leader)
		streams.Wait()
	})
}
