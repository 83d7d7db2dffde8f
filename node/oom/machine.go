package oom

import (
	"time"

	"github.com/nodekit/nodekit/internal/event"
)

// maxNamedVictims is how many SystemOOM events are recorded at once. One more has the rest.
const maxNamedVictims = 5

// machineKills finds the times that the machine ran out. As with the kubelet, each has one
// victim, even if the rest of its cgroup is killed with it.
type machineKills struct {
	// inGroup means that the log is telling of the rest of a victim's cgroup.
	inGroup bool
	// lastMember is the latest kill, if it was machine-wide and taken for one of that rest.
	lastMember *process

	// The Node has had no event about these.
	named    []process
	more     int
	schedule schedule
}

// see is given each of the log's messages.
func (m *machineKills) see(message any) {
	switch message := message.(type) {
	case killerInvoked, victimChosen:
		m.inGroup = false
		m.lastMember = nil
	case groupKilled:
		// In a storm, only this shows that the last kill was the first of another group.
		if m.lastMember != nil {
			m.add(*m.lastMember)
		}
		m.inGroup = true
		m.lastMember = nil
	case processKilled:
		m.lastMember = nil
		if !message.machineWide {
			return
		}
		if m.inGroup {
			m.lastMember = &message.process
		} else {
			m.add(message.process)
		}
	}
}

func (m *machineKills) add(victim process) {
	if len(m.named) < maxNamedVictims {
		m.named = append(m.named, victim)
	} else {
		m.more++
	}
	m.schedule.notice(time.Now())
}

func (m *machineKills) report(node event.Subject) {
	for _, victim := range m.named {
		node.Warningf(event.SystemOOM, "System OOM encountered, victim process: %s, pid: %d", victim.name, victim.pid)
	}
	if m.more > 0 {
		node.Warningf(event.SystemOOM, "System OOM encountered, further victim processes: %d", m.more)
	}
	m.named = nil
	m.more = 0
	m.schedule.done(time.Now())
}
