package memoryqos

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	resourcehelper "k8s.io/component-helpers/resource"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
)

// Options configure a [Manager]. The zero value works.
type Options struct {
	// Containers reaches those that were running before the manager. Without it, they
	// keep their values until they restart.
	Containers nodekit.ContainerUpdater
	// Reserved maps the paths of the system's own cgroups to their reserved memory in
	// bytes, which [TieredReservation] makes their memory.min.
	Reserved map[string]int64
}

// Manager is the [nodekit.Hook] that applies a [Policy]. It is safe for concurrent use.
type Manager struct {
	policy  Policy
	cgroups Cgroups // nil if there is nothing that could be written
	// inspector is cgroups, or nil if they can't be read.
	inspector Inspector
	opts      Options
	wake      chan struct{}

	mu   sync.Mutex
	pods map[types.UID]*record
	// inherited are the containers that were live at the start and have not been seen
	// to. Until listed is set, some may be missing.
	inherited map[types.UID][]nodekit.LiveContainer
	listed    bool
	// released are the pods that ended before listed was set.
	released map[types.UID]bool

	// unprepared are the pods of the list whose own cgroups have not been seen to.
	unprepared sets.Set[types.UID]

	// marking guards owned, which is nil until it has been read. See ownedFiles.
	marking sync.Mutex
	owned   *fileSet

	// writing is held while the cgroups above the pods are written, and guards written.
	writing sync.Mutex
	written map[string]nodekit.MemoryQoS
}

// record is what is known of a pod that holds memory.
type record struct {
	pod    *v1.Pod
	values nodekit.MemoryQoS
	// restored means that its cgroups may have an earlier agent's values.
	restored bool
	// written is what its own cgroup is known to have.
	written *nodekit.MemoryQoS
}

var _ interface {
	nodekit.Hook
	nodekit.Restorer
	nodekit.Preparer
	nodekit.PodUpdater
	nodekit.CgroupConfigurer
	nodekit.Releaser
} = (*Manager)(nil)

// New returns a manager. Without cgroup v2 its error wraps [errors.ErrUnsupported],
// unless the policy is off; then the manager does nothing.
func New(policy Policy, cgroups Cgroups, opts Options) (*Manager, error) {
	if cgroups == nil {
		return nil, errors.New("memoryqos: cgroups are required")
	}
	if err := policy.validate(); err != nil {
		return nil, fmt.Errorf("memoryqos: %w", err)
	}
	for path, bytes := range opts.Reserved {
		if bytes < 0 {
			return nil, fmt.Errorf("memoryqos: Options.Reserved[%q] must not be negative", path)
		}
	}
	if !cgroups.IsV2() {
		if !policy.isOff() {
			return nil, fmt.Errorf("memoryqos: %w: memory QoS needs cgroup v2", errors.ErrUnsupported)
		}
		cgroups = nil
	}
	opts.Reserved = maps.Clone(opts.Reserved)
	inspector, _ := cgroups.(Inspector)
	return &Manager{
		inspector: inspector, unprepared: sets.New[types.UID](),
		policy: policy, cgroups: cgroups, opts: opts, wake: make(chan struct{}, 1),
		pods: map[types.UID]*record{}, inherited: map[types.UID][]nodekit.LiveContainer{},
		listed: opts.Containers == nil || cgroups == nil, released: map[types.UID]bool{}, written: map[string]nodekit.MemoryQoS{},
	}, nil
}

// HookName implements [nodekit.Hook].
func (*Manager) HookName() string { return "memoryqos" }

// RestorePod counts in a running pod, and has its containers brought up to date.
func (m *Manager) RestorePod(_ context.Context, args nodekit.RestoreArgs) {
	values := m.policy.Pod(args.Pod)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.pods[args.Pod.UID] = &record{pod: args.Pod, values: values, restored: true}
	m.wakeRun()
}

// PreparePod writes the values of the pod's cgroup, which an earlier hook must have
// made, and of those above it.
func (m *Manager) PreparePod(ctx context.Context, args nodekit.PodArgs) error {
	if m.cgroups == nil {
		return nil
	}
	pod, values := args.Pod, m.policy.Pod(args.Pod)
	m.mu.Lock()
	r := m.pods[pod.UID]
	if r == nil {
		r = &record{}
		m.pods[pod.UID] = r
		if m.policy.isOff() {
			r.written = &nodekit.MemoryQoS{} // A new cgroup is neutral.
		}
		if len(m.inherited) > 0 {
			m.wakeRun()
		}
	}
	r.pod, r.values = pod, values
	current := r.written != nil && *r.written == values
	if !current {
		r.written = nil
	}
	m.mu.Unlock()
	if current {
		return nil
	}

	// A fault above is not this pod's, so it is left to Run to report and retry.
	if m.writeAncestors(ctx) != nil {
		m.wakeRun()
	}
	files := fileSet{min: true, low: true, high: resourcehelper.IsPodLevelResourcesSet(pod)}
	if err := m.write(ctx, m.cgroups.PodPath(pod), values, files); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	r.written = &values
	if m.unprepared.Has(pod.UID) {
		m.unprepared.Delete(pod.UID)
		m.wakeRun()
	}
	return nil
}

// UpdatePod follows a resize, in the pod's cgroup and above. The resized containers
// are left to ConfigureCgroup, so that memory.high moves together with their limit.
func (m *Manager) UpdatePod(ctx context.Context, args nodekit.PodArgs) error {
	return m.PreparePod(ctx, args)
}

// ConfigureCgroup adds the files that the policy governs. It spells out neutral
// values, because an update of a container leaves missing files as they were.
func (m *Manager) ConfigureCgroup(_ context.Context, args nodekit.CgroupArgs) error {
	if m.policy.isOff() {
		return nil
	}
	if args.Values.Unified == nil {
		args.Values.Unified = map[string]string{}
	}
	contents := filesOf(m.policy.Container(args.Pod, args.Container))
	for _, name := range m.policy.governed().names() {
		args.Values.Unified[name] = contents[name]
	}
	return nil
}

// ReleasePod counts a pod out. [Manager.Run] then lowers the cgroups above it.
func (m *Manager) ReleasePod(_ context.Context, args nodekit.EndArgs) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.pods, args.UID)
	delete(m.inherited, args.UID)
	m.unprepared.Delete(args.UID)
	if !m.listed {
		m.released[args.UID] = true
	}
	m.wakeRun()
	return nil
}

func (m *Manager) wakeRun() {
	background.Notify(m.wake)
}
