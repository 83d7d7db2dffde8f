package memoryqos

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/go-logr/logr"
	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/backoff"
	"github.com/nodekit/nodekit/internal/podspec"
)

var retryBackOff = backoff.Policy{Initial: 250 * time.Millisecond, Max: 30 * time.Second}

const (
	// parallelUpdates bounds the load on the runtime, which may fork for each update.
	parallelUpdates = 4
	// updateTimeout keeps a hung container from stalling the updates of the others for long.
	updateTimeout = 30 * time.Second
)

// Run brings what an earlier agent left up to date, running containers included, and
// lowers the protection of the cgroups above the pods as they end. It retries what
// fails, and returns nil when ctx ends. It may be called once.
func (m *Manager) Run(ctx context.Context) error {
	if m.cgroups == nil {
		<-ctx.Done()
		return nil
	}
	var retryDelay time.Duration
	for {
		var retry <-chan time.Time
		if err := m.reconcile(ctx); err == nil {
			retryDelay = 0
		} else if ctx.Err() == nil {
			if retryDelay == 0 {
				logr.FromContextOrDiscard(ctx).Error(err, "Could not apply memory QoS, and will keep trying")
			}
			retryDelay = retryBackOff.Next(retryDelay)
			retry = time.After(retryDelay)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-m.wake:
		case <-retry:
		}
	}
}

func (m *Manager) reconcile(ctx context.Context) error {
	owned, err := m.ownedFiles()
	if err != nil {
		return err
	}
	if owned == (fileSet{}) {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.listed, m.released = true, nil // What runs is of no concern.
		return nil
	}
	if err := errors.Join(m.listInherited(ctx), m.writeAncestors(ctx), m.updateInherited(ctx)); err != nil {
		return err
	}
	return m.disownWhenUndone()
}

func (m *Manager) listInherited(ctx context.Context) error {
	if m.listed { // Only this goroutine sets it.
		return nil
	}
	live, err := m.opts.Containers.LiveContainers(ctx)
	if err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, c := range live {
		if m.released[c.PodUID] {
			continue
		}
		m.inherited[c.PodUID] = append(m.inherited[c.PodUID], c)
		if r := m.pods[c.PodUID]; r == nil || r.written == nil {
			m.unprepared.Insert(c.PodUID)
		}
	}
	m.listed, m.released = true, nil
	return nil
}

// updateInherited sees to each container whose values can be known.
func (m *Manager) updateInherited(ctx context.Context) error {
	m.mu.Lock()
	var containers []nodekit.LiveContainer
	for uid, live := range m.inherited {
		// The others' values depend on a spec that is still to come.
		if m.pods[uid] != nil || m.policy.isOff() {
			containers = append(containers, live...)
		}
	}
	m.mu.Unlock()
	var updates errgroup.Group
	updates.SetLimit(parallelUpdates)
	for _, c := range containers {
		updates.Go(func() error { return m.updateContainer(ctx, c) })
	}
	return updates.Wait()
}

func (m *Manager) updateContainer(ctx context.Context, c nodekit.LiveContainer) error {
	ctx, cancel := context.WithTimeout(ctx, updateTimeout)
	defer cancel()
	m.mu.Lock()
	defer m.mu.Unlock()
	// It goes round again if a resize came between, whose values it may have overwritten.
	var applied *nodekit.MemoryQoS
	for m.inherited[c.PodUID] != nil {
		r := m.pods[c.PodUID]
		var values nodekit.MemoryQoS
		var pod *v1.Pod
		if r != nil {
			pod = r.pod
			if spec, ok := podspec.Find(r.pod, c.Name); ok {
				values = m.policy.Container(r.pod, spec.Container)
			}
		}
		isNewPod := r != nil && !r.restored
		isCurrent := applied != nil && *applied == values
		if isNewPod || isCurrent {
			m.inherited[c.PodUID] = slices.DeleteFunc(m.inherited[c.PodUID], func(other nodekit.LiveContainer) bool { return other == c })
			if len(m.inherited[c.PodUID]) == 0 {
				delete(m.inherited, c.PodUID)
			}
			return nil
		}
		m.mu.Unlock()
		err := m.writeContainer(ctx, pod, c.ID, values)
		m.mu.Lock()
		if err != nil {
			return fmt.Errorf("updating container %s of pod %s: %w", c.Name, c.PodUID, err)
		}
		applied = &values
	}
	return nil
}

// writeAncestors writes those of the cgroups above the pods whose values have changed.
func (m *Manager) writeAncestors(ctx context.Context) error {
	m.writing.Lock()
	defer m.writing.Unlock()
	wanted := map[string]nodekit.MemoryQoS{m.cgroups.QOSPath(v1.PodQOSBestEffort): {}}
	if sum, complete := m.sum(); complete {
		wanted[m.cgroups.QOSPath(v1.PodQOSGuaranteed)], wanted[m.cgroups.QOSPath(v1.PodQOSBurstable)] = ancestors(sum)
	}
	for path, bytes := range m.opts.Reserved {
		if wanted[path] = (nodekit.MemoryQoS{}); m.policy.reserves() {
			wanted[path] = nodekit.MemoryQoS{Min: bytes}
		}
	}
	var errs []error
	for _, path := range slices.Sorted(maps.Keys(wanted)) {
		if old, ok := m.written[path]; ok && old == wanted[path] {
			continue
		}
		delete(m.written, path)
		_, reserved := m.opts.Reserved[path]
		if err := m.write(ctx, path, wanted[path], fileSet{min: true, low: !reserved}); err != nil {
			errs = append(errs, err)
		} else {
			m.written[path] = wanted[path]
		}
	}
	return errors.Join(errs...)
}

// sum adds up the pods' protection. It is incomplete while pods run whose specs are
// unknown, as when the API server is away. Writing it then would strip them of theirs.
func (m *Manager) sum() (sum nodekit.MemoryQoS, complete bool) {
	if !m.policy.reserves() {
		return nodekit.MemoryQoS{}, true
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for uid := range m.inherited {
		if m.pods[uid] == nil {
			return nodekit.MemoryQoS{}, false
		}
	}
	for _, r := range m.pods {
		sum = plus(sum, r.values)
	}
	return sum, m.listed
}
