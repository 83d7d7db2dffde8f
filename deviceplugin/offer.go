package deviceplugin

import (
	"context"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
)

// pluginGrace is how long a plugin may be away before its devices count as gone.
const pluginGrace = 5 * time.Minute

// presence says whether a resource's plugin is there.
type presence int

const (
	away     presence = iota // expected back
	arriving                 // has listed its devices, which the Node does not show yet
	present
	overdue // away for longer than pluginGrace
)

// An offer is one resource, as its plugins provide it.
type offer struct {
	presence presence
	// plugins are those that list devices. There are two during an upgrade.
	plugins []*plugin
	// leader is the newest of those, or the last to have left. It is nil until the first has come.
	leader *plugin
	// recorded are the healthy IDs that the checkpoint had.
	recorded []string
	expiry   *time.Timer
}

func (o *offer) isServed() bool { return o.presence == arriving || o.presence == present }

// inventory is empty while no plugin serves the offer, which may be nil.
func (o *offer) inventory() inventory {
	if o == nil || !o.isServed() {
		return inventory{}
	}
	return o.leader.inventory
}

// expect returns a resource's offer, which begins as away. The caller holds the lock.
func (m *Manager) expect(name v1.ResourceName) *offer {
	o := m.offers[name]
	if o == nil {
		o = &offer{}
		m.offers[name] = o
		m.withdrawn.Delete(name)
		m.beginAbsence(name, o)
	}
	return o
}

func (m *Manager) beginAbsence(name v1.ResourceName, o *offer) {
	o.presence = away
	var expiry *time.Timer
	expiry = m.tasks.After(pluginGrace, func(context.Context) {
		m.changeOffer(name, func(current *offer) {
			if current.expiry == expiry && current.presence == away {
				current.presence = overdue
			}
		})
	})
	o.expiry = expiry
}

// list takes in what a plugin has listed.
func (m *Manager) list(p *plugin, inv inventory) {
	m.mu.Lock()
	o := m.offers[p.resource]
	// Many plugins repeat themselves every few seconds.
	repeated := o != nil && slices.Contains(o.plugins, p) && maps.Equal(p.inventory.devices, inv.devices)
	m.mu.Unlock()
	if repeated {
		return
	}
	m.changeOffer(p.resource, func(o *offer) {
		p.inventory = inv
		if !slices.Contains(o.plugins, p) {
			o.plugins = append(o.plugins, p)
		}
	})
}

// leave notes that a plugin no longer lists devices.
func (m *Manager) leave(p *plugin) {
	m.mu.Lock()
	o := m.offers[p.resource]
	listed := o != nil && slices.Contains(o.plugins, p)
	// The plugin has not gone if it is the manager that stops.
	stopping := m.hasStopped != nil && m.hasStopped()
	m.mu.Unlock()
	if listed && !stopping {
		m.changeOffer(p.resource, func(o *offer) {
			o.plugins = slices.DeleteFunc(o.plugins, func(other *plugin) bool { return other == p })
		})
	}
}

// changeOffer makes a change, and tells the Node and then the pods.
func (m *Manager) changeOffer(name v1.ResourceName, change func(*offer)) {
	m.mu.Lock()
	o := m.expect(name)
	change(o)
	switch {
	case len(o.plugins) > 0:
		o.leader = slices.MaxFunc(o.plugins, func(a, b *plugin) int { return a.since.Compare(b.since) })
		o.recorded = nil
		if !o.isServed() {
			o.presence = arriving
			o.expiry.Stop()
		}
		m.inferDevices()
	case o.isServed():
		m.beginAbsence(name, o)
	}
	m.withdrawUnused()
	m.markChanged()
	holders := m.holdersOf(name)
	isArriving := o.presence == arriving
	m.mu.Unlock()

	// Were a pod let through first, a later hook would find no such resource on the Node.
	m.opts.NodeChanged()
	m.mu.Lock()
	if isArriving && o.presence == arriving {
		o.presence = present
	}
	m.mu.Unlock()
	m.wakeWaiting()
	for _, uid := range holders {
		m.opts.Wake(uid)
	}
}

// holdersOf returns the pods that have a resource, or were admitted to have it.
func (m *Manager) holdersOf(name v1.ResourceName) (holders []types.UID) {
	for uid, grants := range m.ledger {
		if m.pods[uid] == nil && grants.has(name) {
			holders = append(holders, uid)
		}
	}
	for uid, p := range m.pods {
		if !p.released && slices.ContainsFunc(demandsOf(p.spec), func(d demand) bool { return d.resource == name }) {
			holders = append(holders, uid)
		}
	}
	return holders
}

// withdrawUnused gives up on the overdue resources that no pod needs. Their names are then
// free for other uses.
func (m *Manager) withdrawUnused() {
	// A pod that has yet to be restored may need one, and would start without its devices.
	if !m.sourcesSynced {
		return
	}
	for name, o := range m.offers {
		if o.presence == overdue && len(m.holdersOf(name)) == 0 {
			delete(m.offers, name)
			m.withdrawn.Insert(name)
		}
	}
}

// AmendNode sets the capacity and allocatable of the plugins' resources. It is an Amender of
// package heartbeat, and expects the capacity that the API server has.
//
// On a machine that has never been a node, it also zeroes the extended resources of a Node
// that exists already. They were those of the machine that had its name before.
func (m *Manager) AmendNode(node *v1.Node) {
	m.mu.Lock()
	defer m.mu.Unlock()
	status := &node.Status
	if m.newMachine {
		m.withdrawInherited(node)
	}
	for name := range m.withdrawn {
		if !status.Capacity.Name(name, resource.DecimalSI).IsZero() {
			setCount(&status.Capacity, name, 0)
			setCount(&status.Allocatable, name, 0)
		} else if node.UID != "" {
			m.withdrawn.Delete(name)
			m.markChanged()
		}
	}
	for name, o := range m.offers {
		switch {
		case o.presence == overdue:
			setCount(&status.Capacity, name, 0)
		case o.leader != nil:
			setCount(&status.Capacity, name, len(o.leader.inventory.ids))
		case status.Capacity.Name(name, resource.DecimalSI).IsZero():
			setCount(&status.Capacity, name, len(o.recorded))
		}
		setCount(&status.Allocatable, name, o.inventory().healthyCount)
	}
}

// withdrawInherited gives up on the extended resources that an earlier machine left on the Node.
func (m *Manager) withdrawInherited(node *v1.Node) {
	// Until the API server's Node is known, any that it has come from other amenders.
	if node.UID == "" {
		m.amendedByOthers = sets.KeySet(node.Status.Capacity)
		return
	}
	m.newMachine = false
	for name := range node.Status.Capacity {
		if isExtended(name) && m.offers[name] == nil && !m.amendedByOthers.Has(name) {
			m.withdrawn.Insert(name)
		}
	}
}

func setCount(list *v1.ResourceList, name v1.ResourceName, count int) {
	if *list == nil {
		*list = v1.ResourceList{}
	}
	(*list)[name] = *resource.NewQuantity(int64(count), resource.DecimalSI)
}
