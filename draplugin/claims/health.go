package claims

import (
	"cmp"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// inheritedHealthLife is how long drivers have, after a restart, to confirm the
// health that a pod's status shows. It is the default life of a report.
const inheritedHealthLife = 30 * time.Second

// podHealth is what a pod's status last said of its devices. The status is the
// record, so a restart of the agent changes nothing and no file is needed.
type podHealth struct {
	shown map[string][]v1.ResourceStatus // by container
	// inheritedUntil is when shown stops standing in for missing reports, and expiry fires.
	inheritedUntil time.Time
	expiry         *time.Timer
}

func (h *podHealth) inherit(status *v1.PodStatus, expired func()) {
	for _, s := range slices.Concat(status.InitContainerStatuses, status.ContainerStatuses) {
		if len(s.AllocatedResourcesStatus) > 0 {
			h.show(s.Name, s.AllocatedResourcesStatus)
		}
	}
	if h.shown != nil {
		h.stop()
		h.inheritedUntil, h.expiry = time.Now().Add(inheritedHealthLife), time.AfterFunc(inheritedHealthLife, expired)
	}
}

func (h *podHealth) stop() {
	if h.expiry != nil {
		h.expiry.Stop()
	}
}

func (h *podHealth) show(container string, statuses []v1.ResourceStatus) {
	if h.shown == nil {
		h.shown = map[string][]v1.ResourceStatus{}
	}
	h.shown[container] = statuses
}

func (h *podHealth) inherited(container string, id v1.ResourceID) (v1.ResourceHealth, bool) {
	if time.Now().Before(h.inheritedUntil) {
		for _, status := range h.shown[container] {
			if i := slices.IndexFunc(status.Resources, func(r v1.ResourceHealth) bool { return r.ResourceID == id }); i >= 0 {
				return status.Resources[i], true
			}
		}
	}
	return v1.ResourceHealth{}, false
}

// AmendStatus adds the health of each container's devices. Once the pod's claims
// are released, it stays as it last was.
func (m *Manager) AmendStatus(args nodekit.StatusArgs) {
	if !usesClaims(args.Pod) {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	p := m.pods[args.Pod.UID]
	if p == nil {
		return
	}
	for _, statuses := range [][]v1.ContainerStatus{args.Status.InitContainerStatuses, args.Status.ContainerStatuses} {
		for i := range statuses {
			s := &statuses[i]
			c, ok := podspec.Find(args.Pod, s.Name)
			if !ok {
				continue
			}
			if current := m.containerHealth(p, s.Name, containerReferences(args.Pod, c.Container)); len(current) > 0 {
				p.health.show(s.Name, current)
			}
			if shown := p.health.shown[s.Name]; len(shown) > 0 {
				s.AllocatedResourcesStatus = slices.Concat(s.AllocatedResourcesStatus, shown)
			}
		}
	}
}

// containerHealth has each name, and within it each ID, once and in order, as the API requires.
func (m *Manager) containerHealth(p *pod, container string, refs []containerReference) []v1.ResourceStatus {
	byName := map[v1.ResourceName][]containerReference{}
	for _, ref := range refs {
		byName[ref.resource] = append(byName[ref.resource], ref)
	}
	var statuses []v1.ResourceStatus
	for name, refs := range byName {
		status := v1.ResourceStatus{Name: name}
		for _, g := range p.grants(refs) {
			id := v1.ResourceID(g.part.driver + "/" + g.PoolName + "/" + g.DeviceName)
			if len(g.CDIDeviceIDs) > 0 {
				id = v1.ResourceID(g.CDIDeviceIDs[0])
			}
			health, ok := m.drivers.Health(g.part.driver, g.PoolName, g.DeviceName)
			if !ok {
				if health, ok = p.health.inherited(container, id); !ok {
					health.Health = v1.ResourceHealthStatusUnknown
				}
			}
			health.ResourceID = id
			status.Resources = append(status.Resources, health)
		}
		// Of devices that share an ID, the one in the worst health speaks for all.
		slices.SortStableFunc(status.Resources, func(a, b v1.ResourceHealth) int {
			return cmp.Or(cmp.Compare(a.ResourceID, b.ResourceID), severity(b.Health)-severity(a.Health))
		})
		status.Resources = slices.CompactFunc(status.Resources, func(a, b v1.ResourceHealth) bool { return a.ResourceID == b.ResourceID })
		if len(status.Resources) > 0 {
			statuses = append(statuses, status)
		}
	}
	slices.SortFunc(statuses, func(a, b v1.ResourceStatus) int { return cmp.Compare(a.Name, b.Name) })
	return statuses
}

func severity(health v1.ResourceHealthStatus) int {
	switch health {
	case v1.ResourceHealthStatusHealthy:
		return 0
	case v1.ResourceHealthStatusUnhealthy:
		return 2
	default:
		return 1
	}
}
