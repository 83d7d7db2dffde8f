package csi

import (
	"context"
	"fmt"
	"slices"
	"time"

	storagev1 "k8s.io/api/storage/v1"

	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/registration"
)

const (
	// departureDelay is how long the cluster is not told that a driver has gone. That
	// covers a quick restart of the driver, and the agent's own end.
	departureDelay = 2 * time.Second
	// returnDelay is how long the drivers that an earlier agent had may take to register again.
	returnDelay = 30 * time.Second
)

// driver is the instances that have registered under one name. The manager's lock guards it.
type driver struct {
	// instances are in the order of their age, the newest last.
	instances []*instance
	// info is what the cluster is told. It is nil once the driver has gone.
	info *nodeInfo
	// capabilities are those of the last instance in use.
	capabilities []capability
	// storage is nil while its backends are not checked.
	storage *storageChecks
}

// Register adds an instance of a driver, and uses it for as long as ctx lasts. During an
// upgrade, the newest instance that is connected gets the calls.
func (m *Manager) Register(ctx context.Context, plugin registration.Plugin) (deregister func(), err error) {
	in, err := m.connect(ctx, plugin)
	if err != nil {
		return nil, fmt.Errorf("CSI driver %.63q: %w", plugin.Name, err)
	}
	m.watchDriverObjects()
	m.changeDriver(plugin.Name, func(d *driver) {
		d.instances = append(d.instances, in)
		slices.SortStableFunc(d.instances, func(a, b *instance) int { return a.plugin.Since.Compare(b.plugin.Since) })
	})

	ctx, cancel := context.WithCancel(ctx)
	in.running.Go(func() { m.followLimit(ctx, in) })
	in.running.Go(func() {
		m.followConnection(ctx, in)
		m.changeDriver(plugin.Name, func(d *driver) {
			d.instances = slices.DeleteFunc(d.instances, func(other *instance) bool { return other == in })
		})
		m.tasks.Go(func(ctx context.Context) { m.announceDeparture(ctx, plugin.Name) })
	})
	return func() {
		cancel()
		in.running.Wait()
		in.conn.Close()
	}, nil
}

func (m *Manager) announceDeparture(ctx context.Context, name string) {
	if background.Sleep(ctx, departureDelay) != nil {
		return
	}
	m.changeDriver(name, func(d *driver) {
		if len(d.instances) == 0 {
			d.info = nil
		}
	})
}

// awaitEarlierDrivers has the cluster forget the drivers that left while no agent ran.
func (m *Manager) awaitEarlierDrivers(ctx context.Context) {
	if background.Sleep(ctx, returnDelay) == nil {
		m.change(func() { m.driversAreKnown = true })
		m.announceDrivers()
	}
}

func (m *Manager) announceDrivers() {
	background.Notify(m.csiNodeOutdated)
	m.node.Wake()
}

// changeDriver edits a driver, and tells its volumes and the cluster what has come of that.
func (m *Manager) changeDriver(name string, edit func(*driver)) {
	m.mu.Lock()
	d := m.drivers[name]
	if d == nil {
		d = &driver{}
		m.drivers[name] = d
	}
	oldLeader, oldInfo := d.leader(), d.info
	edit(d)
	if count := len(d.instances); count > 0 {
		d.info = d.instances[count-1].info
	}
	if leader := d.leader(); leader != oldLeader {
		if leader != nil {
			d.capabilities = leader.capabilities
		}
		m.retryVolumesOf(name)
		if m.showsStorageHealth {
			// The driver may have turned out to make no such reports.
			background.Notify(m.csiNodeOutdated)
		}
	}
	m.planStorageChecks(name, d)
	changed := d.info != oldInfo
	m.mu.Unlock()
	if changed {
		m.announceDrivers()
	}
}

// leader returns the instance in use, or nil.
func (d *driver) leader() *instance {
	for _, in := range slices.Backward(d.instances) {
		if in.absence == nil {
			return in
		}
	}
	return nil
}

// retryVolumesOf is for a change of a driver that may cure a failure. The caller holds the lock.
func (m *Manager) retryVolumesOf(driver string) {
	for _, v := range m.volumes {
		if v.driver == driver {
			v.retryNow()
			m.replan(v)
		}
	}
}

// sessionWith returns what is known of a driver now. The caller holds the lock.
func (m *Manager) sessionWith(name string) session {
	s := session{name: name, spec: m.driverObjects[name], observer: m.opts.Observer}
	if s.spec == nil && m.driverObjects != nil {
		s.spec = &storagev1.CSIDriverSpec{}
	}
	d := m.drivers[name]
	if d != nil {
		s.capabilities = d.capabilities
	}
	switch {
	case d == nil, len(d.instances) == 0:
		// Alerts and searches go by the kubelet's words.
		s.absence = fmt.Errorf("driver name %s not found in the list of registered CSI drivers", name)
	case d.leader() == nil:
		s.absence = d.instances[len(d.instances)-1].absence
	default:
		s.client = d.leader().client
	}
	return s
}
