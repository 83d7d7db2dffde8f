package topologymanager

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"sync"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/numa"
	"github.com/nodekit/nodekit/internal/podspec"
)

// Options configure a [Manager].
type Options struct {
	// Hinters returns the hooks to ask. It is a function because they are made after the
	// manager, whose Affinity method they take.
	Hinters func() []nodekit.NUMAHinter
	// Sysfs has the machine's NUMA nodes. The default is /sys.
	Sysfs fs.FS
}

// Manager is the [nodekit.Hook] that chooses NUMA nodes. It is safe for concurrent use.
type Manager struct {
	settings
	chooser numa.Chooser
	hinters func() []nodekit.NUMAHinter

	mu sync.Mutex
	// pods has the places of the admitted pods, and the latest proposal for each that waits.
	pods map[types.UID]placement
}

// placement has a pod's containers by name.
type placement = map[string]nodekit.NUMAAffinity

var (
	_ nodekit.Proposer = (*Manager)(nil)
	_ nodekit.Restorer = (*Manager)(nil)
	_ nodekit.Releaser = (*Manager)(nil)
)

// New reads the machine's NUMA nodes, unless the policy is none, and returns a manager.
func New(config Config, opts Options) (*Manager, error) {
	s, err := config.parse()
	if err != nil {
		return nil, err
	}
	m := &Manager{settings: s, hinters: opts.Hinters, pods: map[types.UID]placement{}}
	if m.hinters == nil {
		m.hinters = func() []nodekit.NUMAHinter { return nil }
	}
	if s.policy == None {
		return m, nil
	}
	if opts.Sysfs == nil {
		opts.Sysfs = os.DirFS("/sys")
	}
	if m.chooser, err = s.chooser(opts.Sysfs); err != nil {
		return nil, err
	}
	return m, nil
}

// HookName implements [nodekit.Hook].
func (*Manager) HookName() string { return "topologymanager" }

// Affinity returns where a container's resources belong. For a pod that is not admitted
// yet, that is by the latest proposal. It does not block.
func (m *Manager) Affinity(pod types.UID, container string) nodekit.NUMAAffinity {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.pods[pod][container]
}

// ProposePod chooses the pod's NUMA nodes, for the later hooks to judge it by.
func (m *Manager) ProposePod(ctx context.Context, args nodekit.ProposeArgs) error {
	return m.align(ctx, args, m.policy)
}

// AdmitPod chooses them on the node as it is.
func (m *Manager) AdmitPod(ctx context.Context, args nodekit.AdmitArgs) error {
	return m.align(ctx, nodekit.ProposeArgs{Pod: args.Pod}, m.policy)
}

// RestorePod works out where a running pod is, from what the hinters say that it holds.
// Whatever it has lost, or has yet to get, then goes near the rest.
func (m *Manager) RestorePod(ctx context.Context, args nodekit.RestoreArgs) {
	if err := m.align(ctx, nodekit.ProposeArgs{Pod: args.Pod}, BestEffort); err != nil {
		logr.FromContextOrDiscard(ctx).V(1).Info("What a running pod lacks will not be aligned", "err", err)
	}
}

// ReleasePod forgets the pod.
func (m *Manager) ReleasePod(_ context.Context, args nodekit.EndArgs) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.pods, args.UID)
	return nil
}

func (m *Manager) align(ctx context.Context, args nodekit.ProposeArgs, policy Policy) error {
	if m.policy == None {
		return nil
	}
	placed, err := m.place(ctx, args, policy)
	m.mu.Lock()
	defer m.mu.Unlock()
	if err != nil {
		delete(m.pods, args.Pod.UID)
		return err
	}
	m.pods[args.Pod.UID] = placed
	return nil
}

func (m *Manager) place(ctx context.Context, args nodekit.ProposeArgs, policy Policy) (placement, error) {
	placed := placement{}
	placeNext := func(container *v1.Container, field string) (nodekit.NUMAAffinity, error) {
		hints, err := m.gatherHints(ctx, nodekit.NUMAArgs{ProposeArgs: args, Container: container, Placed: placed})
		if err != nil {
			return nodekit.NUMAAffinity{}, err
		}
		affinity, admitted := m.merge(hints, policy)
		if !admitted {
			return affinity, m.refusal(field, hints)
		}
		return affinity, nil
	}

	var affinity nodekit.NUMAAffinity
	var err error
	if m.scope == PodScope {
		if affinity, err = placeNext(nil, "the pod"); err != nil {
			return nil, err
		}
	}
	for c := range podspec.All(args.Pod) {
		if c.Kind == podspec.Ephemeral {
			continue
		}
		if m.scope == ContainerScope {
			if affinity, err = placeNext(c.Container, fmt.Sprintf("spec.%s[%d] (%s)", c.Kind.Field(), c.Index, c.Name)); err != nil {
				return nil, err
			}
		}
		placed[c.Name] = affinity
	}
	return placed, nil
}

func (m *Manager) gatherHints(ctx context.Context, args nodekit.NUMAArgs) (all []nodekit.NUMAHint, _ error) {
	for _, hinter := range m.hinters() {
		hints, err := hinter.NUMAHints(ctx, args)
		if err != nil {
			return nil, err
		}
		all = append(all, hints...)
	}
	return all, nil
}

// merge returns the nodes for one container or pod, and whether the policy accepts them.
func (m *Manager) merge(hints []nodekit.NUMAHint, policy Policy) (_ nodekit.NUMAAffinity, admitted bool) {
	if len(hints) == 0 {
		return nodekit.NUMAAffinity{Preferred: true}, true
	}
	maxSize := m.chooser.Nodes.Count()
	if policy == SingleNUMANode {
		maxSize = 1
	}
	if nodes := m.chooser.Preferred(hints, maxSize); nodes != 0 {
		return nodekit.NUMAAffinity{Nodes: nodes, Preferred: true}, true
	}
	if policy != BestEffort {
		return nodekit.NUMAAffinity{}, false
	}
	return nodekit.NUMAAffinity{Nodes: m.chooser.Compromise(hints)}, true
}
