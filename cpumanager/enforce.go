package cpumanager

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/utils/cpuset"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

const (
	noQuota time.Duration = -1
	// minQuota is the least that the kernel accepts.
	minQuota = time.Millisecond
	// spareInstances may be tracked, beyond twice those last listed, before a new list
	// weeds out the ones that have exited.
	spareInstances = 100
	// parallelUpdates bounds the load on the runtime, which may fork for each update.
	parallelUpdates = 8
	// updateTimeout keeps a hung container from stalling the updates of the others for long.
	updateTimeout = 30 * time.Second
)

// target is what a container should have. A zero quota is left as it is.
type target struct {
	cpus      cpuset.CPUSet
	quota     time.Duration
	exclusive bool
	// revision is one of the ledger at which it was due those CPUs.
	revision uint64
}

// instance is what is known of a live container's cgroup. Manager.mu guards it.
type instance struct {
	nodekit.LiveContainer
	// updating is held during an update, so that an older can't overtake a newer.
	updating chan struct{}
	// applied is what it has. It is nil if that is uncertain.
	applied *target
	// reach has every CPU that it may be running on.
	reach cpuset.CPUSet
}

func (c *instance) settle(t target) { c.applied, c.reach = &t, t.cpus }

// has compares the sets once for each revision, since every pass asks it of every container.
func (c *instance) has(t target) bool {
	if c.applied == nil {
		return false
	}
	if c.applied.revision != t.revision && !same(c.applied.cpus, t.cpus) {
		return false
	}
	c.applied.revision = t.revision
	return t.quota == 0 || t.quota == c.applied.quota
}

// track needs m.mu.
func (m *Manager) track(live nodekit.LiveContainer) *instance {
	if m.instances[live.ID] == nil {
		m.instances[live.ID] = &instance{LiveContainer: live, updating: make(chan struct{}, 1), reach: m.ledger.topology.online}
	}
	return m.instances[live.ID]
}

// target needs m.mu.
func (m *Manager) target(c *instance) target {
	l := &m.ledger
	if own := l.exclusive(c.PodUID, c.Name); !own.IsEmpty() {
		return target{cpus: own, quota: noQuota, exclusive: true, revision: l.revision}
	}
	t := target{cpus: l.shared, revision: l.revision}
	if !l.confines() {
		t.cpus = l.topology.online // An update can't unset a CPU set.
	}
	a := l.pods[c.PodUID]
	switch {
	case a == nil:
	case a.pod == nil:
		t.quota = m.quota(1000 * int64(a.revoked[c.Name].Size()))
	case a.demoted[c.Name] || !a.revoked[c.Name].IsEmpty():
		if spec, ok := podspec.Find(a.pod, c.Name); ok {
			limits := podspec.Limits(a.pod, spec.Container)
			t.quota = m.quota(limits.Cpu().MilliValue())
		}
	}
	return t
}

// quota is 0 if there is no limit, or limits are not enforced.
func (m *Manager) quota(milliCPU int64) time.Duration {
	if milliCPU == 0 || m.opts.QuotaPeriod == 0 {
		return 0
	}
	return max(time.Duration(milliCPU)*m.opts.QuotaPeriod/1000, minQuota)
}

// enforce updates one container until it has its target.
func (m *Manager) enforce(ctx context.Context, c *instance) error {
	ctx, cancel := context.WithTimeout(ctx, updateTimeout)
	defer cancel()
	select {
	case c.updating <- struct{}{}:
		defer func() { <-c.updating }()
	case <-ctx.Done():
		return fmt.Errorf("waiting for an update of container %s of pod %s: %w", c.Name, c.PodUID, ctx.Err())
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for t := m.target(c); !c.has(t) && m.instances[c.ID] == c; t = m.target(c) {
		// Only the file tells the next agent that this container has lost its quota.
		if t.exclusive {
			if err := m.save(); err != nil {
				return err
			}
		}
		c.applied, c.reach = nil, c.reach.Union(t.cpus)
		values := nodekit.CgroupValues{CPUs: t.cpus, CPUQuota: t.quota}
		if t.quota > 0 {
			values.CPUPeriod = m.opts.QuotaPeriod
		}
		m.mu.Unlock()
		err := m.containers.UpdateContainer(ctx, c.ID, values)
		m.mu.Lock()
		if err != nil {
			return fmt.Errorf("moving container %s of pod %s to CPUs %s: %w", c.Name, c.PodUID, t.cpus, err)
		}
		c.settle(t)
	}
	return nil
}

// enforceEach updates the containers that pick chooses, which is called with m.mu held.
func (m *Manager) enforceEach(ctx context.Context, pick func(*instance, target) bool) error {
	chosen := m.filter(pick)
	errs := make([]error, len(chosen))
	slots := make(chan struct{}, parallelUpdates)
	var updates sync.WaitGroup
	for i, c := range chosen {
		slots <- struct{}{}
		updates.Go(func() {
			errs[i] = m.enforce(ctx, c)
			<-slots
		})
	}
	updates.Wait()
	// When the runtime is away they all fail alike.
	if errs = slices.DeleteFunc(errs, func(err error) bool { return err == nil }); len(errs) > 1 {
		return fmt.Errorf("%w (and %d more)", errs[0], len(errs)-1)
	}
	return errors.Join(errs...)
}

func (m *Manager) filter(pick func(*instance, target) bool) []*instance {
	m.mu.Lock()
	defer m.mu.Unlock()
	var chosen []*instance
	for _, c := range m.instances {
		if pick(c, m.target(c)) {
			chosen = append(chosen, c)
		}
	}
	return chosen
}

// enforceAll gives every container its target. If all have it, the runtime is seldom called.
func (m *Manager) enforceAll(ctx context.Context) error {
	outdated := m.filter(func(c *instance, t target) bool { return !c.has(t) })
	m.mu.Lock()
	crowded := len(m.instances) > 2*m.lastLive+spareInstances
	m.mu.Unlock()
	// Listing also spares the updates of containers that have exited.
	listErr := m.list(ctx, len(outdated) > 0 || crowded)
	// Those that share make room before the owners move in.
	return errors.Join(listErr,
		m.enforceEach(ctx, func(c *instance, t target) bool { return !c.has(t) && !t.exclusive }),
		m.enforceEach(ctx, func(c *instance, t target) bool { return !c.has(t) && t.exclusive }))
}

// clearFor moves other containers off the CPUs that one has to itself, if any.
func (m *Manager) clearFor(ctx context.Context, own cpuset.CPUSet) error {
	if own.IsEmpty() {
		return nil
	}
	if err := m.list(ctx, false); err != nil {
		return err
	}
	return m.enforceEach(ctx, func(c *instance, t target) bool { return !c.has(t) && overlap(c.reach, own) })
}

// list learns from the runtime which containers are live. Once is enough to miss
// none, because later ones pass through BeforeContainerStart.
func (m *Manager) list(ctx context.Context, again bool) error {
	m.mu.Lock()
	if m.listed && !again {
		m.mu.Unlock()
		return nil
	}
	gone := maps.Clone(m.instances)
	m.mu.Unlock()

	live, err := m.containers.LiveContainers(ctx)

	m.mu.Lock()
	defer m.mu.Unlock()
	for _, c := range live {
		m.track(c)
		delete(gone, c.ID)
	}
	if err != nil {
		return err
	}
	for id := range gone {
		delete(m.instances, id)
	}
	m.listed, m.lastLive = true, len(live)
	return nil
}
