package deviceplugin

import (
	"cmp"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

// AmendStatus adds the health of each container's devices. It stays as it was until the
// plugin is back after a restart, and once the pod has ended.
func (m *Manager) AmendStatus(args nodekit.StatusArgs) {
	demands := demandsOf(args.Pod)
	if len(demands) == 0 {
		return
	}
	m.mu.Lock()
	health := m.healthOf(args.Pod.UID)
	if p := m.pods[args.Pod.UID]; p != nil && p.released {
		health = p.lastHealth
	}
	m.mu.Unlock()

	shown := map[string][]v1.ResourceStatus{}
	for _, s := range slices.Concat(args.Pod.Status.InitContainerStatuses, args.Pod.Status.ContainerStatuses) {
		shown[s.Name] = s.AllocatedResourcesStatus
	}
	for _, statuses := range [][]v1.ContainerStatus{args.Status.InitContainerStatuses, args.Status.ContainerStatuses} {
		for i := range statuses {
			s := &statuses[i]
			known := slices.Concat(health[s.Name], shown[s.Name])
			for _, d := range demands {
				found := slices.IndexFunc(known, func(r v1.ResourceStatus) bool { return r.Name == d.resource })
				if d.container == s.Name && found >= 0 {
					s.AllocatedResourcesStatus = append(slices.Clip(s.AllocatedResourcesStatus), known[found])
				}
			}
		}
	}
}

// healthOf returns the health of a pod's devices, by container. The caller holds the lock.
func (m *Manager) healthOf(uid types.UID) map[string][]v1.ResourceStatus {
	health := map[string][]v1.ResourceStatus{}
	for s, g := range m.ledger[uid] {
		o := m.offers[s.resource]
		if g.progress < inUse || o == nil {
			continue
		}
		// The plugin has not been heard from since the restart.
		if o.leader == nil && o.presence == away {
			continue
		}
		status := v1.ResourceStatus{Name: s.resource}
		for _, id := range g.devices.ids() {
			state := v1.ResourceHealthStatusUnknown
			if d, listed := o.inventory().devices[id]; d.healthy {
				state = v1.ResourceHealthStatusHealthy
			} else if listed {
				state = v1.ResourceHealthStatusUnhealthy
			}
			status.Resources = append(status.Resources, v1.ResourceHealth{ResourceID: v1.ResourceID(id), Health: state})
		}
		health[s.container] = append(health[s.container], status)
	}
	return health
}

// AllocatedDevices returns a container's devices, from their allocation until the pod is released.
func (m *Manager) AllocatedDevices(pod *v1.Pod, container *v1.Container) (held []nodekit.PluginDevice) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for s, g := range m.ledger[pod.UID] {
		if s.container == container.Name && g.progress >= inUse {
			for id, nodes := range g.devices {
				held = append(held, nodekit.PluginDevice{Resource: s.resource, ID: id, Nodes: nodes})
			}
		}
	}
	slices.SortFunc(held, func(a, b nodekit.PluginDevice) int {
		return cmp.Or(cmp.Compare(a.Resource, b.Resource), cmp.Compare(a.ID, b.ID))
	})
	return held
}

// AllocatableDevices returns the healthy devices, whether or not they are in use.
func (m *Manager) AllocatableDevices() (offered []nodekit.PluginDevice) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(m.offers)) {
		inv := m.offers[name].inventory()
		for _, id := range inv.healthy() {
			offered = append(offered, nodekit.PluginDevice{Resource: name, ID: id, Nodes: inv.devices[id].nodes})
		}
	}
	return offered
}
