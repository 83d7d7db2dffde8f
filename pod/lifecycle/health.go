package lifecycle

import (
	"fmt"
	"time"
)

// maxStall is what the kubelet allows one turn of its sync loop.
const maxStall = 5 * time.Minute

// Healthy returns an error once no pod has been able to enter the node for five minutes,
// as when a hook hangs in admission. What holds up only one pod does not fail it, and
// neither does a long queue that moves, or a source or a runtime that is away. It does not block.
func (m *Manager) Healthy() error {
	if held := m.admission.deciding.HeldFor(); held > maxStall {
		return fmt.Errorf("sync Loop took longer than expected: the admission of one pod has taken %s", held.Round(time.Second))
	}
	if moved := m.dispatcher.lastMoved.Load(); moved != nil && time.Since(*moved) > maxStall {
		return fmt.Errorf("sync Loop took longer than expected: the dispatcher has not moved on in %s", time.Since(*moved).Round(time.Second))
	}
	return nil
}
