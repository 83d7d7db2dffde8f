package contention

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/cpuset"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
)

// Options configure a [Monitor]. The zero value works, and records no events.
type Options struct {
	// CgroupMount is where the host's cgroups are. Empty means /sys/fs/cgroup.
	CgroupMount string
	// PodsCgroup narrows the search for pods to a cgroup such as "/kubepods.slice".
	// Empty means the whole tree.
	PodsCgroup string

	// Recorder gets the events.
	Recorder nodekit.EventRecorder
	// ExclusiveCPUs returns the CPUs that a container has to itself, as the method
	// of cpumanager.Manager does. It must not call the monitor. Nil means none.
	ExclusiveCPUs func(*v1.Pod, *v1.Container) cpuset.CPUSet
	// Interval is the time between looks for something to warn of. Zero means 10 s.
	Interval time.Duration
}

// Monitor measures the containers of the pods that it is told of. Whatever else
// runs on the host counts as the system. It is safe for concurrent use.
type Monitor struct {
	opts         Options
	cgroups      cgroupTree
	descriptions descriptions
	ran          atomic.Bool

	// pending has a lock of its own, so that SetPod never waits for the kernel.
	pendingMu sync.Mutex
	pending   map[types.UID]*v1.Pod // has nil for a pod that was removed, and is nil after Run
	changed   chan struct{}

	mu      sync.Mutex
	kernel  kernel // nil once Run has returned
	serial  uint64 // the last one given out
	pods    map[types.UID]*pod
	locator podLocator
}

// New loads the eBPF programs, which do nothing until [Monitor.Run] and are freed when
// it returns. If they can't be loaded here, the error wraps [ErrUnavailable].
func New(opts Options) (*Monitor, error) { return newMonitor(opts, loadKernel) }

func newMonitor(opts Options, load func() (kernel, error)) (*Monitor, error) {
	if opts.Interval < 0 {
		return nil, fmt.Errorf("contention: Interval (%v) must not be negative", opts.Interval)
	}
	opts.Interval = cmp.Or(opts.Interval, 10*time.Second)
	opts.PodsCgroup = path.Join("/", opts.PodsCgroup)

	m := &Monitor{
		opts: opts, descriptions: newDescriptions(),
		pending: map[types.UID]*v1.Pod{}, changed: make(chan struct{}, 1), pods: map[types.UID]*pod{},
	}
	var err error
	if m.cgroups, err = openCgroupTree(cmp.Or(opts.CgroupMount, "/sys/fs/cgroup")); err == nil {
		m.kernel, err = load()
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	m.locator = podLocator{tree: m.cgroups, root: opts.PodsCgroup}
	return m, nil
}

// SetPod adds or updates a pod. Its containers are measured from when the status
// shows them running; a nil status means pod.Status. A static pod may be given as
// itself or as its mirror, but not as both. SetPod does not block, and may be
// called before Run. Neither argument may change afterwards.
func (m *Monitor) SetPod(pod *v1.Pod, status *v1.PodStatus) {
	if status != nil {
		pod = &v1.Pod{ObjectMeta: pod.ObjectMeta, Spec: pod.Spec, Status: *status}
	}
	m.enqueue(pod.UID, pod)
}

// RemovePod forgets a pod, if it is known. It does not block.
func (m *Monitor) RemovePod(uid types.UID) { m.enqueue(uid, nil) }

func (m *Monitor) enqueue(uid types.UID, pod *v1.Pod) {
	m.pendingMu.Lock()
	defer m.pendingMu.Unlock()
	if m.pending == nil {
		return
	}
	m.pending[uid] = pod
	background.Notify(m.changed)
}

// Run attaches the programs and measures until ctx ends. It then frees all that
// the monitor has in the kernel, and returns nil. It may be called once.
func (m *Monitor) Run(ctx context.Context) error {
	if m.ran.Swap(true) {
		return errors.New("contention: Run was called twice")
	}
	defer m.stop()
	if err := m.kernel.attach(); err != nil {
		return fmt.Errorf("contention: %w", err)
	}
	ticker := time.NewTicker(m.opts.Interval)
	defer ticker.Stop()
	for {
		var err error
		select {
		case <-ctx.Done():
			return nil
		case <-m.changed:
			err = m.applyPending()
		case <-ticker.C:
			err = m.check()
		}
		if err != nil {
			logr.FromContextOrDiscard(ctx).Error(err, "Some contention goes unmeasured")
		}
	}
}

func (m *Monitor) stop() {
	m.pendingMu.Lock()
	m.pending = nil
	m.pendingMu.Unlock()

	m.mu.Lock()
	defer m.mu.Unlock()
	m.kernel.close()
	m.kernel, m.pods = nil, nil
}

func (m *Monitor) applyPending() error {
	m.pendingMu.Lock()
	pending := m.pending
	m.pending = map[types.UID]*v1.Pod{}
	m.pendingMu.Unlock()

	m.mu.Lock()
	defer m.mu.Unlock()
	var errs []error
	// All that has ended goes first, for a new mirror pod has the cgroups of the old.
	for uid, object := range pending {
		errs = append(errs, m.update(uid, object))
	}
	find := m.locator.begin()
	for uid, object := range pending {
		if object != nil {
			errs = append(errs, m.track(m.pods[uid], find))
		}
	}
	return errors.Join(errs...)
}

// check does the periodic work: it retries, warns, and cleans up.
func (m *Monitor) check() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	now := time.Now()
	var errs []error
	find := m.locator.begin()
	for _, p := range m.pods {
		if err := m.track(p, find); err != nil {
			errs = append(errs, err)
		} else if names := p.missing(); len(names) > 0 {
			errs = append(errs, fmt.Errorf("containers %q of %s have no cgroup below %s", names, p.ref(), path.Join(m.cgroups.unified, m.opts.PodsCgroup)))
		}
		if !p.ended.IsZero() && now.Sub(p.ended) >= endedPodRetention {
			clear(p.containers)
		}
	}
	readings, stale, err := m.read()
	for _, r := range readings {
		m.warnOfIntruders(r.pod, r.container, r.Since(r.container.checked), now)
		r.container.checkedBefore, r.container.checked = r.container.checked, r.Stats
	}
	for _, p := range stale {
		errs = append(errs, m.kernel.forget(p))
	}
	return errors.Join(append(errs, err)...)
}

