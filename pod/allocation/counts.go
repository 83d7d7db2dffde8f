package allocation

import "maps"

// Why a resize is infeasible, in the words of the kubelet's metrics.
const (
	infeasibleOff    = "in_place_resize_disabled"
	infeasibleStatic = "static_pod"
	infeasiblePinned = "guaranteed_pod_cpu_manager_static_policy"
	infeasibleSize   = "insufficient_node_allocatable"
)

// What has deferred resizes tried again, likewise.
const (
	afterResize  = "pod_resized"
	afterRemoval = "pods_removed"
)

// infeasibleError says why a resize will never be granted.
type infeasibleError struct{ cause, message string }

func (e *infeasibleError) Error() string { return e.message }

// Counts are a manager's decisions so far. The keys are the label values of the kubelet's metrics.
type Counts struct {
	// Preempted counts pods by the first resource that their preemptor lacked.
	Preempted map[string]uint64
	// Infeasible counts resizes by why they are so. A policy that pins memory counts as one that pins CPUs.
	Infeasible map[string]uint64
	// GrantedLate counts resizes that had been deferred, by what had them tried again.
	GrantedLate map[string]uint64
}

func newCounts() Counts {
	return Counts{Preempted: map[string]uint64{}, Infeasible: map[string]uint64{}, GrantedLate: map[string]uint64{}}
}

// Counts returns a copy of the counts.
func (m *Manager) Counts() Counts {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := m.counts
	return Counts{Preempted: maps.Clone(c.Preempted), Infeasible: maps.Clone(c.Infeasible), GrantedLate: maps.Clone(c.GrantedLate)}
}
