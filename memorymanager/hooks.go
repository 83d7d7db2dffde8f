package memorymanager

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/cpuset"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/event"
	"github.com/nodekit/nodekit/internal/podspec"
)

var _ interface {
	nodekit.Hook
	nodekit.NUMAHinter
	nodekit.Proposer
	nodekit.Restorer
	nodekit.CgroupConfigurer
	nodekit.BeforeStarter
	nodekit.Releaser
	nodekit.LeftoverLister
} = (*Manager)(nil)

// HookName implements [nodekit.Hook].
func (*Manager) HookName() string { return "memorymanager" }

// ifPinned calls edit under the lock, if the policy places the pod's memory.
func (m *Manager) ifPinned(ctx context.Context, pod *v1.Pod, edit func() error) error {
	if !m.static || !isPinned(pod) {
		return nil
	}
	return m.change(ctx, edit)
}

// NUMAHints says where a container's memory could be. What it has already stays.
func (m *Manager) NUMAHints(ctx context.Context, args nodekit.NUMAArgs) (hints []nodekit.NUMAHint, err error) {
	err = m.ifPinned(ctx, args.Pod, func() error {
		name, request := "", requestOfPod(args.Pod)
		if args.Container != nil {
			name, request = args.Container.Name, requestOf(args.Container)
		}
		p := m.forecast(args.ProposeArgs).placementOf(args.Pod)
		if held := m.ledger.nodesOf(args.Pod.UID, name); held != 0 {
			hints = []nodekit.NUMAHint{p.hintToStay(request, held)}
			return nil
		}
		refusal := p.serveAll(func(c podspec.Container) (nodekit.NUMAAffinity, bool) {
			affinity, placed := args.Placed[c.Name]
			return affinity, placed
		})
		hints = p.hintsFor(request)
		return m.unlessUnclaimed(args.Pod, refusal)
	})
	return hints, err
}

// forecast returns the ledger as args describe it.
func (m *Manager) forecast(args nodekit.ProposeArgs) ledger {
	future := m.ledger
	for uid := range args.Leaving {
		future = future.with(uid, nil)
	}
	for _, pod := range args.Arriving {
		if isPinned(pod) {
			placed, _ := m.place(future, pod)
			future = future.with(pod.UID, placed)
		}
	}
	return future
}

// place returns the grants that a pod can have, and why they fall short if they do.
func (m *Manager) place(l ledger, pod *v1.Pod) (grants, *nodekit.RefusalError) {
	p := l.placementOf(pod)
	// Those of init containers are given up before the others, and are not made again.
	isPastInit := len(p.grants) > 0 || hasInitialized(pod)
	refusal := p.serveAll(func(c podspec.Container) (nodekit.NUMAAffinity, bool) {
		return m.opts.Affinity(pod.UID, c.Name), c.Kind != podspec.Init || !isPastInit
	})
	return p.grants, refusal
}

func hasInitialized(pod *v1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c v1.PodCondition) bool {
		return c.Type == v1.PodInitialized && c.Status == v1.ConditionTrue
	})
}

// unlessUnclaimed puts a refusal off while a pod that may turn out to be unwanted holds memory.
func (m *Manager) unlessUnclaimed(pod *v1.Pod, refusal *nodekit.RefusalError) error {
	if refusal == nil {
		return nil
	}
	if others := sets.List(m.unclaimed.Clone().Delete(pod.UID)); len(others) > 0 {
		return fmt.Errorf("waiting for pod %s, from before the restart, to be restored or released: %s", others[0], refusal.Message)
	}
	return refusal
}

// ProposePod says whether the pod's memory would fit on its NUMA nodes.
func (m *Manager) ProposePod(ctx context.Context, args nodekit.ProposeArgs) error {
	return m.ifPinned(ctx, args.Pod, func() error {
		_, refusal := m.place(m.forecast(args), args.Pod)
		return m.unlessUnclaimed(args.Pod, refusal)
	})
}

