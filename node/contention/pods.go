package contention

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podstatus"
)

// endedPodRetention lets a scrape see what a finished pod died of.
const endedPodRetention = 5 * time.Minute

type pod struct {
	object     *v1.Pod
	serial     podSerial
	cgroup     string // empty while it is not tracked
	cgroupID   cgroupID
	ended      time.Time
	containers map[string]*container
}

// container lasts through restarts.
type container struct {
	running, ended *instance // or nil
	// past is the sum of the instances that have ended.
	past Stats
	// measured is false while there is nothing to show, as for a container in a virtual machine.
	measured bool
	// killed has the IDs of the latest instances whose OOM kills are in past.
	killed []string

	// The totals at the last two checks.
	checked, checkedBefore Stats
	// shared is set if it had no exclusive CPUs at the last check.
	shared         bool
	intruderWarned time.Time
}

type instance struct {
	id       string         // as in a status
	serial   instanceSerial // 0 while it is not tracked
	cgroup   string
	cgroupID cgroupID
	memory   memoryStats // as last read
	missed   int         // checks at which it was not tracked
	// counted is the part of memory that is in the container's past, because a status
	// lost sight of the instance for a while. It is nil if none did.
	counted *memoryStats
}

func (p *pod) ref() PodRef { return PodRef{p.object.Namespace, p.object.Name, p.object.UID} }

func (i *instance) isTracked() bool { return i != nil && i.serial != 0 }

// update takes in a pod's new state, or with nil its removal, and stops tracking
// what has ended.
func (m *Monitor) update(uid types.UID, object *v1.Pod) error {
	p := m.pods[uid]
	if object == nil {
		if p == nil {
			return nil
		}
		delete(m.pods, uid)
		return m.untrack(p)
	}
	if p == nil {
		m.serial++
		p = &pod{serial: podSerial(m.serial), containers: map[string]*container{}}
		m.pods[uid] = p
	}
	p.object = object
	status := &object.Status
	finished := podstatus.Terminal(status)
	if finished && !p.ended.IsZero() {
		return nil
	}
	p.ended = time.Time{} // A static pod's UID can come back.

	var errs []error
	listed := map[string]bool{}
	for s := range podstatus.Containers(status) {
		listed[s.Name] = true
		errs = append(errs, m.updateContainer(p, s))
	}
	for name, c := range p.containers {
		if !listed[name] {
			errs = append(errs, m.endInstance(c))
		}
	}
	if finished {
		p.ended = time.Now()
		errs = append(errs, m.untrack(p))
	}
	return errors.Join(errs...)
}

func (m *Monitor) updateContainer(p *pod, status *v1.ContainerStatus) (err error) {
	c := p.containers[status.Name]
	if c == nil {
		c = &container{}
		p.containers[status.Name] = c
	}
	running := status.State.Running
	if c.running != nil && (running == nil || c.running.id != status.ContainerID) {
		err = m.endInstance(c)
	}
	if c.running == nil && running != nil {
		c.running = &instance{id: status.ContainerID}
		if old := c.ended; old != nil && old.id == status.ContainerID {
			c.running.memory, c.running.counted = old.memory, &old.memory
		}
	}

	// A kill that ends a container takes its cgroup too, and so the count.
	for _, end := range []*v1.ContainerStateTerminated{status.LastTerminationState.Terminated, status.State.Terminated} {
		if end == nil || end.Reason != "OOMKilled" || !c.noteKilled(end.ContainerID) {
			continue
		}
		c.past.OOMKills++
		c.measured = true
	}
	return err
}

// noteKilled remembers as many instances as a status can show, and one to spare. It
// reports whether this one is new.
func (c *container) noteKilled(id string) bool {
	if slices.Contains(c.killed, id) {
		return false
	}
	c.killed = append(c.killed[max(len(c.killed)-2, 0):], id)
	return true
}

// track tells the kernel of a pod's running containers, as far as their cgroups can be found.
func (m *Monitor) track(p *pod, find findPod) error {
	for name, c := range p.containers {
		if c.running == nil || c.running.isTracked() {
			continue
		}
		err := m.trackPod(p, find)
		if err == nil && p.cgroup != "" {
			err = m.trackInstance(p, c)
		}
		if err != nil {
			return fmt.Errorf("tracking container %s of %s: %w", name, p.ref(), err)
		}
	}
	return nil
}

// missing tells once of each instance that has stayed untracked for a whole interval.
func (p *pod) missing() (names []string) {
	for name, c := range p.containers {
		if i := c.running; i != nil && !i.isTracked() {
			if i.missed++; i.missed == 2 {
				names = append(names, name)
			}
		}
	}
	return names
}

// trackPod looks again at a pod that is tracked, since its cgroup may have been made anew.
func (m *Monitor) trackPod(p *pod, find findPod) error {
	if p.cgroup != "" {
		if id, ok := m.cgroups.id(p.cgroup); ok && id == p.cgroupID {
			return nil
		}
		if err := m.untrackPod(p); err != nil {
			return err
		}
	}
	cgroup, found := find(cmp.Or(types.UID(p.object.Annotations[v1.MirrorPodAnnotationKey]), p.object.UID))
	id, exists := m.cgroups.id(cgroup)
	if !found || !exists {
		return nil
	}
	if err := m.kernel.track(id, p.serial, 0); err != nil {
		return err
	}
	p.cgroup, p.cgroupID = cgroup, id
	return nil
}

func (m *Monitor) trackInstance(p *pod, c *container) error {
	i := c.running
	parsed, _ := nodekit.ParseContainerID(i.id)
	cgroup, found := m.cgroups.container(p.cgroup, parsed.ID)
	id, exists := m.cgroups.id(cgroup)
	if !found || !exists {
		return nil
	}
	m.serial++
	if err := m.kernel.track(id, p.serial, instanceSerial(m.serial)); err != nil {
		return err
	}
	i.serial, i.cgroup, i.cgroupID = instanceSerial(m.serial), cgroup, id
	c.measured = true
	return nil
}

// totals adds the running instance to the earlier ones. It fills in no names or offenders.
func (m *Monitor) totals(c *container) (Stats, error) {
	stats, i := c.past, c.running
	if !i.isTracked() {
		return stats, nil
	}
	i.memory = m.cgroups.readMemory(i.cgroup, i.memory)
	stats.addMemory(i.memory.since(i.counted))
	cpu, err := m.kernel.cpuStats(i.serial)
	stats.addCPU(cpu)
	return stats, err
}

// endInstance moves the running instance's figures out of the kernel.
func (m *Monitor) endInstance(c *container) (err error) {
	if i := c.running; i.isTracked() {
		c.past, err = m.totals(c)
		if i.memory.oomKills > 0 {
			c.noteKilled(i.id)
		}
		c.ended = i
		err = errors.Join(err, m.kernel.untrack(i.cgroupID, i.serial))
	}
	c.running = nil
	c.checked.Offenders, c.checkedBefore.Offenders = nil, nil
	return err
}

func (m *Monitor) untrack(p *pod) error {
	var errs []error
	for _, c := range p.containers {
		errs = append(errs, m.endInstance(c))
	}
	return errors.Join(append(errs, m.untrackPod(p))...)
}

func (m *Monitor) untrackPod(p *pod) error {
	if p.cgroup == "" {
		return nil
	}
	p.cgroup = ""
	return m.kernel.untrack(p.cgroupID, 0)
}
