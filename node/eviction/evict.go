package eviction

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/event"
	"github.com/nodekit/nodekit/internal/podstatus"
)

const (
	evictedReason = "Evicted"
	hardGrace     = time.Second
	// cleanupTimeout is how long a pod that won't go can hold up the next eviction.
	cleanupTimeout = 30 * time.Second
)

// evictable returns the pods, with the node's own status, on which an eviction of
// that urgency would have an effect. A nil filter lets all of them through.
func (m *Manager) evictable(u urgency, filter func(*v1.Pod) bool) []*v1.Pod {
	m.mu.Lock()
	defer m.mu.Unlock()
	var pods []*v1.Pod
	evicted := map[types.UID]urgency{}
	for snapshot := range m.pods.All() {
		earlier := m.evicted[snapshot.Pod.UID]
		if earlier > 0 {
			evicted[snapshot.Pod.UID] = earlier
		}
		active := snapshot.Status != nil && !podstatus.Terminal(snapshot.Status)
		if active && earlier < u && !nodekit.IsCritical(snapshot.Pod) && (filter == nil || filter(snapshot.Pod)) {
			pod := *snapshot.Pod
			pod.Status = *snapshot.Status
			pods = append(pods, &pod)
		}
	}
	m.evicted = evicted // without the pods that have gone
	return pods
}

// isAdopting reports whether a pod that an earlier agent ran has no status from this one yet.
func (m *Manager) isAdopting() bool {
	for s := range m.pods.All() {
		if s.Status == nil && s.Pod.Status.StartTime != nil && !podstatus.Terminal(&s.Pod.Status) && !nodekit.IsCritical(s.Pod) {
			return true
		}
	}
	return false
}

// mark returns a value that changes whenever an eviction is over. Figures that were
// read before then may still count that pod, and must not cost another its life.
func (m *Manager) mark() uint64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.finished
}

// mayEvict reports whether figures read since the mark are grounds for an eviction.
// If not, the monitors have been or will be woken.
func (m *Manager) mayEvict(u urgency, mark uint64) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.finished == mark && slices.Max(m.awaited[u:]) == 0
}

// rank returns the pods that a threshold could evict, the one most to blame first.
func (m *Manager) rank(t Threshold, measure func(*v1.Pod) candidate) []candidate {
	var candidates []candidate
	for _, pod := range m.evictable(t.urgency(), nil) {
		candidates = append(candidates, measure(pod))
	}
	slices.SortStableFunc(candidates, evictionOrder(t.Signal.resource()))
	return candidates
}

// evictFirst evicts the first of the ranked candidates.
func (m *Manager) evictFirst(ctx context.Context, t Threshold, r reading, mark uint64, candidates []candidate) {
	signal := t.Signal
	if len(candidates) == 0 {
		logr.FromContextOrDiscard(ctx).Info("The node is short of a resource, and has no pod to evict", "signal", signal)
		return
	}
	if ctx.Err() != nil || !m.mayEvict(t.urgency(), mark) {
		return
	}
	victim := candidates[0]
	message := fmt.Sprintf("The node was low on resource: %s. Threshold quantity: %s, available: %s.",
		signal.resource(), signal.format(t.Level.Of(r.capacity)), signal.format(r.available))
	if victim.measured {
		message += fmt.Sprintf(" The pod was using %s, and its request is %s.", signal.format(victim.used), signal.format(victim.request))
	}
	grace := hardGrace
	if t.GracePeriod > 0 {
		grace = softGrace(victim.pod, m.opts.MaxPodGracePeriod)
	}
	m.statsAge.WithLabelValues(string(signal)).Observe(time.Since(m.monitorOf(signal).readAt).Seconds())
	m.evict(ctx, victim.pod, t.urgency(), string(signal), nodekit.Termination{Reason: evictedReason, Message: message, Grace: grace, Disruption: true})
}

func softGrace(pod *v1.Pod, limit time.Duration) time.Duration {
	own := ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, v1.DefaultTerminationGracePeriodSeconds)
	grace := time.Duration(min(own, math.MaxInt32)) * time.Second
	if limit >= 0 {
		grace = min(grace, limit)
	}
	return max(grace, hardGrace)
}

// evict ends a pod in the background, and wakes the monitors when that is over.
func (m *Manager) evict(ctx context.Context, pod *v1.Pod, u urgency, cause string, t nodekit.Termination) {
	log := logr.FromContextOrDiscard(ctx).WithValues("pod", types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name})
	log.Info("Evicting a pod", "cause", cause, "grace", t.Grace, "message", t.Message)
	m.mu.Lock()
	earlier := m.evicted[pod.UID]
	m.evicted[pod.UID] = max(earlier, u)
	m.awaited[u]++
	m.mu.Unlock()
	if earlier == 0 {
		m.evictions.WithLabelValues(cause).Inc()
		event.Pod(m.opts.Recorder, pod).Warningf(evictedReason, "%s", t.Message)
	}
	m.running.Go(func() {
		waitCtx, cancel := context.WithTimeout(ctx, t.Grace+cleanupTimeout)
		defer cancel()
		if err := m.ender.EndPod(waitCtx, pod.UID, t); err != nil && ctx.Err() == nil {
			log.Error(err, "An evicted pod is not yet cleaned up; no longer waiting for it")
		}
		m.mu.Lock()
		m.awaited[u]--
		m.finished++
		m.mu.Unlock()
		m.kernel.wake()
		m.disk.wake()
	})
}
