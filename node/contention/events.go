package contention

import (
	"slices"
	"strings"
	"time"

	"github.com/nodekit/nodekit/internal/event"
	"github.com/nodekit/nodekit/internal/podspec"
)

const reasonIntruder = "ExclusiveCPUContended"

// topOffenders is how many pods an event or the metrics name for one container.
const topOffenders = 3

// eventInterval is the least time between two events about one container.
const eventInterval = 5 * time.Minute

// due reports whether an event may follow the last of its kind, and if so notes the time.
func due(last *time.Time, now time.Time) bool {
	if !last.IsZero() && now.Sub(*last) < eventInterval {
		return false
	}
	*last = now
	return true
}

// warnOfIntruders is given what happened since the last check. It lets a little
// delay pass, because sandboxes and starting containers are not kept off any CPU.
func (m *Monitor) warnOfIntruders(p *pod, c *container, recent Stats, now time.Time) {
	if m.opts.ExclusiveCPUs == nil {
		return
	}
	spec, ok := podspec.Find(p.object, recent.Container)
	if !ok {
		return
	}
	cpus := m.opts.ExclusiveCPUs(p.object, spec.Container)
	// CPUs that it was given since then may have come after the delay.
	exclusiveThroughout := !c.shared && !cpus.IsEmpty()
	c.shared = cpus.IsEmpty()
	if !exclusiveThroughout || recent.Neighbours.Delay < m.opts.Interval/100 || !due(&c.intruderWarned, now) {
		return
	}
	event.Container(m.opts.Recorder, p.object, recent.Container).Warningf(reasonIntruder,
		"Container %s waited %v in %v for its exclusive CPUs (%s), which ran %s", recent.Container,
		recent.Neighbours.Delay.Round(time.Millisecond), m.opts.Interval, cpus, describe(recent.Offenders, p.object.Namespace))
}

// describe tells of the worst offenders only what a reader in the namespace may know.
func describe(offenders []Offender, namespace string) string {
	const unnamed = "a pod of another namespace"
	var names []string
	for _, o := range offenders[:min(len(offenders), topOffenders)] {
		if o.Pod.Namespace == namespace {
			names = append(names, "pod "+o.Pod.Name)
		} else if !slices.Contains(names, unnamed) {
			names = append(names, unnamed)
		}
	}
	if len(names) == 0 {
		return "a pod that has since gone"
	}
	return strings.Join(names, " and ")
}
