package heartbeat

import (
	"time"

	v1 "k8s.io/api/core/v1"
)

// startup has the times on a new Node's way to being Ready. Each is zero until it has come.
type startup struct{ attempted, registered, ready time.Time }

// Startup returns when the heartbeat first tried to register the Node, when it had done so,
// and when the API server first showed that Node as Ready. A time that has not come is zero,
// and so are all if the Node was there before.
func (h *Heartbeat) Startup() (attempted, registered, ready time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.startup.attempted, h.startup.registered, h.startup.ready
}

// noteStored takes in the server's copy.
func (s *startup) noteStored(node *v1.Node) {
	if s.attempted.IsZero() {
		return
	}
	if s.registered.IsZero() {
		s.registered = time.Now()
	}
	if s.ready.IsZero() && isReady(node) {
		s.ready = time.Now()
	}
}
