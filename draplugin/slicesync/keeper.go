package slicesync

import (
	"context"
	"sync"
	"time"

	"github.com/go-logr/logr"
)

// keep directs all the writing for one driver, so a removal never overlaps a
// publication. It returns when the driver's slices have been removed.
func (c *Controller) keep(ctx context.Context, d *driver) {
	var publishing sync.WaitGroup
	defer publishing.Wait()
	retries := requestBackOff.Retrier()
	for ctx.Err() == nil {
		c.mu.Lock()
		removeAt := d.removeAt
		overdue := !removeAt.IsZero() && !time.Now().Before(removeAt)
		if overdue {
			d.cede()
		}
		ceded := d.publisher == nil
		c.mu.Unlock()

		if ceded {
			publishing.Wait()
		}
		if overdue {
			err := c.slices.remove(ctx, d.name)
			if err == nil && c.forget(d, removeAt) {
				logr.FromContextOrDiscard(ctx).V(2).Info("Removed the ResourceSlices that need an absent driver")
				return
			}
			if err != nil && retries.Fresh() && ctx.Err() == nil {
				logr.FromContextOrDiscard(ctx).Error(err, "Could not remove the ResourceSlices of an absent driver, and will keep trying")
			}
			if err != nil {
				_ = retries.Wait(ctx)
			}
			continue
		}
		if ceded {
			c.startPublisher(ctx, d, &publishing)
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

// startPublisher does nothing without an inventory, for a publisher would delete every slice.
func (c *Controller) startPublisher(ctx context.Context, d *driver, running *sync.WaitGroup) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if d.pools == nil {
		return
	}
	p := &publisher{slices: c.slices, driver: d.name, changed: make(chan struct{}, 1)}
	p.want(d.pools)
	ctx, d.stopPublishing = context.WithCancel(ctx)
	d.publisher = p
	running.Go(func() { p.run(ctx) })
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
