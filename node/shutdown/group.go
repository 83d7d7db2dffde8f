package shutdown

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
)

// The priorities of the classes system-cluster-critical and system-node-critical.
const (
	// CriticalPriority is where critical pods begin.
	CriticalPriority     = 2_000_000_000
	nodeCriticalPriority = CriticalPriority + 1000
)

// maxWrapUp is the most of a period that is kept for volumes and statuses.
const maxWrapUp = 3 * time.Second

// A Group is the pods from one priority up to that of the next group. The lowest group
// also takes the pods below it.
type Group struct {
	Priority int32
	// Period is the most time that the group adds to a shutdown.
	Period time.Duration
}

// grace is how long the group's containers may take to stop.
func (g Group) grace() time.Duration { return g.Period - min(g.Period/2, maxWrapUp) }

// schedule has at least one group, in order of priority.
type schedule []Group

func newSchedule(groups []Group) (schedule, error) {
	if len(groups) == 0 {
		return schedule{{0, 20 * time.Second}, {CriticalPriority, 10 * time.Second}}, nil
	}
	sorted := slices.SortedFunc(slices.Values(groups), func(a, b Group) int { return cmp.Compare(a.Priority, b.Priority) })
	for i, g := range sorted {
		if g.Period < 0 {
			return nil, fmt.Errorf("the period of priority %d is negative", g.Priority)
		}
		if i > 0 && g.Priority == sorted[i-1].Priority {
			return nil, fmt.Errorf("two groups have priority %d", g.Priority)
		}
	}
	return sorted, nil
}

func (s schedule) total() (total time.Duration) {
	for _, g := range s {
		total += g.Period
	}
	return total
}

// within shortens all periods by one factor, if they don't fit into the limit.
func (s schedule) within(limit time.Duration) schedule {
	total := s.total()
	if total == 0 || total <= limit {
		return s
	}
	factor := float64(max(limit, 0)) / float64(total)
	fitted := slices.Clone(s)
	for i := range fitted {
		fitted[i].Period = time.Duration(float64(s[i].Period) * factor)
	}
	return fitted
}

// turnOf returns the index of the pod's group.
func (s schedule) turnOf(pod *v1.Pod) int {
	priority := priorityOf(pod)
	for i, g := range slices.Backward(s) {
		if g.Priority <= priority {
			return i
		}
	}
	return 0
}

func priorityOf(pod *v1.Pod) int32 {
	if pod.Spec.Priority != nil {
		return *pod.Spec.Priority
	}
	// Only an API server turns the name into a number, so a static pod may lack that.
	switch pod.Spec.PriorityClassName {
	case "system-node-critical":
		return nodeCriticalPriority
	case "system-cluster-critical":
		return CriticalPriority
	default:
		return 0
	}
}
