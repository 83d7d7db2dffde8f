package lifecycle

import (
	"context"
	"time"

	"github.com/go-logr/logr"

	"github.com/nodekit/nodekit"
)

// observation is the last state read from the runtime.
type observation struct {
	// state is nil until the runtime has answered once.
	state *nodekit.PodState
	// starts are those that had been recorded before the state was read. The state
	// lacks one of these instances only if the runtime has lost it.
	starts map[string]startRecord
	// fresh means that nothing is known to have changed since.
	fresh bool
	// retryAt and retryDelay space out failed attempts.
	retryAt    time.Time
	retryDelay time.Duration
}

// observe reads the pod's state from the runtime, unless the last one still holds.
func (w *worker) observe(ctx context.Context) {
	o := &w.observed
	if o.fresh || time.Now().Before(o.retryAt) {
		return
	}
	before, _ := w.checkpoint.get()
	w.waits.awaitState(nil, time.Time{})
	state, err := w.m.runtime.ObservePod(ctx, w.uid)
	if err != nil {
		if o.retryDelay == 0 && ctx.Err() == nil {
			logr.FromContextOrDiscard(ctx).Error(err, "Could not read the pod's state from the runtime")
		}
		o.retryDelay = retryBackOff.Next(o.retryDelay)
		o.retryAt = time.Now().Add(o.retryDelay)
		w.waits.awaitState(err, o.retryAt)
		w.yieldOrphanSlot()
		return
	}
	w.waits.haveState()
	if o.state == nil {
		w.adoptContainers(state)
	}
	*o = observation{state: state, starts: before.Starts, fresh: true}
}
