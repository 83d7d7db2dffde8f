package sim

import (
	"context"
	"errors"
	"time"
)

// linkState is that of the node's link to the API server, for new requests.
type linkState int32

const (
	linkUp linkState = iota
	linkRefusing
	linkBlackHoled
)

func (w *world) setLink(state linkState) {
	w.note("the link is %s", []string{"up", "refusing", "black-holed"}[state])
	w.link.Store(int32(state))
}

// crossLink returns nil if a request gets through. One that is swallowed stays so.
func (w *world) crossLink(ctx context.Context) error {
	switch linkState(w.link.Load()) {
	case linkRefusing:
		return errors.New("connection refused")
	case linkBlackHoled:
		<-ctx.Done()
		return ctx.Err()
	default:
		return nil
	}
}

// maybeStartOffline has half the agents that could recover start in an outage.
func (w *world) maybeStartOffline() {
	if !w.recovers || !w.stormy.Load() || w.intN(2) == 0 {
		return
	}
	w.noteFault("the agent starts without its API server")
	w.setLink(linkRefusing + linkState(w.intN(2)))
	time.AfterFunc(time.Duration(w.intN(60))*time.Second, func() { w.setLink(linkUp) })
}
