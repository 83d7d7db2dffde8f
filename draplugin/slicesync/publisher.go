package slicesync

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/nodekit/nodekit/internal/apicall"
	"github.com/nodekit/nodekit/internal/background"
)

const (
	// repairDelay lets a burst of others' changes end before it is undone.
	repairDelay = time.Second
	// watchLifetime bounds how long a watch that has died in silence goes unnoticed.
	watchLifetime = 30 * time.Minute
)

// publisher makes one driver's slices the wanted ones, and keeps them so.
type publisher struct {
	slices *nodeSlices
	driver string

	wanted  atomic.Pointer[wantedPools]
	changed chan struct{}
	// held has the driver's slices by name. Only the goroutine of run uses it.
	held map[string]*heldSlice
}

func (p *publisher) want(pools *wantedPools) {
	if p.wanted.Swap(pools) != pools {
		background.Notify(p.changed)
	}
}

// run begins again with a list after any failure, since a write may have worked all the same.
func (p *publisher) run(ctx context.Context) {
	retries := requestBackOff.Retrier()
	for {
		began := time.Now()
		err := p.follow(ctx)
		if time.Since(began) > time.Minute {
			retries.Reset()
		}
		if err != nil && retries.Fresh() && ctx.Err() == nil {
			logr.FromContextOrDiscard(ctx).Error(err, "Could not publish ResourceSlices, and will keep trying")
		}
		if retries.Wait(ctx) != nil {
			return
		}
	}
}

// follow returns nil when its watch ends.
func (p *publisher) follow(ctx context.Context) error {
	selector := p.slices.selectDriver(p.driver)
	list, err := p.slices.api.List(ctx, selector)
	if err != nil {
		return fmt.Errorf("listing: %w", err)
	}
	p.held = make(map[string]*heldSlice, len(list.Items))
	for i := range list.Items {
		p.hold(&list.Items[i], contentOf(list.Items[i].Spec))
	}

	watchCtx, cancel := context.WithTimeout(ctx, watchLifetime)
	defer cancel()
	selector.ResourceVersion = list.ResourceVersion
	events, err := p.slices.api.Watch(watchCtx, selector)
	if err != nil {
		return fmt.Errorf("watching: %w", err)
	}
	defer events.Stop()

	background.Notify(p.changed)
	var repair <-chan time.Time
	for {
		select {
		case <-watchCtx.Done():
			return nil
		case event := <-events.ResultChan():
			slice, ok := event.Object.(*resourcev1.ResourceSlice)
			if !ok {
				return nil
			}
			if p.observe(event.Type, slice) && repair == nil {
				repair = time.After(repairDelay)
			}
			continue
		case <-repair:
			repair = nil
		case <-p.changed:
		}
		for _, c := range diff(*p.wanted.Load(), p.held) {
			if err := p.apply(ctx, c); err != nil {
				return err
			}
		}
	}
}

func (p *publisher) hold(slice *resourcev1.ResourceSlice, c content) {
	held := &heldSlice{meta: slice.ObjectMeta, pool: slice.Spec.Pool, content: c, owned: p.slices.owned(slice)}
	held.meta.ManagedFields = nil
	p.held[slice.Name] = held
}

// observe takes in an event, and reports whether it is more than the echo of a write.
func (p *publisher) observe(kind watch.EventType, slice *resourcev1.ResourceSlice) bool {
	known := p.held[slice.Name]
	if kind == watch.Deleted {
		delete(p.held, slice.Name)
		return known != nil
	}
	if known != nil {
		if order, err := resourceversion.CompareResourceVersion(slice.ResourceVersion, known.meta.ResourceVersion); err == nil && order <= 0 {
			return false
		}
	}
	p.hold(slice, contentOf(slice.Spec))
	return true
}

func (p *publisher) apply(ctx context.Context, c change) error {
	if c.pool.Name == "" {
		name := c.held.meta.Name
		if err := p.slices.api.Delete(ctx, name, metav1.DeleteOptions{}); err != nil && !apicall.IsAbsent(err) {
			return fmt.Errorf("deleting %s: %w", name, err)
		}
		delete(p.held, name)
		return nil
	}

	spec, err := c.content.spec()
	if err != nil {
		return err
	}
	spec.Driver = p.driver
	spec.NodeName = &p.slices.node
	spec.Pool = c.pool
	slice := &resourcev1.ResourceSlice{Spec: spec}
	if c.held == nil {
		slice.GenerateName = namePrefix(c.index, p.driver, p.slices.node)
		slice, err = p.slices.create(ctx, slice, metav1.CreateOptions{})
	} else {
		slice.ObjectMeta = c.held.meta
		slice, err = p.slices.update(ctx, slice, metav1.UpdateOptions{})
	}
	if err != nil {
		return fmt.Errorf("writing slice %d of pool %q: %w", c.index, c.pool.Name, err)
	}
	// If a webhook has changed the content, writing it again would not help.
	p.hold(slice, c.content)
	return nil
}
