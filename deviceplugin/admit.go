package deviceplugin

import (
	"context"
	"fmt"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit"
)

var _ interface {
	nodekit.Hook
	nodekit.NUMAHinter
	nodekit.Proposer
	nodekit.Restorer
	nodekit.Preparer
	nodekit.ContainerConfigurer
	nodekit.StatusAmender
	nodekit.Releaser
	nodekit.Cleaner
	nodekit.LeftoverLister
} = (*Manager)(nil)

// HookName implements [nodekit.Hook].
func (*Manager) HookName() string { return "deviceplugin" }

// ifDemanding calls f under the lock, if the pod asks for an extended resource.
func (m *Manager) ifDemanding(ctx context.Context, pod *v1.Pod, f func() error) error {
	if len(demandsOf(pod)) == 0 {
		return nil
	}
	if err := m.open(ctx); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return f()
}

// NUMAHints says where a container's devices could be. Those that it has already stay.
func (m *Manager) NUMAHints(ctx context.Context, args nodekit.NUMAArgs) (hints []nodekit.NUMAHint, err error) {
	err = m.ifDemanding(ctx, args.Pod, func() error {
		future := m.forecast(args.ProposeArgs)
		// A hint that can't be met would have the pod refused, when it should wait.
		if m.unclaimed(args.Pod.UID) != "" {
			if _, err := m.place(future, args.Pod); err != nil {
				return err
			}
		}
		p := m.placementOf(future, args.Pod)
		if err := m.checkOffers(args.Pod.UID, p); err != nil {
			return err
		}
		refusal := p.serveAll(func(d demand) (nodekit.NUMANodes, bool) {
			affinity, placed := args.Placed[d.container]
			return affinity.Nodes, placed
		})
		hints = p.hints(args.Pod, args.Container)
		return m.unlessUnclaimed(args.Pod.UID, refusal)
	})
	return hints, err
}

// forecast returns the ledger as args describe it.
func (m *Manager) forecast(args nodekit.ProposeArgs) ledger {
	future := m.ledger.without(args.Leaving)
	for _, pod := range args.Arriving {
		p := m.placementOf(future, pod)
		_ = p.serveAll(m.nearOf(pod.UID)) // What it can have counts, even if that is not all.
		future[pod.UID] = p.grants
	}
	return future
}

func (m *Manager) nearOf(uid types.UID) func(demand) (nodekit.NUMANodes, bool) {
	return func(d demand) (nodekit.NUMANodes, bool) { return m.opts.Affinity(uid, d.container).Nodes, true }
}

// checkOffers returns why a new pod can't be given devices yet, or at all.
func (m *Manager) checkOffers(uid types.UID, p *placement) error {
	for _, d := range p.demands {
		_, served := p.grants[d.slot]
		if m.offers[d.resource].presence == overdue && !served {
			return refuse(d, fmt.Sprintf("its plugin has been away for more than %s", pluginGrace))
		}
		if err := m.awaitPlugin(uid, d.resource); err != nil {
			return err
		}
		if served {
			continue
		}
		if err := m.awaitAccount(uid, d.resource); err != nil {
			return err
		}
	}
	return nil
}

func (m *Manager) awaitPlugin(uid types.UID, resource v1.ResourceName) error {
	if o := m.offers[resource]; o == nil || o.presence != present {
		return m.wait(uid, "waiting for the device plugin of %s", resource)
	}
	return nil
}

// unlessUnclaimed puts a refusal off while a pod that may turn out to be unwanted holds devices.
func (m *Manager) unlessUnclaimed(uid types.UID, refusal *nodekit.RefusalError) error {
	if refusal == nil {
		return nil
	}
	if holder := m.unclaimed(uid); holder != "" {
		return m.wait(uid, "waiting for pod %s, from before the restart, to be restored or released: %s", holder, refusal.Message)
	}
	return refusal
}

// unclaimed returns another pod that holds devices and has not been restored, or "".
func (m *Manager) unclaimed(except types.UID) types.UID {
	for holder := range m.ledger {
		if holder != except && m.pods[holder] == nil {
			return holder
		}
	}
	return ""
}

// place returns the grants that a new pod can have.
func (m *Manager) place(l ledger, pod *v1.Pod) (grants, error) {
	p := m.placementOf(l, pod)
	if err := m.checkOffers(pod.UID, p); err != nil {
		return nil, err
	}
	return p.grants, m.unlessUnclaimed(pod.UID, p.serveAll(m.nearOf(pod.UID)))
}

// ProposePod says whether there are enough devices for the pod.
func (m *Manager) ProposePod(ctx context.Context, args nodekit.ProposeArgs) error {
	return m.ifDemanding(ctx, args.Pod, func() error {
		_, err := m.place(m.forecast(args), args.Pod)
		return err
	})
}

// AdmitPod reserves devices for all the pod's containers, or for none.
func (m *Manager) AdmitPod(ctx context.Context, args nodekit.AdmitArgs) error {
	return m.ifDemanding(ctx, args.Pod, func() error {
		placed, err := m.place(m.ledger, args.Pod)
		if err != nil {
			return err
		}
		m.pods[args.Pod.UID] = &pod{spec: args.Pod}
		if len(placed) > 0 {
			m.ledger[args.Pod.UID] = placed
		}
		return nil
	})
}

// RestorePod lets a pod keep its devices. It gets any that it lacks when it needs them.
func (m *Manager) RestorePod(_ context.Context, args nodekit.RestoreArgs) {
	m.mu.Lock()
	demanding := len(demandsOf(args.Pod)) > 0
	if demanding {
		m.pods[args.Pod.UID] = &pod{spec: args.Pod, restored: true}
	} else {
		m.clearOfDoubt(args.Pod.UID)
	}
	m.mu.Unlock()
	m.wakeWaiting()
}

// ReleasePod frees a pod's devices. It does not wait for the checkpoint, so that a full disk
// can't keep a pod from ending.
func (m *Manager) ReleasePod(_ context.Context, args nodekit.EndArgs) error {
	m.mu.Lock()
	p, held := m.pods[args.UID], len(m.ledger[args.UID]) > 0
	if p != nil && !p.released {
		p.released, p.lastHealth = true, m.healthOf(args.UID)
	}
	delete(m.ledger, args.UID)
	doubted := m.clearOfDoubt(args.UID)
	if held || p != nil {
		m.withdrawUnused()
		m.markChanged()
	}
	m.mu.Unlock()
	if held || doubted {
		m.wakeWaiting()
	}
	return nil
}

// CleanUpPod forgets the pod.
func (m *Manager) CleanUpPod(_ context.Context, args nodekit.EndArgs) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.pods, args.UID)
	m.waiting.Delete(args.UID)
	return nil
}

// ListLeftovers names the pods that hold devices, or may.
func (m *Manager) ListLeftovers(ctx context.Context) ([]types.UID, error) {
	if err := m.open(ctx); err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.sourcesSynced = true
	m.withdrawUnused()
	m.markChanged()
	return sets.List(sets.KeySet(m.ledger).Insert(slices.Collect(maps.Keys(m.recovery.doubted))...)), nil
}
