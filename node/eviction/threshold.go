package eviction

import (
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

// Signal is something of which a node has a limited amount.
type Signal string

// The signals, under the names that the kubelet's configuration gives them.
const (
	// MemoryAvailable is the node's memory less its working set.
	MemoryAvailable Signal = "memory.available"
	// AllocatableMemoryAvailable is the limit of the pods' cgroup less its working set.
	AllocatableMemoryAvailable Signal = "allocatableMemory.available"
	// PIDAvailable is how many more processes or threads can be started.
	PIDAvailable Signal = "pid.available"
	// NodeFSAvailable and NodeFSInodesFree describe the filesystem of pods' volumes and logs.
	NodeFSAvailable  Signal = "nodefs.available"
	NodeFSInodesFree Signal = "nodefs.inodesFree"
	// ImageFSAvailable and ImageFSInodesFree describe the filesystem of the runtime's images.
	ImageFSAvailable  Signal = "imagefs.available"
	ImageFSInodesFree Signal = "imagefs.inodesFree"
)

const (
	resourceInodes v1.ResourceName = "inodes"
	resourcePIDs   v1.ResourceName = "pids"
)

// resource returns what the signal measures, or "" if it is unknown.
func (s Signal) resource() v1.ResourceName {
	switch s {
	case MemoryAvailable, AllocatableMemoryAvailable:
		return v1.ResourceMemory
	case PIDAvailable:
		return resourcePIDs
	case NodeFSAvailable, ImageFSAvailable:
		return v1.ResourceEphemeralStorage
	case NodeFSInodesFree, ImageFSInodesFree:
		return resourceInodes
	default:
		return ""
	}
}

func (s Signal) condition() v1.NodeConditionType {
	switch s.resource() {
	case v1.ResourceMemory:
		return v1.NodeMemoryPressure
	case resourcePIDs:
		return v1.NodePIDPressure
	default:
		return v1.NodeDiskPressure
	}
}

// format spells an amount of the signal's resource for people.
func (s Signal) format(amount int64) string {
	if name := s.resource(); name == resourceInodes || name == resourcePIDs {
		return fmt.Sprint(amount)
	}
	return resource.NewQuantity(amount, resource.BinarySI).String()
}

// Level is a fixed amount plus a share of the capacity. Usually one of them is zero.
type Level struct {
	// Amount is in bytes, inodes or process IDs.
	Amount int64
	// Fraction is from 0 to 1.
	Fraction float32
}

// Of returns the amount for a capacity. It rounds as the kubelet does, so that a node's
// allocatable stays the same when it changes agents.
func (l Level) Of(capacity int64) int64 {
	return l.Amount + int64(float64(capacity)*float64(l.Fraction))
}

func (l Level) valid() bool {
	return l.Amount >= 0 && l.Amount <= 1<<60 && l.Fraction >= 0 && l.Fraction <= 1
}

// Threshold says how low a signal may fall.
type Threshold struct {
	Signal Signal
	Level  Level
	// MinReclaim is how far above Level the signal must rise before the manager,
	// once it has begun to act, stops.
	MinReclaim Level
	// GracePeriod, if positive, makes the threshold soft: it must be crossed for
	// that long, and its victims get time to stop. See [Options.MaxPodGracePeriod].
	GracePeriod time.Duration
}

func (t Threshold) validate() error {
	switch {
	case t.Signal.resource() == "":
		return fmt.Errorf("unknown signal %q", t.Signal)
	case !t.Level.valid() || !t.MinReclaim.valid():
		return fmt.Errorf("%s: an Amount must be from 0 to 1<<60, and a Fraction from 0 to 1", t.Signal)
	case t.GracePeriod < 0:
		return fmt.Errorf("%s: GracePeriod is negative", t.Signal)
	}
	return nil
}

// urgency orders evictions. One waits only for others that are at least as urgent.
type urgency int

const (
	softUrgency urgency = iota + 1
	diskUrgency
	pidUrgency
	memoryUrgency
)

func (t Threshold) urgency() urgency {
	switch {
	case t.GracePeriod > 0:
		return softUrgency
	case t.Signal.condition() == v1.NodeMemoryPressure:
		return memoryUrgency
	case t.Signal.condition() == v1.NodePIDPressure:
		return pidUrgency
	default:
		return diskUrgency
	}
}

// reading is the value of a signal.
type reading struct{ available, capacity int64 }

// readings lack the signals that could not be read.
type readings map[Signal]reading

// alarm is a threshold, and what it has seen.
type alarm struct {
	Threshold
	// since is when the present crossing began, or zero. last is the latest reading
	// that showed any crossing.
	since, last time.Time
	// due means that the present crossing has outlasted the grace period.
	due bool
}

// after returns the alarm as a reading leaves it.
func (a alarm) after(r reading, now time.Time) alarm {
	level := a.Level.Of(r.capacity)
	if a.due {
		level += a.MinReclaim.Of(r.capacity)
	}
	if r.available >= level {
		return alarm{Threshold: a.Threshold, last: a.last}
	}
	if a.since.IsZero() {
		a.since = now
	}
	a.last, a.due = now, now.Sub(a.since) >= a.GracePeriod
	return a
}

// alarms do no I/O and read no clock.
type alarms []alarm

// update returns the most urgent threshold that calls for action, or nil. A signal
// that could not be read calls for none.
func (as alarms) update(values readings, now time.Time) (due *Threshold) {
	for i := range as {
		a := &as[i]
		r, ok := values[a.Signal]
		if !ok {
			continue
		}
		*a = a.after(r, now)
		if !a.due {
			continue
		}
		if due == nil || outranks(a.Threshold, *due) {
			due = &a.Threshold
		}
	}
	return due
}

// outranks puts memory first among soft thresholds too.
func outranks(a, b Threshold) bool {
	if a.urgency() != b.urgency() {
		return a.urgency() > b.urgency()
	}
	return a.Signal.resource() == v1.ResourceMemory
}

// pressure says, for each condition that has a threshold, whether it holds.
func (as alarms) pressure(now time.Time, transition time.Duration) map[v1.NodeConditionType]bool {
	under := map[v1.NodeConditionType]bool{}
	for _, a := range as {
		condition := a.Signal.condition()
		crossedLately := !a.last.IsZero() && now.Sub(a.last) < transition
		under[condition] = under[condition] || crossedLately
	}
	return under
}

// measured reports whether values has every signal that could raise the condition.
func (as alarms) measured(condition v1.NodeConditionType, values readings) bool {
	for _, a := range as {
		if _, read := values[a.Signal]; !read && a.Signal.condition() == condition {
			return false
		}
	}
	return true
}

// headroom is how much more memory can be used before a further threshold is
// crossed. It reports false if there is none left to cross.
func (as alarms) headroom(values readings) (bytes int64, ok bool) {
	for _, a := range as {
		if r, read := values[a.Signal]; read && a.since.IsZero() && a.Signal.resource() == v1.ResourceMemory {
			if room := r.available - a.Level.Of(r.capacity); !ok || room < bytes {
				bytes, ok = room, true
			}
		}
	}
	return bytes, ok
}
