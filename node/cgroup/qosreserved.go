package cgroup

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/podspec"
)

// memoryReserve has the requests by which [Options.QOSReservedMemory] limits the lower classes.
type memoryReserve struct {
	// allocatable is the node's memory, less its reservations.
	allocatable int64
	// unmet tells Run of a limit that the kernel has refused.
	unmet chan struct{}

	mu       sync.Mutex
	requests map[types.UID]classRequest
	// written has the limits that are in force.
	written map[v1.PodQOSClass]int64
}

type classRequest struct {
	class  v1.PodQOSClass
	memory int64
}

func classRequestOf(pod *v1.Pod) classRequest {
	return classRequest{nodekit.QOSClass(pod), amount(podspec.PodRequests(pod)[v1.ResourceMemory])}
}

func (m *Manager) reservesMemory() bool {
	return m.opts.QOSReservedMemory > 0 && !m.opts.ContainersOnly
}

// reserveMemoryFor keeps the lower classes from a part of what the pod requests.
func (m *Manager) reserveMemoryFor(pod *v1.Pod) {
	if m.reservesMemory() {
		m.changeReserve(func() { m.reserve.requests[pod.UID] = classRequestOf(pod) })
	}
}

// restoreReserve only counts the pod: limits from a part of the pods would be too high.
func (m *Manager) restoreReserve(pod *v1.Pod) {
	if m.reservesMemory() {
		m.reserve.mu.Lock()
		defer m.reserve.mu.Unlock()
		m.reserve.requests[pod.UID] = classRequestOf(pod)
	}
}

// liftClassLimits removes those that an earlier agent has set, if this one reserves nothing.
func (m *Manager) liftClassLimits() error {
	if m.reservesMemory() {
		return nil
	}
	for _, class := range []v1.PodQOSClass{v1.PodQOSBurstable, v1.PodQOSBestEffort} {
		limit, err := m.kernel.memoryLimit(m.QOSPath(class))
		if err == nil && limit > 0 {
			err = m.kernel.set(m.QOSPath(class), controls{memory: unlimited})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (m *Manager) unreserveMemory(uid types.UID) {
	if m.reservesMemory() {
		m.changeReserve(func() { delete(m.reserve.requests, uid) })
	}
}

// changeReserve leaves a failure to Run, since other pods' usage must not hold up this one.
func (m *Manager) changeReserve(change func()) {
	m.reserve.mu.Lock()
	defer m.reserve.mu.Unlock()
	change()
	if m.limitClassesLocked() != nil {
		background.Notify(m.reserve.unmet)
	}
}

// limitClasses reports whether the classes have their limits.
func (m *Manager) limitClasses(ctx context.Context) bool {
	m.reserve.mu.Lock()
	defer m.reserve.mu.Unlock()
	err := m.limitClassesLocked()
	if err != nil {
		logr.FromContextOrDiscard(ctx).Error(err, "Memory is not yet reserved as qosReserved asks", "retryIn", limitRetryInterval)
	}
	return err == nil
}

func (m *Manager) limitClassesLocked() error {
	requested := map[v1.PodQOSClass]int64{}
	for _, r := range m.reserve.requests {
		requested[r.class] = min(requested[r.class]+r.memory, maxAmount)
	}
	reserved := func(class v1.PodQOSClass) int64 { return scale(requested[class], int64(m.opts.QOSReservedMemory), 100) }
	burstable := m.reserve.allocatable - reserved(v1.PodQOSGuaranteed)
	bestEffort := burstable - reserved(v1.PodQOSBurstable)
	return errors.Join(m.limitClass(v1.PodQOSBurstable, burstable), m.limitClass(v1.PodQOSBestEffort, bestEffort))
}

func (m *Manager) limitClass(class v1.PodQOSClass, limit int64) error {
	limit = max(limit, m.host.pageSize)
	if m.reserve.written[class] == limit {
		return nil
	}
	delete(m.reserve.written, class)
	path := m.QOSPath(class)
	err := m.kernel.set(path, controls{memory: limit})
	if err == nil {
		m.reserve.written[class] = limit
		return nil
	}
	// Cgroup v1 takes no limit below what it can't reclaim. The class must at least grow no further.
	if usage, usageErr := m.kernel.memoryUsage(path); usageErr == nil && usage > limit {
		err = errors.Join(err, m.kernel.set(path, controls{memory: usage}))
	}
	return fmt.Errorf("limiting the memory of %s pods: %w", class, err)
}
