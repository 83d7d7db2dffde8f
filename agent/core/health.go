package core

import (
	"sync/atomic"
	"time"

	"github.com/nodekit/nodekit"
)

// runtimeGrace is how long a runtime may be unhealthy before the agent is too.
const runtimeGrace = 2 * time.Minute

// addHealthChecks adds to the server's own checks, which are ping, log and syncloop.
func (b *Builder) addHealthChecks() error {
	b.Server.AddHealthCheck("store", b.Pods.Healthy)
	if _, ok := b.runtime.(HealthChecker); ok {
		b.Server.AddHealthCheck("runtime", b.runtimeHealth.checkForRestart)
	}
	return nil
}

// checkSyncLoop is given to the server before there is a manager of pods.
func (b *Builder) checkSyncLoop() error {
	if b.podManager == nil {
		return nil
	}
	return b.podManager.Healthy()
}

// healthTroubles shows the checks that fail, with their reasons, which /healthz withholds.
func (b *Builder) healthTroubles() []nodekit.Trouble {
	if err := b.Server.Healthy(); err != nil {
		return []nodekit.Trouble{{What: "The agent fails a health check", Err: err}}
	}
	return nil
}

// runtimeHealth remembers when the runtime was last found healthy. The heartbeat asks
// regularly, so that needs no timer.
type runtimeHealth struct {
	healthy     func() error
	lastHealthy atomic.Pointer[time.Time]
}

// check returns what the runtime says.
func (h *runtimeHealth) check() error {
	err := h.healthy()
	if err == nil {
		h.lastHealthy.Store(new(time.Now()))
	}
	return err
}

// checkForRestart fails if the agent has lost sight of a runtime that it once saw. The
// fault may be on the agent's side, so one restart is worth trying, as the kubelet's sync
// loop also has it. An agent that has never seen the runtime has just tried that.
func (h *runtimeHealth) checkForRestart() error {
	err := h.check()
	if last := h.lastHealthy.Load(); last != nil && time.Since(*last) > runtimeGrace {
		return err
	}
	return nil
}
