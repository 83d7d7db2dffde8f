package cpumanager

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/cpuset"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/backoff"
)

// Options configure a [Manager]. The zero value works on Linux.
type Options struct {
	// RootDir holds cpu_manager_state, the kubelet's file, which keeps assignments
	// across restarts. Without one, running containers get their CPUs afresh.
	RootDir string
	// Topology returns the machine as it is now. It is called once a ReconcilePeriod
	// and before CPUs are assigned, but never twice at once. The default reads /sys.
	Topology func() (*Topology, error)
	// ReconcilePeriod is how often to look for CPUs that came or went, 10 s if zero.
	// Nothing else waits for it.
	ReconcilePeriod time.Duration
	// QuotaPeriod is the CFS period of the node, or zero if CPU limits are not enforced.
	// A running container that loses its exclusive CPUs gets its quota back with it.
	QuotaPeriod time.Duration
	// Affinity returns the NUMA nodes from which a container's CPUs are taken as far as they
	// can be. That of package topologymanager's Manager is one. It must not block.
	Affinity func(pod types.UID, container string) nodekit.NUMAAffinity
	// Recorder gets an event when a running container's exclusive CPUs change.
	Recorder nodekit.EventRecorder
}

// Manager is the [nodekit.Hook] that keeps containers on the CPUs that a policy
// gives them. It is safe for concurrent use.
type Manager struct {
	containers nodekit.ContainerUpdater
	opts       Options
	wake       chan struct{}

	mu     sync.Mutex
	ledger ledger
	loaded bool
	// saved is the content of the state file, and savedAt the last revision known to match it.
	saved   []byte
	savedAt uint64
	// freeing is set while containers may still be confined by an earlier policy,
	// although this one confines none.
	freeing bool
	// instances has every live container once listed is set, and some that have exited.
	instances map[nodekit.ContainerID]*instance
	listed    bool
	// lastLive is the length of the last list.
	lastLive int
	// pinned counts the containers that were given exclusive CPUs at admission, and
	// inOneCache those of them whose CPUs share an L3 cache.
	pinned, inOneCache uint64
}

// New returns a manager. It reads the topology, and changes nothing until its
// first hook or [Manager.Run] is called.
func New(policy Policy, containers nodekit.ContainerUpdater, opts Options) (*Manager, error) {
	if policy == nil || containers == nil {
		return nil, errors.New("cpumanager: a policy and a container updater are required")
	}
	if policy.Name() == "" {
		return nil, errors.New("cpumanager: the policy has no name")
	}
	if opts.ReconcilePeriod < 0 || opts.QuotaPeriod < 0 {
		return nil, errors.New("cpumanager: Options.ReconcilePeriod and QuotaPeriod must not be negative")
	}
	opts.ReconcilePeriod = cmp.Or(opts.ReconcilePeriod, 10*time.Second)
	if opts.Topology == nil {
		opts.Topology = followSysfs(os.DirFS("/sys"))
	}
	m := &Manager{
		containers: containers, opts: opts, wake: make(chan struct{}, 1),
		ledger:    ledger{policy: policy, affinity: opts.Affinity, pods: map[types.UID]*account{}},
		instances: map[nodekit.ContainerID]*instance{},
	}
	topology, err := m.readTopology()
	if err != nil {
		return nil, err
	}
	if err := m.ledger.setTopology(topology); err != nil {
		return nil, fmt.Errorf("cpumanager: %w", err)
	}
	return m, nil
}

// Run follows CPUs that come and go, and moves running containers when their CPUs
// change. It returns nil when ctx ends, or at once an error if the state file
// can't be read or is from a later release. It may be called once.
func (m *Manager) Run(ctx context.Context) error {
	log := logr.FromContextOrDiscard(ctx)
	m.mu.Lock()
	err := m.load(log)
	m.mu.Unlock()
	if err != nil {
		return err
	}
	retryBackOff := backoff.Policy{Initial: 250 * time.Millisecond, Max: m.opts.ReconcilePeriod}
	var retryDelay time.Duration
	for {
		var next <-chan time.Time
		if idle, err := m.reconcile(ctx); err != nil && ctx.Err() == nil {
			if retryDelay == 0 {
				log.Error(err, "Could not bring CPU sets up to date, and will keep trying")
			}
			retryDelay = retryBackOff.Next(retryDelay)
			next = time.After(retryDelay)
		} else if retryDelay = 0; !idle {
			next = time.After(m.opts.ReconcilePeriod)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-m.wake:
		case <-next:
		}
	}
}

// reconcile reports idle if the policy leaves nothing to watch over.
func (m *Manager) reconcile(ctx context.Context) (idle bool, err error) {
	log := logr.FromContextOrDiscard(ctx)
	m.mu.Lock()
	err = errors.Join(m.followTopology(log), m.mendAll(log))
	enforcing := m.ledger.confines() || m.freeing
	m.mu.Unlock()
	if !enforcing {
		return true, err
	}
	if err := errors.Join(err, m.enforceAll(ctx)); err != nil {
		return false, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.freeing {
		m.freeing = false
		clear(m.instances)
	}
	return !m.ledger.confines(), m.save()
}

func (m *Manager) wakeRun() {
	background.Notify(m.wake)
}

// ExclusiveCPUs returns the CPUs that a container has to itself, if any.
func (m *Manager) ExclusiveCPUs(pod *v1.Pod, container *v1.Container) cpuset.CPUSet {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.ledger.exclusive(pod.UID, container.Name)
}

// HasExclusiveCPUs reports whether any container of a pod has. The pod's cgroup
// should then have no CFS quota, which could only throttle CPUs that nobody else uses.
func (m *Manager) HasExclusiveCPUs(pod *v1.Pod) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	a := m.ledger.pods[pod.UID]
	return a != nil && len(a.assigned) > 0
}

// AllocatableCPUs returns the CPUs that may be exclusive, whether or not they are.
func (m *Manager) AllocatableCPUs() cpuset.CPUSet {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.ledger.pools.Assignable
}

// Usage returns how many CPUs are shared and not reserved, how many are exclusive on each NUMA
// node, and how many containers have been admitted with exclusive CPUs. Under a policy that
// confines no container there is no pool, and no node is listed.
func (m *Manager) Usage() (shared int, exclusive map[int]int, pinned uint64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.ledger.confines() {
		return 0, nil, m.pinned
	}
	exclusive = map[int]int{}
	for _, cpu := range m.ledger.topology.cpus {
		count := exclusive[cpu.NUMANode]
		if m.ledger.held.Contains(cpu.ID) {
			count++
		}
		exclusive[cpu.NUMANode] = count
	}
	return m.ledger.shared.Intersection(m.ledger.pools.Assignable).Size(), exclusive, m.pinned
}

// PinnedInOneCache returns how many containers have been admitted with exclusive CPUs that all share an L3 cache.
func (m *Manager) PinnedInOneCache() uint64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.inOneCache
}

// countPinned needs the lock.
func (m *Manager) countPinned(assigned assignment) {
	for _, cpus := range assigned {
		caches := map[int]bool{}
		for _, cpu := range m.ledger.topology.cpus {
			if cpus.Contains(cpu.ID) {
				caches[cpu.L3] = true
			}
		}
		m.pinned++
		if len(caches) == 1 {
			m.inOneCache++
		}
	}
}
