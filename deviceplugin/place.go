package deviceplugin

import (
	"fmt"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// refusalReason is the kubelet's, for all that can go wrong with devices.
const refusalReason = "UnexpectedAdmissionError"

// placement works out the grants of one pod. It changes no ledger.
type placement struct {
	offers map[v1.ResourceName]*offer
	others ledger
	// demands are those for plugins' resources.
	demands []demand
	grants  grants
}

func (m *Manager) placementOf(l ledger, pod *v1.Pod) *placement {
	p := &placement{offers: m.offers, others: l.without(sets.New(pod.UID)), grants: grants{}}
	p.demands = slices.DeleteFunc(demandsOf(pod), func(d demand) bool { return m.offers[d.resource] == nil })
	maps.Copy(p.grants, l[pod.UID])
	return p
}

// free returns the healthy devices that no container has, in the plugin's order.
func (p *placement) free(resource v1.ResourceName) []string {
	taken := p.others.taken(resource, reserved)
	own := ledger{"": p.grants}.taken(resource, reserved)
	return slices.DeleteFunc(p.offers[resource].inventory().healthy(), func(id string) bool { return taken.Has(id) || own.Has(id) })
}

// reusable returns the healthy devices that init containers will have finished with when a
// slot's container starts, and that no container which lasts has taken over.
func (p *placement) reusable(s slot) []string {
	lent, kept := sets.New[string](), sets.New[string]()
	own := p.indexOf(s)
	for i, d := range p.demands {
		if d.resource != s.resource {
			continue
		}
		for id := range p.grants[d.slot].devices {
			if d.of.Kind != podspec.Init {
				kept.Insert(id)
			} else if i < own {
				lent.Insert(id)
			}
		}
	}
	inv := p.offers[s.resource].inventory()
	return slices.DeleteFunc(sets.List(lent.Difference(kept)), func(id string) bool { return !inv.devices[id].healthy })
}

// borrowable returns the devices of the containers that come after an init container.
// It can use those if it has to run again, as in a new sandbox, and has lost its own.
func (p *placement) borrowable(d demand) (ids []string) {
	if d.of.Kind != podspec.Init {
		return nil
	}
	for _, later := range p.demands[p.indexOf(d.slot)+1:] {
		if later.resource == d.resource {
			ids = append(ids, p.grants[later.slot].devices.ids()...)
		}
	}
	inv := p.offers[d.resource].inventory()
	return slices.DeleteFunc(ids, func(id string) bool { return !inv.devices[id].healthy })
}

// serveAll reserves devices for each demand that is wanted and has none.
func (p *placement) serveAll(nearOf func(demand) (near nodekit.NUMANodes, wanted bool)) *nodekit.RefusalError {
	for _, d := range p.demands {
		if _, served := p.grants[d.slot]; served {
			continue
		}
		if near, wanted := nearOf(d); wanted {
			if refusal := p.serve(d, near); refusal != nil {
				return refusal
			}
		}
	}
	return nil
}

func (p *placement) serve(d demand, near nodekit.NUMANodes) *nodekit.RefusalError {
	inv := p.offers[d.resource].inventory()
	var aligned, elsewhere, nowhere []string
	for _, id := range p.free(d.resource) {
		switch nodes := inv.devices[id].nodes; {
		case near == 0 || nodes&near != 0:
			aligned = append(aligned, id)
		case nodes != 0:
			elsewhere = append(elsewhere, id)
		default:
			nowhere = append(nowhere, id)
		}
	}
	picked := devices{}
	for _, id := range slices.Concat(p.reusable(d.slot), p.borrowable(d), aligned, elsewhere, nowhere) {
		if len(picked) == d.count {
			break
		}
		picked[id] = inv.devices[id].nodes
	}
	if len(picked) < d.count {
		return refuse(d, fmt.Sprintf("%d are free: the plugin lists %d, of which %d are healthy", len(picked), len(inv.ids), inv.healthyCount))
	}
	p.grants[d.slot] = grant{devices: picked, near: near}
	return nil
}

func refuse(d demand, why string) *nodekit.RefusalError {
	return &nodekit.RefusalError{Reason: refusalReason, Message: fmt.Sprintf("spec.%s[%d] (%s) asks for %d of %s, but %s",
		d.of.Kind.Field(), d.of.Index, d.container, d.count, d.resource, why)}
}

// hints has one for each resource whose plugin says where its devices are. The container is
// nil for the pod as a whole.
func (p *placement) hints(pod *v1.Pod, container *v1.Container) (hints []nodekit.NUMAHint) {
	done := sets.New[v1.ResourceName]()
	for _, d := range p.demands {
		if container != nil && d.container != container.Name {
			continue
		}
		if done.Has(d.resource) {
			continue
		}
		done.Insert(d.resource)
		count, held, reusable := int64(d.count), sets.KeySet(p.grants[d.slot].devices), p.reusable(d.slot)
		if container == nil {
			count = podspec.Peak(pod, func(c *v1.Container) int64 { return p.countOf(slot{c.Name, d.resource}) })
			held, reusable = ledger{"": p.grants}.taken(d.resource, reserved), nil
		}
		usable := held
		if held.Len() == 0 {
			usable = sets.New(slices.Concat(p.free(d.resource), reusable)...)
		} else {
			reusable = nil
		}
		if hint, cares := hintFor(p.offers[d.resource].inventory(), count, usable, reusable); cares {
			hint.Resource = d.resource
			hints = append(hints, hint)
		}
	}
	return hints
}

func (p *placement) indexOf(s slot) int {
	return slices.IndexFunc(p.demands, func(d demand) bool { return d.slot == s })
}

func (p *placement) countOf(s slot) int64 {
	if i := p.indexOf(s); i >= 0 {
		return int64(p.demands[i].count)
	}
	return 0
}

// hintFor asks for count of the usable devices, on nodes that include those of the reusable ones.
func hintFor(inv inventory, count int64, usable sets.Set[string], reusable []string) (hint nodekit.NUMAHint, cares bool) {
	supplies := map[nodekit.NUMANodes]nodekit.NUMASupply{}
	for id, d := range inv.devices {
		if d.nodes == 0 {
			continue
		}
		supply := supplies[d.nodes]
		supply.Nodes = d.nodes
		supply.Total++
		if usable.Has(id) {
			supply.Free++
		}
		supplies[d.nodes] = supply
	}
	need := nodekit.NUMANeed{Amount: count}
	for _, nodes := range slices.Sorted(maps.Keys(supplies)) {
		need.Supply = append(need.Supply, supplies[nodes])
	}
	hint.Needs = []nodekit.NUMANeed{need}
	for _, id := range reusable {
		if nodes := inv.devices[id].nodes; nodes != 0 && !slices.Contains(hint.Near, nodes) {
			hint.Near = append(hint.Near, nodes)
		}
	}
	return hint, len(supplies) > 0
}
