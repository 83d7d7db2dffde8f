package deviceplugin

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

// WithFailedDevices returns the Node as a hook that adds up pods' requests should see it:
// allocatable also counts the unhealthy devices that pods hold. Otherwise each of those would
// keep a healthy one from use. The result is read-only.
func (m *Manager) WithFailedDevices(node *v1.Node) *v1.Node {
	m.mu.Lock()
	defer m.mu.Unlock()
	seen := node
	for name, o := range m.offers {
		inv, failed := o.inventory(), int64(0)
		for id := range m.ledger.taken(name, reserved) {
			if !inv.devices[id].healthy {
				failed++
			}
		}
		if failed == 0 {
			continue
		}
		if seen == node {
			seen = new(*node)
			seen.Status.Allocatable = node.Status.Allocatable.DeepCopy()
		}
		setCount(&seen.Status.Allocatable, name, int(node.Status.Allocatable.Name(name, resource.DecimalSI).Value()+failed))
	}
	return seen
}
