package cgroup

import (
	"errors"
	"io/fs"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// burstableClass has the CPU requests, in millicores, from which the class gets its shares.
type burstableClass struct {
	mu       sync.Mutex
	requests map[types.UID]int64
	sum      int64
	// written is the weight that the kernel has, or zero if that is unknown.
	written int64
}

// set reports whether the pod was counted before.
func (b *burstableClass) set(uid types.UID, request int64) (counted bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	before, counted := b.requests[uid]
	request = min(request, maxShares) // More earns no share, and could overflow the sum.
	b.sum += request - before
	if b.requests[uid] = request; request == 0 {
		delete(b.requests, uid)
	}
	return counted
}

func (m *Manager) count(pod *v1.Pod) {
	if !m.opts.ContainersOnly && nodekit.QOSClass(pod) == v1.PodQOSBurstable {
		m.burstable.set(pod.UID, milli(podspec.PodRequests(pod)[v1.ResourceCPU]))
	}
}

// shareWith brings the shares of a pod's class up to date with the pod.
func (m *Manager) shareWith(pod *v1.Pod) error {
	if nodekit.QOSClass(pod) != v1.PodQOSBurstable {
		return nil
	}
	m.count(pod)
	return m.shareBurstable()
}

// inheritBurstable counts the pods that have a cgroup by its weight. They must keep their
// shares until they are restored or released, which may wait long for the API server.
func (m *Manager) inheritBurstable() error {
	uids, err := m.podsIn(v1.PodQOSBurstable)
	if err != nil {
		return err
	}
	if len(uids) == 0 {
		return m.shareBurstable()
	}
	for _, uid := range uids {
		cpu, err := m.kernel.cpu(m.names.pod(v1.PodQOSBurstable, uid))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return err
		}
		shares := cpu.weight
		if m.host.v2 {
			shares = sharesOfWeight(cpu.weight)
		}
		m.burstable.set(uid, divideUp(shares*1000, 1024))
	}
	return nil
}

// shareBurstable gives the class the shares of the pods that are counted.
func (m *Manager) shareBurstable() error {
	b := &m.burstable
	b.mu.Lock()
	defer b.mu.Unlock()
	shares := sharesOf(b.sum)
	if m.weight(shares) == b.written {
		return nil
	}
	b.written = 0
	if err := m.kernel.set(m.QOSPath(v1.PodQOSBurstable), controls{shares: shares}); err != nil {
		return err
	}
	b.written = m.weight(shares)
	return nil
}
