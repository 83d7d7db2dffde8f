package cgroup

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/memorycgroup"
	"github.com/nodekit/nodekit/internal/writable"
)

const resourcePID v1.ResourceName = "pid"

// limitRetryInterval is how often Run tries to give kubepods its memory limit.
const limitRetryInterval = time.Minute

// planNode computes the controls of kubepods and of the enforced reservations.
func (m *Manager) planNode(capacity v1.ResourceList) error {
	for _, level := range m.opts.Enforce {
		switch level {
		case None:
		case Pods, SystemReserved, SystemReservedCompressible, KubeReserved, KubeReservedCompressible:
			if m.opts.ContainersOnly {
				return fmt.Errorf("enforcing %q: there are no cgroups above containers", level)
			}
		default:
			return fmt.Errorf("enforcing %q: no such level", level)
		}
	}
	m.reserved = map[string]controls{}
	if err := errors.Join(
		m.planReservation(m.opts.System, SystemReserved, SystemReservedCompressible),
		m.planReservation(m.opts.Kube, KubeReserved, KubeReservedCompressible),
	); err != nil {
		return err
	}

	left := capacity.DeepCopy()
	left[resourcePID] = *resource.NewQuantity(m.host.pids, resource.DecimalSI)
	if slices.Contains(m.opts.Enforce, Pods) {
		for _, name := range []v1.ResourceName{v1.ResourceCPU, v1.ResourceMemory, resourcePID} {
			total, rest := left[name], left[name].DeepCopy()
			rest.Sub(m.opts.System.Resources[name])
			rest.Sub(m.opts.Kube.Resources[name])
			// Pods can run on the fewest shares, but not without memory or processes.
			usedUp := rest.IsZero() && name != v1.ResourceCPU
			if rest.Sign() < 0 || usedUp {
				return fmt.Errorf("the reservations leave pods no %s: the node has %s", name, &total)
			}
			left[name] = rest
		}
	}
	m.allocatable = controlsOf(left)
	m.allocatable.hugePages = m.hugePageLimits(left)
	return nil
}

func (m *Manager) planReservation(r Reservation, whole, compressible Enforcement) error {
	for name, quantity := range r.Resources {
		if quantity.Sign() < 0 {
			return fmt.Errorf("%s has a negative amount of %s", whole, name)
		}
	}
	values, level := controlsOf(r.Resources), whole
	if !slices.Contains(m.opts.Enforce, whole) {
		values, level = controls{shares: values.shares}, compressible
	}
	if !slices.Contains(m.opts.Enforce, level) {
		return nil
	}
	path, err := m.names.resolve(r.Cgroup)
	switch {
	case err != nil:
		return fmt.Errorf("enforcing %q: %w", level, err)
	case path == "/":
		return fmt.Errorf("enforcing %q: the reservation needs a cgroup other than the root", level)
	case within(path, m.NodePath()):
		return fmt.Errorf("enforcing %q: its cgroup %s is among those of the pods, %s", level, path, m.NodePath())
	case within(m.NodePath(), path) && level == whole: // All pods would be held to the reservation.
		return fmt.Errorf("enforcing %q: its cgroup %s holds that of the pods, %s", level, path, m.NodePath())
	}
	if other, shared := m.reserved[path]; shared {
		values = controls{
			shares: min(values.shares+other.shares, maxShares),
			memory: sumOfLimits(values.memory, other.memory), pids: sumOfLimits(values.pids, other.pids),
		}
	}
	m.reserved[path] = values
	return nil
}

// sumOfLimits is zero, for no limit, if either is.
func sumOfLimits(a, b int64) int64 {
	if a == 0 || b == 0 {
		return 0
	}
	return a + b
}

func within(path, ancestor string) bool { return strings.HasPrefix(path+"/", ancestor+"/") }

func controlsOf(list v1.ResourceList) controls {
	values := controls{memory: amount(list[v1.ResourceMemory]), pids: amount(list[resourcePID])}
	if cpu, ok := list[v1.ResourceCPU]; ok {
		values.shares = sharesOf(milli(cpu))
	}
	return values
}

// Setup makes or adopts kubepods and the QoS cgroups, and enforces the reservations.
// Call it once, before the manager is used as a hook.
func (m *Manager) Setup(ctx context.Context) error {
	if !m.opts.ContainersOnly {
		if err := m.setUp(ctx); err != nil {
			return fmt.Errorf("cgroup: %w", err)
		}
	}
	// Only now is there sure to be a cgroup that shows it.
	m.limitsSwap = m.kernel.limitsSwap(m.NodePath())
	return nil
}

// Check returns the error that [Manager.Setup] would, as far as that can be told without
// changing anything. The cgroups toBeMade, and their parents, will exist by then.
func (m *Manager) Check(toBeMade ...string) error {
	if m.opts.ContainersOnly {
		return nil
	}
	err := m.checkParents(toBeMade)
	if dir := m.kernel.dir("memory", m.NodePath()); err == nil && dir != "" {
		err = writable.Dir(dir)
	}
	if err != nil {
		return fmt.Errorf("cgroup: %w", err)
	}
	return nil
}

// checkParents returns an error for each cgroup that is the host's to make, and is missing.
func (m *Manager) checkParents(toBeMade []string) error {
	isMissing := func(cgroup string) bool {
		comesWith := func(made string) bool { return within(path.Join("/", made), cgroup) }
		return !m.kernel.exists(cgroup) && !slices.ContainsFunc(toBeMade, comesWith)
	}
	var errs []error
	if isMissing(m.names.root) {
		errs = append(errs, fmt.Errorf("the cgroup root %s does not exist", m.names.root))
	}
	for _, cgroup := range slices.Sorted(maps.Keys(m.reserved)) {
		if isMissing(cgroup) {
			errs = append(errs, fmt.Errorf("the reserved cgroup %s does not exist", cgroup))
		}
	}
	return errors.Join(errs...)
}