// Stats reads the totals of every container, in order of namespace, pod and name.
// Those of a finished pod stay for five minutes, or until it is removed. There are
// none unless Run is running. The result is the caller's.
func (m *Monitor) Stats() ([]Stats, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	readings, _, err := m.read()
	var all []Stats
	for _, r := range readings {
		all = append(all, r.Stats)
	}
	slices.SortFunc(all, func(a, b Stats) int {
		return cmp.Or(comparePods(a.Pod, b.Pod), cmp.Compare(a.Container, b.Container))
	})
	return all, err
}

// reading is a container's totals at one moment.
type reading struct {
	Stats
	pod       *pod
	container *container
}

// read also returns the kernel's pairs of which one side has gone.
func (m *Monitor) read() (readings []reading, stale []pair, err error) {
	if m.kernel == nil {
		return nil, nil, nil
	}
	offences, err := m.kernel.offences()
	if err != nil {
		return nil, nil, fmt.Errorf("contention: reading the offenders: %w", err)
	}
	refs := make(map[podSerial]PodRef, len(m.pods))
	victims := map[instanceSerial]int{} // indexes of readings
	for _, p := range m.pods {
		refs[p.serial] = p.ref()
		for name, c := range p.containers {
			if !c.measured {
				continue
			}
			stats, err := m.totals(c)
			if err != nil {
				return nil, nil, fmt.Errorf("contention: reading container %s of %s: %w", name, p.ref(), err)
			}
			if c.running.isTracked() {
				victims[c.running.serial] = len(readings)
			}
			stats.Pod, stats.Container = p.ref(), name
			readings = append(readings, reading{stats, p, c})
		}
	}
	for key, cost := range offences {
		i, hasVictim := victims[key.victim]
		if offender, ok := refs[key.offender]; ok && hasVictim {
			readings[i].Offenders = append(readings[i].Offenders, Offender{offender, cost})
		} else {
			stale = append(stale, key)
		}
	}
	for _, r := range readings {
		slices.SortFunc(r.Offenders, worstFirst)
	}
	return readings, stale, nil
}
