package eviction

import (
	"context"
	"errors"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/internal/background"
)

const (
	// removalTimeout keeps one pod whose runtime hangs from holding up an eviction.
	removalTimeout = 15 * time.Second
	// A runtime may free a container's files only after it has reported its removal.
	// The disk is measured every freeingPoll for freeingTimeout.
	freeingTimeout = 5 * time.Second
	freeingPoll    = 250 * time.Millisecond
)

// DeadContainers removes a pod's exited containers with their logs, and says how
// many. The pod's status stays as it is. A *lifecycle.Control is one.
type DeadContainers interface {
	// RemoveFinishedContainers spares those that are waiting for a restart.
	RemoveFinishedContainers(ctx context.Context, uid types.UID) (removed int, err error)
	// RemoveExitedContainers spares none.
	RemoveExitedContainers(ctx context.Context, uid types.UID) (removed int, err error)
}

// removal is a method of DeadContainers.
type removal func(DeadContainers, context.Context, types.UID) (int, error)

// reclaim frees what no pod needs, and returns the shortage that is left, or nil.
// Images cost a pull, so they stay if the containers were enough.
func (m *Manager) reclaim(ctx context.Context, s *diskShortage) *diskShortage {
	if m.removeContainers(ctx, DeadContainers.RemoveFinishedContainers, m.podsExcept("")) > 0 {
		if s = m.awaitFreeing(ctx); s == nil {
			return nil
		}
	}
	if m.opts.RemoveImages != nil && s.behind(s.Signal).images {
		_, err := m.opts.RemoveImages(ctx)
		m.disk.report(ctx, err, "Can't remove unused images")
	}
	return m.checkDisks(ctx)
}

func (m *Manager) podsExcept(spared types.UID) []types.UID {
	var uids []types.UID
	for snapshot := range m.pods.All() {
		if snapshot.Pod.UID != spared && snapshot.Status != nil {
			uids = append(uids, snapshot.Pod.UID)
		}
	}
	return uids
}

// removeContainers returns how many containers of the pods it has removed.
func (m *Manager) removeContainers(ctx context.Context, remove removal, uids []types.UID) int {
	if m.opts.Containers == nil {
		return 0
	}
	removeCtx, cancel := context.WithTimeout(ctx, removalTimeout)
	defer cancel()
	counts := make([]int, len(uids))
	errs := make([]error, len(uids))
	var all sync.WaitGroup
	for i, uid := range uids {
		all.Go(func() { counts[i], errs[i] = remove(m.opts.Containers, removeCtx, uid) })
	}
	all.Wait()
	m.disk.report(ctx, errors.Join(errs...), "Can't remove all dead containers")
	total := 0
	for _, count := range counts {
		total += count
	}
	return total
}

// awaitFreeing returns nil as soon as the shortage is over, or else what is left of it.
func (m *Manager) awaitFreeing(ctx context.Context) *diskShortage {
	deadline := time.Now().Add(freeingTimeout)
	for {
		s := m.checkDisks(ctx)
		if s == nil || !time.Now().Before(deadline) || background.Sleep(ctx, freeingPoll) != nil {
			return s
		}
	}
}