func (m *Manager) setUp(ctx context.Context) error {
	if err := m.checkParents(nil); err != nil {
		return err
	}
	for path, values := range m.reserved {
		if err := m.kernel.set(path, values); err != nil {
			return err
		}
	}
	node := m.allocatable
	node.memory = 0
	initial := map[v1.PodQOSClass]controls{v1.PodQOSGuaranteed: node, v1.PodQOSBestEffort: {shares: minShares}}
	for _, class := range classes {
		if err := m.kernel.create(m.QOSPath(class)); err != nil {
			return err
		}
		if err := m.kernel.set(m.QOSPath(class), initial[class]); err != nil {
			return err
		}
		if err := m.kernel.bequeathCPUs(m.QOSPath(class)); err != nil {
			return err
		}
	}
	m.limitNodeMemory(ctx)
	m.widenCPUSets(ctx)
	return errors.Join(m.liftClassLimits(), m.inheritBurstable())
}

// Run keeps the cgroups right until ctx ends, and then returns nil. It follows pods that
// gain or lose exclusive CPUs, and restores memory.oom.group when systemd clears it.
//
// It also makes up for two traits of cgroup v1. That refuses to lower the limit of kubepods or
// a class while pods use more, as they may after a reservation was raised, and it leaves a CPU
// that comes back online out of the cpusets.
func (m *Manager) Run(ctx context.Context) error {
	var retryLimit, retryReserve, checkCPUs, repair <-chan time.Time
	if m.opts.HasExclusiveCPUs != nil || m.losesOOMGroup() {
		repair = time.Tick(repairInterval)
	}
	if m.losesCPUs() {
		checkCPUs = time.Tick(cpusetInterval)
	}
	for {
		if retryLimit == nil && m.overLimit.Load() {
			retryLimit = time.After(limitRetryInterval)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-retryLimit:
			retryLimit = nil
			m.limitNodeMemory(ctx)
		case <-m.reserve.unmet:
			if retryReserve == nil {
				retryReserve = time.After(0)
			}
		case <-retryReserve:
			retryReserve = nil
			if !m.limitClasses(ctx) {
				retryReserve = time.After(limitRetryInterval)
			}
		case <-checkCPUs:
			m.widenCPUSets(ctx)
		case <-repair:
			m.repairPods(ctx)
		}
	}
}

func (m *Manager) limitNodeMemory(ctx context.Context) {
	err := m.kernel.set(m.NodePath(), controls{memory: m.allocatable.memory})
	m.overLimit.Store(err != nil)
	if err != nil {
		logr.FromContextOrDiscard(ctx).Error(err, "Pods are not yet held to the node's allocatable memory", "retryIn", limitRetryInterval)
	}
}

// MemoryQoS reads memory.min, memory.low and memory.high of a cgroup on cgroup v2.
func (m *Manager) MemoryQoS(path string) (nodekit.MemoryQoS, error) {
	resolved, err := m.names.resolve(path)
	if err != nil {
		return nodekit.MemoryQoS{}, err
	}
	return memorycgroup.Read(m.kernel.dir("memory", resolved))
}

// MemoryQoSMark returns what [Manager.SetMemoryQoSMark] has stored, or "".
func (m *Manager) MemoryQoSMark() (string, error) {
	if m.opts.ContainersOnly {
		return "", nil
	}
	return memorycgroup.Mark(m.kernel.dir("memory", m.NodePath()))
}

// SetMemoryQoSMark stores a short text for as long as kubepods exists.
func (m *Manager) SetMemoryQoSMark(mark string) error {
	if m.opts.ContainersOnly {
		return nil
	}
	return memorycgroup.SetMark(m.kernel.dir("memory", m.NodePath()), mark)
}

// SetMemoryQoS writes memory.min, memory.low and memory.high. Zero is neutral for each.
// The path is that of kubepods, a QoS class or a pod, or else the Cgroup of an enforced
// [Reservation]. The error wraps [fs.ErrNotExist] if the cgroup is gone, and
// [errors.ErrUnsupported] on cgroup v1.
func (m *Manager) SetMemoryQoS(_ context.Context, path string, values nodekit.MemoryQoS) error {
	if !m.host.v2 {
		return fmt.Errorf("memory QoS needs cgroup v2: %w", errors.ErrUnsupported)
	}
	if min(values.Min, values.Low, values.High) < 0 {
		return fmt.Errorf("memory QoS of %s: a value is negative", path)
	}
	resolved, err := m.names.resolve(path)
	if err != nil {
		return err
	}
	if _, reserved := m.reserved[resolved]; !reserved && (m.opts.ContainersOnly || !within(resolved, m.NodePath())) {
		return fmt.Errorf("cgroup %q holds neither pods nor an enforced reservation", path)
	}
	// systemd would keep the values for a slice that is not there.
	if !m.kernel.exists(resolved) {
		return fmt.Errorf("cgroup %s: %w", resolved, fs.ErrNotExist)
	}
	files := map[string]string{
		"memory.min": strconv.FormatInt(values.Min, 10), "memory.low": strconv.FormatInt(values.Low, 10), "memory.high": "max",
	}
	if values.High > 0 {
		files["memory.high"] = strconv.FormatInt(values.High, 10)
	}
	return m.kernel.set(resolved, controls{files: files})
}
