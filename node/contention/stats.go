package contention

import (
	"cmp"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// Stats are the totals of one container, over all its instances that the monitor
// has seen. Times are summed over threads, so they can grow faster than the clock.
type Stats struct {
	Pod       PodRef
	Container string

	// Waits has the length of each wait for a CPU, less what the quota caused.
	Waits Histogram
	// Self is the doing of the container's own pod, and Neighbours of other pods.
	Self, Neighbours Cost
	// System is the doing of what is in no pod, and the time that an idle CPU takes to wake.
	System Cost
	// Quota is the doing of the CPU limit of the container, or of a cgroup above it.
	Quota Cost
	// Offenders divide Neighbours by pod, the greatest delay first. They cover only
	// the running instance, and only pods that are still there.
	Offenders []Offender

	// MemoryStall is how long at least one thread was stalled on memory, and
	// FullMemoryStall how long all that had work were. They stay 0 without PSI.
	MemoryStall, FullMemoryStall time.Duration
	// OOMKills counts the processes killed for lack of memory. A kill that ends the
	// container takes the cgroup's count with it, and may then add only one, or none
	// if that instance has outlived an earlier kill. It may also add none if the runtime
	// misses it, as containerd sometimes does under the systemd cgroup driver.
	OOMKills uint64
}

// PodRef names a pod.
type PodRef struct {
	Namespace, Name string
	UID             types.UID
}

// String returns "namespace/name".
func (p PodRef) String() string { return p.Namespace + "/" + p.Name }

// Cost is what one cause did to a container.
type Cost struct {
	// Delay is the time that threads were ready to run, and did not.
	Delay time.Duration
	// Preemptions counts the times that a thread lost its CPU while it still had work.
	Preemptions uint64
}

// Offender is a pod, and what it cost a container of another.
type Offender struct {
	Pod PodRef
	Cost
}

// Since returns what was added after an earlier reading of the same container.
// Pods that added nothing are not among its offenders.
func (s Stats) Since(earlier Stats) Stats {
	for i, count := range earlier.Waits.counts {
		s.Waits.counts[i] = growth(count, s.Waits.counts[i])
	}
	s.Self, s.Neighbours = s.Self.since(earlier.Self), s.Neighbours.since(earlier.Neighbours)
	s.System, s.Quota = s.System.since(earlier.System), s.Quota.since(earlier.Quota)
	s.MemoryStall = growth(earlier.MemoryStall, s.MemoryStall)
	s.FullMemoryStall = growth(earlier.FullMemoryStall, s.FullMemoryStall)
	s.OOMKills = growth(earlier.OOMKills, s.OOMKills)

	before := costsByPod(earlier.Offenders)
	var offenders []Offender
	for _, o := range s.Offenders {
		if o.Cost = o.since(before[o.Pod]); o.Cost != (Cost{}) {
			offenders = append(offenders, o)
		}
	}
	slices.SortFunc(offenders, worstFirst)
	s.Offenders = offenders
	return s
}

func (s *Stats) addCPU(cpu cpuStats) {
	s.Waits = s.Waits.plus(cpu.waits)
	s.Self, s.Neighbours = s.Self.plus(cpu.self), s.Neighbours.plus(cpu.neighbours)
	s.System, s.Quota = s.System.plus(cpu.system), s.Quota.plus(cpu.quota)
}

func (s *Stats) addMemory(memory memoryStats) {
	s.MemoryStall += memory.someStall
	s.FullMemoryStall += memory.fullStall
	s.OOMKills += memory.oomKills
}

func costsByPod(offenders []Offender) map[PodRef]Cost {
	costs := make(map[PodRef]Cost, len(offenders))
	for _, o := range offenders {
		costs[o.Pod] = o.Cost
	}
	return costs
}

func worstFirst(a, b Offender) int {
	return cmp.Or(cmp.Compare(b.Delay, a.Delay), cmp.Compare(b.Preemptions, a.Preemptions), comparePods(a.Pod, b.Pod))
}

func comparePods(a, b PodRef) int {
	return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name), cmp.Compare(a.UID, b.UID))
}

func (c Cost) plus(other Cost) Cost {
	return Cost{c.Delay + other.Delay, c.Preemptions + other.Preemptions}
}

func (c Cost) since(earlier Cost) Cost {
	return Cost{growth(earlier.Delay, c.Delay), growth(earlier.Preemptions, c.Preemptions)}
}

// growth takes a counter that has fallen to have begun again at zero.
func growth[T uint64 | time.Duration](earlier, later T) T {
	if later < earlier {
		return later
	}
	return later - earlier
}
