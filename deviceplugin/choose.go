package deviceplugin

import (
	"context"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/nodekit/nodekit"
)

const preferenceTimeout = 30 * time.Second

// A choice is what a plugin may decide about a grant.
type choice struct {
	// fixed devices stay. The rest are to come from the pool.
	fixed []string
	pool  []string
	size  int
}

func (c choice) isOpen() bool { return len(c.fixed) < c.size && len(c.fixed)+len(c.pool) > c.size }

// hasLost reports whether any of the devices was in the pool of an earlier choice, and no longer is.
func (c choice) hasLost(ids []string, earlier choice) bool {
	was, is := sets.New(earlier.pool...), sets.New(c.pool...)
	return slices.ContainsFunc(ids, func(id string) bool { return was.Has(id) && !is.Has(id) })
}

// choose makes a grant's devices final, after asking the plugin which it would rather give.
// Those that other pods have merely reserved are on offer too, so a burst of pods gets as
// good a choice as pods that come one by one.
func (m *Manager) choose(ctx context.Context, pod *v1.Pod, s slot) error {
	var asked choice
	var preferred []string
	for hasAsked := false; ; hasAsked = true {
		m.mu.Lock()
		if m.ledger[pod.UID][s].progress != reserved {
			m.mu.Unlock()
			return nil
		}
		p, err := m.pluginOf(pod.UID, s.resource)
		if err != nil {
			m.mu.Unlock()
			return err
		}
		c := m.choiceFor(pod.UID, s, p.inventory)
		// Another pod may have had its pick in the meantime.
		needsAnswer := !hasAsked || c.hasLost(preferred, asked)
		if !needsAnswer || !p.options.GetPreferredAllocationAvailable || !c.isOpen() {
			m.settle(pod.UID, s, c, preferred, p.inventory)
			m.mu.Unlock()
			return nil
		}
		m.mu.Unlock()

		asked = c
		if preferred, err = m.askPreference(ctx, pod, p, c); err != nil {
			return err
		}
	}
}

func (m *Manager) askPreference(ctx context.Context, pod *v1.Pod, p *plugin, c choice) (ids []string, err error) {
	request := &pluginapi.PreferredAllocationRequest{ContainerRequests: []*pluginapi.ContainerPreferredAllocationRequest{{
		AvailableDeviceIDs: slices.Concat(c.fixed, c.pool), MustIncludeDeviceIDs: c.fixed, AllocationSize: int32(c.size),
	}}}
	err = m.call(ctx, pod, p, "GetPreferredAllocation", preferenceTimeout, func(ctx context.Context) error {
		response, err := p.client.GetPreferredAllocation(ctx, request)
		if answers := response.GetContainerResponses(); len(answers) > 0 {
			ids = answers[0].GetDeviceIDs()
		}
		return err
	})
	return ids, err
}

// choiceFor keeps what a container takes over from another, and stays on its NUMA nodes as far as it can.
func (m *Manager) choiceFor(uid types.UID, s slot, inv inventory) choice {
	g, final := m.ledger[uid][s], m.ledger.taken(s.resource, chosen)
	isNear := func(id string) bool { return inv.devices[id].nodes&g.near != 0 }
	// A grant that overflows its NUMA nodes keeps all that it has there, and chooses among the rest.
	ids := g.devices.ids()
	overflows := slices.ContainsFunc(ids, func(id string) bool { return !final.Has(id) && !isNear(id) })

	c := choice{size: len(ids)}
	for _, id := range ids {
		if final.Has(id) {
			c.fixed = append(c.fixed, id)
		} else if overflows && isNear(id) {
			c.fixed = append(c.fixed, id)
		}
	}
	for _, id := range inv.healthy() {
		if !final.Has(id) && isNear(id) != overflows {
			c.pool = append(c.pool, id)
		}
	}
	return c
}

// settle exchanges a grant's devices for the preferred ones that are in the pool.
func (m *Manager) settle(uid types.UID, s slot, c choice, preferred []string, inv inventory) {
	g := m.ledger[uid][s]
	wanted := sets.New(preferred...).Intersection(sets.New(c.pool...))
	keep := wanted.Clone().Insert(c.fixed...)
	reservations := m.ledger.reservations(uid, s)
	spare := sparesOf(slices.DeleteFunc(g.devices.ids(), keep.Has), inv, reservations)

	swaps := map[string]string{}
	for _, id := range preferred {
		if _, has := g.devices[id]; has || !wanted.Has(id) {
			continue
		}
		wanted.Delete(id)
		near, isReserved := reservations[id]
		own, ok := spare.take(func(kind spareKind) bool {
			if isReserved && !kind.healthy {
				return false
			}
			// Another container that was placed on NUMA nodes must get a device just like the one it loses.
			if near != 0 || kind.placed {
				return kind.nodes == inv.devices[id].nodes
			}
			return true
		})
		if ok {
			swaps[id], swaps[own] = own, id
		}
	}
	m.ledger.exchange(s.resource, swaps, inv)
	g = m.ledger[uid][s]
	g.progress = chosen
	m.ledger.set(uid, s, g)
}

// spares are the devices that a grant can give up. They are grouped by kind, because a grant
// may have thousands but only a few kinds.
type spares struct {
	kinds []spareKind
	ids   map[spareKind][]string
}

type spareKind struct {
	device
	// placed means that a later container, which was placed on NUMA nodes, is to take it over.
	placed bool
}

func sparesOf(ids []string, inv inventory, reservations map[string]nodekit.NUMANodes) spares {
	s := spares{ids: map[spareKind][]string{}}
	for _, id := range ids {
		kind := spareKind{inv.devices[id], reservations[id] != 0}
		if s.ids[kind] == nil {
			s.kinds = append(s.kinds, kind)
		}
		s.ids[kind] = append(s.ids[kind], id)
	}
	return s
}

// take removes a device of a kind that suits.
func (s spares) take(suits func(spareKind) bool) (id string, ok bool) {
	for _, kind := range s.kinds {
		if ids := s.ids[kind]; len(ids) > 0 && suits(kind) {
			s.ids[kind] = ids[1:]
			return ids[0], true
		}
	}
	return "", false
}
