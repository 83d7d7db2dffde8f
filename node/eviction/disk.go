package eviction

import (
	"context"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
)

const (
	// Storage limits are checked less often where that is costly: the pause is
	// walkPauseFactor times what the last check took, up to maxWalkPause.
	walkPauseFactor = 100
	maxWalkPause    = time.Minute
	// A runtime may free a container's files only after it has reported its removal.
	// The disk is measured every freeingPoll for freeingPatience.
	freeingPatience = 5 * time.Second
	freeingPoll     = 250 * time.Millisecond
)

// watchDisk looks after the filesystems and the pods' storage limits.
func (m *Manager) watchDisk(ctx context.Context) {
	var nextWalk time.Time
	for ; ctx.Err() == nil; m.disk.sleep(ctx, m.opts.Interval) {
		mark := m.mark()
		due, filesystems := m.checkDisks(ctx)
		if start := time.Now(); !m.opts.IgnoreStorageLimits && (due != nil || !start.Before(nextWalk)) {
			m.enforceLimits(ctx)
			nextWalk = start.Add(min(walkPauseFactor*time.Since(start), maxWalkPause))
		}
		if due == nil {
			m.disk.hesitated = false
			continue
		}
		if !m.mayEvict(due.urgency(), mark) {
			continue
		}
		m.announce(due)
		ending := m.hasEndingPod() // It may be over by the end of reclaim, which has missed it.
		if due, filesystems = m.reclaim(ctx, due, filesystems); due == nil {
			m.disk.hesitated = false
			continue
		}
		if m.disk.hesitate(ending || m.hasEndingPod() || m.isAdopting()) {
			continue
		}
		m.relieve(ctx, *due, filesystems.readings()[due.Signal], mark, func(pod *v1.Pod) candidate {
			stats, err := m.stats.PodStorage(ctx, pod)
			logUnmeasured(ctx, pod, err)
			return weigh(pod, stats, due.Signal.resource(), filesystems.behind(due.Signal))
		})
	}
}

func (m *Manager) checkDisks(ctx context.Context) (*Threshold, disks) {
	if len(m.disk.alarms) == 0 {
		return nil, disks{}
	}
	node, err := m.stats.NodeStorage(ctx)
	m.disk.report(ctx, err, "Can't measure all filesystems for eviction")
	filesystems := disks{node: node.Fs}
	if runtime := node.Runtime; runtime != nil {
		filesystems.images, filesystems.layers = runtime.ImageFs, runtime.ContainerFs
	}
	return m.judge(ctx, m.disk, filesystems.readings()), filesystems
}

// reclaim frees what no pod needs, and returns what checkDisks says afterwards.
// Images cost a pull, so they stay if the containers were enough.
func (m *Manager) reclaim(ctx context.Context, due *Threshold, filesystems disks) (*Threshold, disks) {
	if m.opts.RemoveContainers != nil {
		removed, err := m.opts.RemoveContainers(ctx)
		m.disk.report(ctx, err, "Can't remove the containers of ended pods")
		for deadline := time.Now().Add(freeingPatience); removed > 0 && ctx.Err() == nil && time.Now().Before(deadline); {
			if due, filesystems = m.checkDisks(ctx); due == nil {
				return nil, filesystems
			}
			select { // Not sleep, which would use up a wake-up.
			case <-ctx.Done():
			case <-time.After(freeingPoll):
			}
		}
	}
	if m.opts.RemoveImages != nil && filesystems.behind(due.Signal).images {
		_, err := m.opts.RemoveImages(ctx)
		m.disk.report(ctx, err, "Can't remove unused images")
	}
	return m.checkDisks(ctx)
}

// enforceLimits evicts every pod that exceeds a storage limit.
func (m *Manager) enforceLimits(ctx context.Context) {
	for _, pod := range m.evictable(diskUrgency, hasStorageLimit) {
		stats, err := m.stats.PodStorage(ctx, pod)
		if ctx.Err() != nil {
			return
		}
		logUnmeasured(ctx, pod, err)
		if kind, message := breachedLimit(pod, stats); kind != "" {
			m.evict(ctx, pod, diskUrgency, kind, nodekit.Termination{Reason: evictedReason, Message: message, Grace: hardGrace})
		}
	}
}
