package cpumanager

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/go-logr/logr"

	"github.com/nodekit/nodekit/internal/event"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/internal/statefile"
)

// The methods in this file keep the ledger true to the state file and the machine.
// They need Manager.mu.

func (m *Manager) stateFile() string { return filepath.Join(m.opts.RootDir, "cpu_manager_state") }

// CheckStart returns the error that its state file would cause in [Manager.Run]. It changes nothing.
func (m *Manager) CheckStart(context.Context) error {
	if m.opts.RootDir == "" {
		return nil
	}
	return statefile.Check(m.stateFile(), func(data []byte) error {
		_, err := decodeCheckpoint(data)
		return err
	})
}

// load reads the state file, unless it has been, and keeps what is still valid.
func (m *Manager) load(log logr.Logger) error {
	if m.loaded || m.opts.RootDir == "" {
		return nil
	}
	var old checkpoint
	readable, err := statefile.Read(log, m.stateFile(), func(data []byte) (err error) {
		m.saved = data
		old, err = decodeCheckpoint(data)
		return err
	})
	if err != nil {
		return fmt.Errorf("cpumanager: %w", err)
	}
	m.loaded = true
	l := &m.ledger
	if readable && old.policy != l.policy.Name() {
		log.Info("The CPU policy has changed", "from", old.policy, "to", l.policy.Name())
	}
	damaged := m.saved != nil && !readable
	m.freeing = !l.confines() && (damaged || !old.shared.IsEmpty())
	for uid, assigned := range old.pods {
		l.account(uid).assigned = assigned
	}
	m.revokeInvalid(log)
	return nil
}

// save brings the state file up to date.
func (m *Manager) save() error {
	if m.opts.RootDir == "" || m.savedAt == m.ledger.revision {
		return nil
	}
	// While freeing, the old file is the reminder to go on after a crash.
	if m.freeing {
		return nil
	}
	// A policy that confines nothing needs no file of its own.
	if m.saved == nil && !m.ledger.confines() {
		return nil
	}
	if data := m.ledger.checkpoint().encode(); !bytes.Equal(data, m.saved) {
		if err := statefile.Write(m.stateFile(), data); err != nil {
			return fmt.Errorf("saving CPU assignments: %w", err)
		}
		m.saved = data
	}
	m.savedAt = m.ledger.revision
	return nil
}

func (m *Manager) readTopology() (*Topology, error) {
	topology, err := m.opts.Topology()
	if err == nil && (topology == nil || topology.online.IsEmpty()) {
		err = errors.New("cpumanager: Options.Topology returned no CPUs")
	}
	return topology, err
}

// followTopology takes note of CPUs that came or went.
func (m *Manager) followTopology(log logr.Logger) error {
	topology, err := m.readTopology()
	old := m.ledger.topology
	if err != nil || topology == old || slices.Equal(topology.cpus, old.cpus) {
		return err
	}
	if err := m.ledger.setTopology(topology); err != nil {
		return err
	}
	log.Info("The online CPUs have changed", "from", old.online.String(), "to", topology.online.String())
	m.revokeInvalid(log)
	m.wakeRun()
	return nil
}

func (m *Manager) revokeInvalid(log logr.Logger) {
	for uid, taken := range m.ledger.revokeInvalid() {
		for name, cpus := range taken {
			log.Info("A container can't keep its exclusive CPUs", "podUID", uid, "container", name,
				"cpus", cpus.String(), "assignable", m.ledger.pools.Assignable.String())
		}
		m.ledger.pods[uid].short = false // So that a new shortage is reported.
	}
}

// mendAll tries again for the pods that lack CPUs.
func (m *Manager) mendAll(log logr.Logger) error {
	for _, uid := range m.ledger.find((*account).isWanting) {
		m.mend(log, m.ledger.pods[uid])
	}
	return m.save()
}

// mend does its best for a pod that can't be refused, and records what changed.
// Containers for which there are no CPUs run on the shared ones. It reports whether
// any container may now need an update.
func (m *Manager) mend(log logr.Logger, a *account) bool {
	assigned, refusal := m.ledger.propose(a.pod)
	for c := range podspec.All(a.pod) {
		old, now := a.assigned[c.Name].Union(a.revoked[c.Name]), assigned[c.Name]
		subject := event.Container(m.opts.Recorder, a.pod, c.Name)
		switch {
		case same(old, now):
		case old.IsEmpty():
			subject.Normalf("ExclusiveCPUsAssigned", "Container %s now has %s to itself", c.Name, describe(now))
		case now.IsEmpty():
			subject.Warningf("ExclusiveCPUsLost", "Container %s moves from CPUs %s to the shared ones", c.Name, old)
		default:
			subject.Warningf("ExclusiveCPUsMoved", "Container %s moves from CPUs %s to %s", c.Name, old, now)
		}
		// After a lost state file, nothing else says that it has been running without a quota.
		lacking := refusal != nil && c.Kind != podspec.Ephemeral && m.ledger.policy.Demand(a.pod, c.Container) > 0
		if now.IsEmpty() && (lacking || !old.IsEmpty()) {
			a.demoted[c.Name] = true
		} else if !now.IsEmpty() {
			delete(a.demoted, c.Name)
		}
	}
	if refusal != nil && !a.short {
		log.Error(refusal, "A running pod lacks exclusive CPUs, and shares until some are free", "podUID", a.pod.UID)
		event.Pod(m.opts.Recorder, a.pod).Warningf("ExclusiveCPUsUnavailable", "%s", refusal.Message)
	}
	a.short = refusal != nil
	clear(a.revoked)
	return m.ledger.assign(a, assigned) || len(a.demoted) > 0
}
