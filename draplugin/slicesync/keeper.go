package slicesync

import (
	"context"
	"time"

	"github.com/go-logr/logr"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/dynamic-resource-allocation/resourceslice"

	"github.com/nodekit/nodekit/draplugin/internal/retry"
)

// repairDelay lets the watch catch up with a burst of changes before they are judged.
const repairDelay = time.Second

// keep does all the writing for one driver, so a removal never overlaps a
// publication. It returns when the driver's slices have been removed.
func (c *Controller) keep(ctx context.Context, d *driver) {
	var p publisher
	defer p.stop()
	backoff := retry.Backoff{Max: maxRetryDelay}
	for ctx.Err() == nil {
		c.mu.Lock()
		removeAt := d.removeAt
		overdue := !removeAt.IsZero() && !time.Now().Before(removeAt)
		if overdue {
			d.cede()
		}
		resources := d.resources
		previous := p
		if d.stopPublishing == nil {
			p = publisher{}
			if resources != nil {
				p.ctx, d.stopPublishing = context.WithCancel(ctx)
			}
		}
		c.mu.Unlock()
		if previous.ctx != p.ctx {
			previous.stop()
		}

		if overdue {
			if err := c.remove(ctx, d.name); err != nil {
				if backoff.Fresh() && ctx.Err() == nil {
					logr.FromContextOrDiscard(ctx).Error(err, "Could not remove the ResourceSlices of an absent driver, and will keep trying")
				}
				backoff.Wait(ctx)
			} else if c.forget(d, removeAt) {
				return
			}
			continue
		}
		if resources != nil {
			p.publish(c.slices, d.name, resources)
		}
		var expiry <-chan time.Time
		if !removeAt.IsZero() {
			expiry = time.After(time.Until(removeAt))
		}
		select {
		case <-d.changed:
		case <-expiry:
		case <-ctx.Done():
		}
	}
}

func (c *Controller) remove(ctx context.Context, driver string) error {
	err := c.slices.api.DeleteCollection(ctx, metav1.DeleteOptions{}, c.slices.selectDriver(driver))
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	logr.FromContextOrDiscard(ctx).V(2).Info("Removed the ResourceSlices of an absent driver")
	return nil
}

// forget drops a driver, unless it has come back since that removal time was set.
func (c *Controller) forget(d *driver, removeAt time.Time) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !d.removeAt.Equal(removeAt) {
		return false
	}
	delete(c.drivers, d.name)
	return true
}

// publisher is one run of the resourceslice controller. That is started only with
// an inventory in hand, because without one it deletes every slice.
type publisher struct {
	ctx        context.Context
	controller *resourceslice.Controller
	resources  *resourceslice.DriverResources
}

func (p *publisher) publish(slices *nodeSlices, driver string, resources *resourceslice.DriverResources) {
	if resources == p.resources {
		return
	}
	p.resources = resources
	if p.controller != nil {
		p.controller.Update(resources)
		return
	}
	log := logr.FromContextOrDiscard(p.ctx)
	var err error
	p.controller, err = resourceslice.StartController(p.ctx, resourceslice.Options{
		DriverName: driver,
		KubeClient: clientset{slices: slices},
		// The UID would be looked up once and kept for ever. nodeSlices replaces this one.
		Owner:     &resourceslice.Owner{APIVersion: "v1", Kind: "Node", Name: slices.node, UID: "unknown"},
		Resources: resources,
		SyncDelay: new(repairDelay),
		Queue:     newQueue(),
		ErrorHandler: func(ctx context.Context, err error, _ string) {
			if ctx.Err() == nil {
				log.Error(err, "Could not publish ResourceSlices as they are")
			}
		},
	})
	if err != nil && p.ctx.Err() == nil {
		log.Error(err, "Could not begin to publish ResourceSlices")
	}
}

func (p *publisher) stop() {
	if p.controller != nil {
		p.controller.Stop()
	}
}

// queue adds a moment to each delay. The controller comes back to a pool until a
// deadline has passed, not just come, which would spin on a coarse or fake clock.
type queue struct {
	workqueue.TypedRateLimitingInterface[string]
}

// newQueue backs off to seconds. The default's quarter of an hour would outlast an outage.
func newQueue() queue {
	return queue{workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[string](50*time.Millisecond, maxRetryDelay))}
}

func (q queue) AddAfter(pool string, delay time.Duration) {
	q.TypedRateLimitingInterface.AddAfter(pool, delay+time.Millisecond)
}
