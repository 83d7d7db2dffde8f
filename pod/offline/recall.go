package offline

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/internal/background"
)

// listIsOverdue waits for the API server to list the pods, and reports true if its time runs out first.
func (c *Cache) listIsOverdue(ctx context.Context) bool {
	runsOut := func(wait time.Duration) bool {
		select {
		case <-c.synced:
			return false
		case <-ctx.Done():
			return false
		case <-time.After(wait):
			return true
		}
	}
	if !runsOut(c.opts.Patience) {
		return false
	}
	var hasAnswered bool
	c.change(func() { hasAnswered = c.link.hasAnswered })
	return !hasAnswered || runsOut(slowListWait)
}

// recall has the saved pods run.
func (c *Cache) recall(ctx context.Context) {
	var pods []*v1.Pod
	var node *v1.Node
	c.change(func() {
		node = decode[v1.Node](c.cluster.node)
		for _, e := range c.entries {
			if e.recallable && e.snapshot == nil {
				pods = append(pods, e.pod)
			}
		}
	})
	if node != nil && c.opts.RecallNode != nil {
		c.opts.RecallNode(node)
	}
	c.giveUp()
	if !c.pods.Recall(pods) {
		return
	}
	logr.FromContextOrDiscard(ctx).Info("The API server has not listed the node's pods; running the saved ones", "pods", len(pods))
	c.apiTrouble.Fail("The node runs the pods that it saved for offline recovery", errors.New("the API server has not listed them since the start"), time.Time{})
}

// endRecall makes way for the API server, which has listed the pods.
func (c *Cache) endRecall(ctx context.Context) {
	c.pods.EndRecall(nil) // in case the source has not
	var recalled []types.UID
	var listeners []func(types.UID)
	c.change(func() {
		c.syncedAt = time.Now()
		listeners = slices.Clone(c.listeners)
		for uid, e := range c.entries {
			if e.snapshot == nil {
				e.ended = true
				c.touch(e)
			} else if e.recallable {
				recalled = append(recalled, uid)
			}
		}
	})
	if c.gaveUp.Err() == nil {
		return
	}
	logr.FromContextOrDiscard(ctx).Info("The API server is back, and its pods replace the saved ones")
	c.apiTrouble.Clear()
	if c.opts.Wake != nil {
		listeners = append(listeners, c.opts.Wake)
	}
	for _, uid := range recalled {
		for _, listener := range listeners {
			listener(uid)
		}
	}
}

// hasSynced reports whether the API server has listed the pods.
func (c *Cache) hasSynced() bool { return background.IsClosed(c.synced) }

// isOffline reports whether the node runs on the saved pods.
func (c *Cache) isOffline() bool { return c.gaveUp.Err() != nil && !c.hasSynced() }