// AdmitPod places and saves the memory of all the pod's containers, or of none.
func (m *Manager) AdmitPod(ctx context.Context, args nodekit.AdmitArgs) error {
	return m.ifPinned(ctx, args.Pod, func() error {
		placed, refusal := m.place(m.ledger, args.Pod)
		if refusal != nil {
			return m.unlessUnclaimed(args.Pod, refusal)
		}
		next := m.ledger.with(args.Pod.UID, placed)
		if err := m.save(next); err != nil {
			return err
		}
		m.ledger = next
		m.pinned.Add(uint64(len(placed)))
		m.unclaimed.Delete(args.Pod.UID)
		return nil
	})
}

// RestorePod lets a running pod keep the nodes that the state file gives it, and places it if that has none.
func (m *Manager) RestorePod(ctx context.Context, args nodekit.RestoreArgs) {
	pod := args.Pod
	// Run reports a state file that can't be read.
	_ = m.change(ctx, func() error {
		m.unclaimed.Delete(pod.UID)
		if !m.static || !isPinned(pod) {
			return nil
		}
		placed, refusal := m.place(m.ledger, pod)
		if refusal != nil {
			logr.FromContextOrDiscard(ctx).Error(refusal, "A running pod's memory can't be pinned")
			event.Pod(m.opts.Recorder, pod).Warningf("MemoryNotPinned", "%s", refusal.Message)
			return nil
		}
		if len(placed) > len(m.ledger.pods[pod.UID]) {
			m.ledger = m.ledger.with(pod.UID, placed)
			m.misplaced.Insert(pod.UID)
			background.Notify(m.wake)
		}
		return nil
	})
}

// ConfigureCgroup sets a container's memory nodes.
func (m *Manager) ConfigureCgroup(ctx context.Context, args nodekit.CgroupArgs) error {
	return m.ifPinned(ctx, args.Pod, func() error {
		if nodes := m.ledger.nodesOf(args.Pod.UID, args.Container.Name); nodes != 0 {
			args.Values.MemoryNodes = asSet(nodes)
		}
		return nil
	})
}

func asSet(nodes nodekit.NUMANodes) cpuset.CPUSet { return cpuset.New(slices.Collect(nodes.All())...) }

// BeforeContainerStart frees what is left of the memory of the init containers before this one.
func (m *Manager) BeforeContainerStart(ctx context.Context, args nodekit.StartArgs) error {
	return m.ifPinned(ctx, args.Pod, func() error {
		if c, ok := podspec.Find(args.Pod, args.Container.Name); !ok || c.Kind == podspec.Ephemeral {
			return nil // It may start while an init container runs.
		}
		current := m.ledger.pods[args.Pod.UID]
		kept := maps.Clone(current)
		for c := range podspec.All(args.Pod) {
			if c.Name == args.Container.Name {
				break
			}
			if c.Kind == podspec.Init {
				delete(kept, c.Name)
			}
		}
		if len(kept) < len(current) {
			m.ledger = m.ledger.with(args.Pod.UID, kept)
			background.Notify(m.wake)
		}
		return nil
	})
}

// ReleasePod frees a pod's memory. It does not wait for the state file, so that a full disk
// can't keep a pod from ending.
func (m *Manager) ReleasePod(ctx context.Context, args nodekit.EndArgs) error {
	return m.change(ctx, func() error {
		m.unclaimed.Delete(args.UID)
		if m.ledger.pods[args.UID] != nil {
			m.ledger = m.ledger.with(args.UID, nil)
			background.Notify(m.wake)
		}
		return nil
	})
}

// ListLeftovers names the pods that only the state file tells of.
func (m *Manager) ListLeftovers(ctx context.Context) (uids []types.UID, err error) {
	err = m.change(ctx, func() error {
		uids = sets.List(m.unclaimed)
		return nil
	})
	return uids, err
}
