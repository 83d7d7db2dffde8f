package cpumanager

import (
	"context"
	"maps"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

var _ interface {
	nodekit.Hook
	nodekit.Admitter
	nodekit.Restorer
	nodekit.PodUpdater
	nodekit.CgroupConfigurer
	nodekit.BeforeStarter
	nodekit.Releaser
	nodekit.LeftoverLister
} = (*Manager)(nil)

// HookName implements [nodekit.Hook].
func (*Manager) HookName() string { return "cpumanager" }

// AdmitPod assigns and saves all of a pod's exclusive CPUs, or none. A refusal says
// what was asked for and what was free. While pods from before a restart run on CPUs
// of their own and may turn out to be unwanted, the pod is made to wait instead.
func (m *Manager) AdmitPod(ctx context.Context, args nodekit.AdmitArgs) error {
	log, pod, l := logr.FromContextOrDiscard(ctx), args.Pod, &m.ledger
	if err := m.reclaimFromDeadPods(ctx, pod); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.catchUp(log, pod); err != nil {
		return err
	}
	assigned, err := l.proposeNew(pod)
	if err != nil {
		return err
	}
	a := l.account(pod.UID)
	if previous := a.assigned; l.assign(a, assigned) {
		if err := m.save(); err != nil {
			l.assign(a, previous)
			return err
		}
		m.countPinned(assigned)
		log.V(2).Info("Assigned exclusive CPUs", "cpus", assigned.all())
		m.wakeRun()
	}
	a.pod, a.opened = pod, l.revision
	clear(a.revoked)
	return nil
}

// RestorePod lets a running pod keep the CPUs that the state file gives it. If it
// lacks some, it gets others, or else shares until there are enough.
func (m *Manager) RestorePod(ctx context.Context, args nodekit.RestoreArgs) {
	log := logr.FromContextOrDiscard(ctx)
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.load(log) != nil {
		return // Run reports it.
	}
	a := m.ledger.account(args.Pod.UID)
	a.pod = args.Pod
	if m.mend(log, a) {
		m.wakeRun()
	}
	a.opened = m.ledger.revision
}

// UpdatePod follows a resize. Containers whose demand is unchanged stay where they are.
func (m *Manager) UpdatePod(ctx context.Context, args nodekit.PodArgs) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if a := m.ledger.pods[args.Pod.UID]; a != nil && a.pod != nil {
		a.pod = args.Pod
		if m.mend(logr.FromContextOrDiscard(ctx), a) {
			m.wakeRun()
		}
	}
	return nil
}

// ConfigureCgroup sets a container's CPUs, and lifts its quota if they are its own.
// So the manager must come after the hook that sets quotas.
func (m *Manager) ConfigureCgroup(ctx context.Context, args nodekit.CgroupArgs) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.load(logr.FromContextOrDiscard(ctx)); err != nil || !m.ledger.confines() {
		return err
	}
	args.Values.CPUs = m.ledger.shared
	if own := m.ledger.exclusive(args.Pod.UID, args.Container.Name); !own.IsEmpty() {
		args.Values.CPUs, args.Values.CPUQuota = own, noQuota
	}
	return nil
}

// BeforeContainerStart moves every other container off the CPUs that this one has to
// itself, and corrects its own set if that has changed since it was created.
func (m *Manager) BeforeContainerStart(ctx context.Context, args nodekit.StartArgs) error {
	m.mu.Lock()
	if !m.ledger.confines() {
		m.mu.Unlock()
		return nil
	}
	starting := m.track(nodekit.LiveContainer{PodUID: args.Pod.UID, Name: args.Container.Name, ID: args.ID})
	if a := m.ledger.pods[args.Pod.UID]; a != nil && a.pod != nil && a.opened == m.ledger.revision {
		starting.settle(m.target(starting))
	}
	m.mu.Unlock()

	if err := m.enforce(ctx, starting); err != nil {
		return err
	}
	return m.clearFor(ctx, m.ExclusiveCPUs(args.Pod, args.Container))
}

// ReleasePod returns a pod's CPUs to the shared ones. It does not wait for the state
// file, so that a full disk can't keep a pod from ending.
func (m *Manager) ReleasePod(ctx context.Context, args nodekit.EndArgs) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.load(logr.FromContextOrDiscard(ctx)); err != nil {
		return err
	}
	maps.DeleteFunc(m.instances, func(_ nodekit.ContainerID, c *instance) bool { return c.PodUID == args.UID })
	if a := m.ledger.pods[args.UID]; a != nil && m.ledger.assign(a, nil) {
		m.wakeRun()
	}
	delete(m.ledger.pods, args.UID)
	return nil
}

// ListLeftovers names the pods that only the state file tells of.
func (m *Manager) ListLeftovers(ctx context.Context) ([]types.UID, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	err := m.load(logr.FromContextOrDiscard(ctx))
	return m.ledger.find((*account).isUnclaimed), err
}
