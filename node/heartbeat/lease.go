package heartbeat

import (
	"context"
	"errors"
	"time"

	coordination "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/nodekit/nodekit/internal/apicall"
	"github.com/nodekit/nodekit/internal/background"
)

// keepLease renews the node's lease until ctx ends. It has a goroutine to itself
// so that neither a slow runtime nor a slow status write can make the node look dead.
func (h *Heartbeat) keepLease(ctx context.Context) {
	interval := h.opts.LeaseDuration / 4
	retry := retrier{task: "renew the node's lease", trouble: &h.leaseTrouble}
	timeout := apicall.Timeout{Least: min(h.opts.LeaseDuration, requestTimeout)}
	var lease *coordination.Lease
	unanswered := 0
	// The Node owns the lease, so that deleting one removes the other.
	for h.awaitRegistered(ctx) {
		due := time.Now().Add(wait.Jitter(interval, 0.04))
		err := timeout.Do(ctx, func(ctx context.Context) (err error) {
			lease, err = h.renew(ctx, lease)
			return err
		})
		if _, answered := errors.AsType[*apierrors.StatusError](err); err == nil || answered {
			unanswered = 0
		} else {
			unanswered++
		}
		if err == nil {
			retry.reset()
			h.leaseTrouble.Clear()
			_ = background.Sleep(ctx, time.Until(due))
			continue
		}
		lease = nil
		// One lost answer is no reason to break every watch of the node. But the second must
		// be given up in time to connect afresh before the lease runs out.
		if unanswered == 1 {
			timeout = apicall.Timeout{Least: timeout.Least}
		}
		if unanswered >= 2 && ctx.Err() == nil && h.opts.OnUnreachable != nil {
			h.opts.OnUnreachable()
		}
		if apierrors.IsConflict(err) {
			err = nil // the next attempt reads it first
		}
		retry.wait(ctx, err)
	}
}

// awaitRegistered waits until the API server has the Node. It returns false if ctx ends.
func (h *Heartbeat) awaitRegistered(ctx context.Context) bool {
	for ctx.Err() == nil {
		view := h.view.Load()
		if view.registered {
			return true
		}
		select {
		case <-ctx.Done():
		case <-view.outdated:
		}
	}
	return false
}

// renew writes the lease, reading it first only if there is no last copy.
func (h *Heartbeat) renew(ctx context.Context, lease *coordination.Lease) (*coordination.Lease, error) {
	if lease == nil {
		var err error
		if lease, err = h.leases.Get(ctx, h.name, metav1.GetOptions{}); apierrors.IsNotFound(err) {
			return h.leases.Create(ctx, h.renewed(new(coordination.Lease)), metav1.CreateOptions{})
		} else if err != nil {
			return nil, err
		}
	}
	return h.leases.Update(ctx, h.renewed(lease), metav1.UpdateOptions{})
}

func (h *Heartbeat) renewed(lease *coordination.Lease) *coordination.Lease {
	lease.Name = h.name
	lease.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: h.name, UID: h.Node().UID}}
	lease.Spec.HolderIdentity = &h.name
	lease.Spec.LeaseDurationSeconds = new(int32(h.opts.LeaseDuration / time.Second))
	lease.Spec.RenewTime = new(metav1.NowMicro())
	return lease
}
