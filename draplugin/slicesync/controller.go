package slicesync

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	resourceclient "k8s.io/client-go/kubernetes/typed/resource/v1"

	"github.com/nodekit/nodekit/draplugin/inventory"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/backoff"
)

const defaultGracePeriod = 30 * time.Second

var (
	requestBackOff = backoff.Policy{Initial: 50 * time.Millisecond, Max: 5 * time.Second}
	// sweepBackOff is long because every node sweeps, and a cluster without DRA forbids it for good.
	sweepBackOff = backoff.Policy{Initial: 50 * time.Millisecond, Max: 5 * time.Minute}
)

// NodeGetter reads Nodes. client-go's NodeInterface is one.
type NodeGetter interface {
	Get(ctx context.Context, name string, opts metav1.GetOptions) (*v1.Node, error)
}

// Options configure a [Controller].
type Options struct {
	// GracePeriod is how long a driver may be away before its slices are deleted.
	// Zero means 30 s.
	GracePeriod time.Duration
}

// Controller keeps the ResourceSlices of one node. It is safe for concurrent use.
type Controller struct {
	slices     *nodeSlices
	grace      time.Duration
	goroutines background.Group

	mu      sync.Mutex
	drivers map[string]*driver
}

// driver is what is wanted of one driver's slices. A goroutine makes it so.
type driver struct {
	name    string
	changed chan struct{}

	// The rest is guarded by the controller's lock.

	// removeAt is zero while the driver is present.
	removeAt time.Time
	// pools are nil unless the controller publishes for the driver.
	pools *wantedPools
	// vetted are the slices of pools. spare are those that passed in a later
	// inventory that did not, so that the next attempt need not start again.
	vetted, spare vettedSlices
	// publisher is nil until it has been started for the pools.
	publisher      *publisher
	stopPublishing context.CancelFunc
}

// New returns a controller for the slices of the named node.
func New(nodeName string, slices resourceclient.ResourceSliceInterface, nodes NodeGetter, opts Options) (*Controller, error) {
	switch {
	case nodeName == "":
		return nil, errors.New("slicesync: the node name is empty")
	case slices == nil || nodes == nil:
		return nil, errors.New("slicesync: a client is nil")
	case opts.GracePeriod < 0:
		return nil, errors.New("slicesync: Options.GracePeriod is negative")
	}
	return &Controller{
		slices:  &nodeSlices{api: slices, nodes: nodes, node: nodeName},
		grace:   cmp.Or(opts.GracePeriod, defaultGracePeriod),
		drivers: map[string]*driver{},
	}, nil
}

// Run writes and deletes slices until ctx ends, and leaves them in place when it
// returns. Call it once.
func (c *Controller) Run(ctx context.Context) error {
	sweep := c.goroutines.After(c.grace, c.findAbandoned)
	defer sweep.Stop()
	c.goroutines.Run(ctx)
	return nil
}

// Arrived says that the driver is present, so its slices must stay.
func (c *Controller) Arrived(driverName string) {
	c.change(driverName, func(d *driver) { d.removeAt = time.Time{} })
}

// Departed starts the driver's grace period, unless that is already running.
func (c *Controller) Departed(driverName string) {
	c.change(driverName, func(d *driver) {
		if d.removeAt.IsZero() {
			d.removeAt = time.Now().Add(c.grace)
		}
	})
}

// Cede says that the driver publishes for itself. Its slices are left as they are.
func (c *Controller) Cede(driverName string) {
	c.change(driverName, (*driver).cede)
}

// Publish replaces the driver's whole inventory, and counts as its arrival. It
// returns once the API server has found the pools valid, waiting for it if need be;
// the writes follow. After an error, which names the device at fault, the last
// inventory stays. The caller may change the pools once Publish has returned. Calls for
// one driver should not overlap, because the last to return wins.
func (c *Controller) Publish(ctx context.Context, driverName string, pools ...inventory.Pool) error {
	if driverName == "" {
		return errors.New("the driver name is empty")
	}
	if err := inventory.Validate(pools); err != nil {
		return err
	}
	var current, spare vettedSlices
	c.mu.Lock()
	if d := c.drivers[driverName]; d != nil {
		current, spare = d.vetted, d.spare
	}
	c.mu.Unlock()
	if current == nil {
		var err error
		if current, err = c.slices.stored(ctx, driverName); err != nil {
			return err
		}
	}
	wanted, vetted, err := c.slices.vet(ctx, driverName, pools, current, spare)

	c.mu.Lock()
	defer c.mu.Unlock()
	// Under the lock, so that no Publish undoes a Departed that follows its cancellation.
	if err := cmp.Or(err, ctx.Err()); err != nil {
		if d := c.drivers[driverName]; d != nil {
			d.spare = vetted
		}
		return err
	}
	d := c.driver(driverName)
	d.removeAt = time.Time{}
	d.pools = &wanted
	d.vetted, d.spare = vetted, nil
	if d.publisher != nil {
		d.publisher.want(d.pools)
	}
	d.signal()
	return nil
}

func (c *Controller) change(name string, edit func(*driver)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	d := c.driver(name)
	edit(d)
	d.signal()
}

// driver finds or adds a driver. The caller holds the lock.
func (c *Controller) driver(name string) *driver {
	d := c.drivers[name]
	if d == nil {
		d = &driver{name: name, changed: make(chan struct{}, 1)}
		c.drivers[name] = d
		c.goroutines.Go(func(ctx context.Context) {
			c.keep(logr.NewContext(ctx, logr.FromContextOrDiscard(ctx).WithValues("driver", name)), d)
		})
	}
	return d
}

func (d *driver) signal() {
	background.Notify(d.changed)
}

// cede stops the writes at once, even if the driver's goroutine is waiting for the API server.
func (d *driver) cede() {
	if d.publisher != nil {
		d.stopPublishing()
	}
	d.publisher = nil
	d.pools = nil
	d.vetted, d.spare = nil, nil
}

// findAbandoned has the slices removed whose drivers have not appeared since the start.
func (c *Controller) findAbandoned(ctx context.Context) {
	list, err := c.slices.api.List(ctx, c.slices.selectAll())
	for retries := sweepBackOff.Retrier(); err != nil; list, err = c.slices.api.List(ctx, c.slices.selectAll()) {
		// A cluster that doesn't serve the API says NotFound, but so may a proxy.
		if retries.Fresh() && !apierrors.IsNotFound(err) && ctx.Err() == nil {
			logr.FromContextOrDiscard(ctx).Error(err, "Could not list the node's ResourceSlices, and will keep trying")
		}
		if retries.Wait(ctx) != nil {
			return
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for i := range list.Items {
		if name := list.Items[i].Spec.Driver; c.drivers[name] == nil {
			c.driver(name).removeAt = time.Now()
		}
	}
}

// untilAnswered repeats a request until it succeeds, is found invalid, or ctx ends.
func untilAnswered(ctx context.Context, what string, request func() error) error {
	for retries := requestBackOff.Retrier(); ; {
		err := request()
		if err == nil || cannotHeal(err) {
			return err
		}
		if retries.Fresh() && ctx.Err() == nil {
			logr.FromContextOrDiscard(ctx).Error(err, "A request failed, and will be repeated", "request", what)
		}
		if retries.Wait(ctx) != nil {
			return fmt.Errorf("%w; the last attempt to %s: %w", ctx.Err(), what, err)
		}
	}
}
