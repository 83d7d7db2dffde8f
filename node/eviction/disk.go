package eviction

import (
	"context"
	"errors"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
)

const (
	// Storage limits are checked less often where that is costly: the pause is
	// walkPauseFactor times what the last check took, up to maxWalkPause.
	walkPauseFactor = 100
	maxWalkPause    = time.Minute
	// containerd measures writable layers every ten seconds. Pods are measured every
	// layerPoll until it has, for at most layerTimeout.
	layerTimeout = 12 * time.Second
	layerPoll    = time.Second
	// blindTimeout is how long a shortage may last before pods are ranked without their layers.
	blindTimeout = 2 * time.Minute
)

// diskShortage is a threshold that calls for action, with the figures behind it.
type diskShortage struct {
	Threshold
	disks
}

func (s *diskShortage) reading() reading { return s.readings()[s.Signal] }

// watchDisk looks after the filesystems and the pods' storage limits.
func (m *Manager) watchDisk(ctx context.Context) {
	var nextWalk, shortSince time.Time
	for ; ctx.Err() == nil; m.disk.sleep(ctx, m.opts.Interval) {
		mark := m.mark()
		s := m.checkDisks(ctx)
		now := time.Now()
		walkIsDue := s != nil || !now.Before(nextWalk)
		if walkIsDue && !m.opts.IgnoreStorageLimits {
			m.enforceLimits(ctx)
			nextWalk = now.Add(min(walkPauseFactor*time.Since(now), maxWalkPause))
		}
		if shortSince.IsZero() {
			shortSince = now
		}
		if s == nil || m.relieveDisk(ctx, s, shortSince, mark) {
			shortSince = time.Time{}
			m.disk.postponed = false
		}
	}
}

// checkDisks returns nil if no threshold calls for action.
func (m *Manager) checkDisks(ctx context.Context) *diskShortage {
	if len(m.disk.alarms) == 0 {
		return nil
	}
	node, err := m.stats.NodeStorage(ctx)
	m.disk.report(ctx, err, "Can't measure all filesystems for eviction")
	filesystems := disks{node: node.Fs}
	if runtime := node.Runtime; runtime != nil {
		filesystems.images = runtime.ImageFs
		filesystems.layers = runtime.ContainerFs
	}
	due := m.judge(ctx, m.disk, filesystems.readings())
	if due == nil {
		return nil
	}
	return &diskShortage{*due, filesystems}
}

// relieveDisk reclaims space, and evicts a pod if that is not enough. It reports
// whether the shortage is over.
func (m *Manager) relieveDisk(ctx context.Context, s *diskShortage, since time.Time, mark uint64) (over bool) {
	if !m.mayEvict(s.urgency(), mark) {
		return false
	}
	m.announce(&s.Threshold)
	if s = m.reclaim(ctx, s); s == nil {
		return true
	}

	candidates := m.weighStorage(ctx, s)
	deadline := time.Now().Add(layerTimeout)
	for anyMeasuredBefore(candidates, since) && time.Now().Before(deadline) {
		if background.Sleep(ctx, layerPoll) != nil {
			return false
		}
		candidates = m.weighStorage(ctx, s)
	}
	// A runtime that is away hides the culprit's files, and could stop no pod anyway.
	if slices.ContainsFunc(candidates, candidate.lacksLayers) && time.Since(since) < blindTimeout {
		return false
	}

	// Before a pod pays that may not be to blame, the others lose their crashed containers.
	var victim types.UID
	if len(candidates) > 0 {
		victim = candidates[0].pod.UID
	}
	removed := m.removeContainers(ctx, DeadContainers.RemoveExitedContainers, m.podsExcept(victim))
	if removed > 0 {
		s = m.awaitFreeing(ctx)
	} else {
		s = m.checkDisks(ctx)
	}
	if s == nil {
		return true
	}
	if !m.disk.postpone(removed > 0 || m.isAdopting()) {
		m.evictFirst(ctx, s.Threshold, s.reading(), mark, candidates)
	}
	return false
}

// weighStorage returns the pods that could be evicted, in the order that they would be.
func (m *Manager) weighStorage(ctx context.Context, s *diskShortage) []candidate {
	return m.rank(s.Threshold, func(pod *v1.Pod) candidate {
		stats, err := m.stats.PodStorage(ctx, pod)
		logUnmeasured(ctx, pod, err)
		counts := s.behind(s.Signal)
		c := weigh(pod, stats, s.Signal.resource(), counts)
		if counts.layers && errors.Is(err, nodekit.ErrRuntimeUnavailable) {
			c.layersAt = new(time.Time)
		}
		return c
	})
}

// lacksLayers reports whether the pod's layers count, and the runtime could not be asked for them.
func (c candidate) lacksLayers() bool { return c.layersAt != nil && c.layersAt.IsZero() }

func anyMeasuredBefore(candidates []candidate, t time.Time) bool {
	return slices.ContainsFunc(candidates, func(c candidate) bool { return c.layersAt != nil && c.layersAt.Before(t) })
}

// enforceLimits evicts every pod that exceeds a storage limit.
func (m *Manager) enforceLimits(ctx context.Context) {
	breach := func(pod *v1.Pod) (kind, message string) {
		stats, err := m.stats.PodStorage(ctx, pod)
		logUnmeasured(ctx, pod, err)
		return breachedLimit(pod, stats)
	}
	for _, pod := range m.evictable(diskUrgency, hasStorageLimit) {
		kind, message := breach(pod)
		// A container's earlier instances must not cost the present one its life.
		if kind != "" && m.removeContainers(ctx, DeadContainers.RemoveFinishedContainers, []types.UID{pod.UID}) > 0 {
			kind, message = breach(pod)
		}
		if ctx.Err() != nil {
			return
		}
		if kind != "" {
			m.evict(ctx, pod, diskUrgency, kind, nodekit.Termination{Reason: evictedReason, Message: message, Grace: hardGrace})
		}
	}
}
