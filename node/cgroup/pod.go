package cgroup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/observe"
)

var _ interface {
	nodekit.Hook
	nodekit.Restorer
	nodekit.Preparer
	nodekit.SandboxConfigurer
	nodekit.ContainerConfigurer
	nodekit.CgroupConfigurer
	nodekit.StatusAmender
	nodekit.Releaser
	nodekit.Cleaner
	nodekit.LeftoverLister
} = (*Manager)(nil)

// RestorePod implements [nodekit.Restorer]. It counts the pod towards its class's shares,
// and the memory that is reserved.
func (m *Manager) RestorePod(_ context.Context, args nodekit.RestoreArgs) {
	m.count(args.Pod)
	m.restoreReserve(args.Pod)
}

// PreparePod implements [nodekit.Preparer]. It makes the pod's cgroup. One that
// already has processes is never shrunk, since its containers may not have been yet.
func (m *Manager) PreparePod(ctx context.Context, args nodekit.PodArgs) error {
	if m.opts.ContainersOnly {
		return nil
	}
	exclusive := m.hasExclusiveCPUs(args.Pod) // A change from here on is repaired.
	if err := observed(ctx, "Create", func() error { return m.preparePod(args.Pod) }); err != nil {
		return &nodekit.WaitError{Reason: "FailedCreatePodContainer", Err: err}
	}
	m.running.add(runningPod{pod: args.Pod, exclusive: exclusive})
	logr.FromContextOrDiscard(ctx).V(2).Info("Prepared the pod's cgroup", "path", m.PodPath(args.Pod))
	return nil
}

func (m *Manager) preparePod(pod *v1.Pod) error {
	defer m.lockPod(pod.UID)()
	path, values := m.PodPath(pod), m.podValues(pod)
	isNew := !m.kernel.exists(path)
	if err := m.kernel.create(path); err != nil {
		return err
	}
	fixed := controls{pids: max(m.opts.PodPIDLimit, 0), hugePages: values.HugePageLimits}
	if isNew {
		// There is nothing to read or lift, and with systemd each write is a round trip.
		fixed.shares, fixed.memory = values.CPUShares, values.MemoryLimit
		if values.CPUQuota > 0 {
			fixed.quota, fixed.period = values.CPUQuota, values.CPUPeriod
		}
		if err := m.kernel.set(path, fixed); err != nil {
			return err
		}
		m.reserveMemoryFor(pod)
		return m.shareWith(pod)
	}

	fixed.pids = cmp.Or(fixed.pids, unlimited)
	if err := m.kernel.set(path, fixed); err != nil {
		return err
	}
	running, err := m.kernel.hasProcesses(path)
	if err != nil {
		return err
	}
	if running {
		return m.fitLocked(pod, grow, v1.ResourceMemory, v1.ResourceCPU)
	}
	// Files in memory outlive processes. They must not keep the pod from starting.
	err = m.fitLocked(pod, grow|shrink, v1.ResourceCPU, v1.ResourceMemory)
	if errors.Is(err, errInUse) {
		return nil
	}
	return err
}

// ConfigureSandbox implements [nodekit.SandboxConfigurer]. It sets the cgroup parent,
// resources and overhead.
func (m *Manager) ConfigureSandbox(_ context.Context, args nodekit.SandboxArgs) error {
	args.Options.CgroupParent = m.PodPath(args.Pod)
	args.Options.Resources = new(m.sandboxValues(args.Pod))
	args.Options.Overhead = &nodekit.CgroupValues{}
	if overhead := args.Pod.Spec.Overhead; len(overhead) > 0 {
		values := args.Options.Overhead
		values.CPUShares = sharesOf(milli(overhead[v1.ResourceCPU]))
		values.CPUQuota, values.CPUPeriod = m.quotaOf(overhead[v1.ResourceCPU])
		values.MemoryLimit = amount(overhead[v1.ResourceMemory])
	}
	return nil
}

// ConfigureContainer implements [nodekit.ContainerConfigurer]. It grows the pod's
// cgroup to the pod that the container is made from.
func (m *Manager) ConfigureContainer(ctx context.Context, args nodekit.ContainerArgs) error {
	m.widenCPUSets(ctx) // A container that is given a CPU which its pod lacks fails to start.
	err := m.fit(ctx, args.Pod, grow, v1.ResourceMemory, v1.ResourceCPU)
	if errors.Is(err, fs.ErrNotExist) { // Somebody removed it, and the runtime would make it without limits.
		return m.preparePod(args.Pod)
	}
	return err
}

// ReleasePod implements [nodekit.Releaser]. It takes the pod out of its class's shares.
func (m *Manager) ReleasePod(ctx context.Context, args nodekit.EndArgs) error {
	m.running.remove(args.UID)
	m.unreserveMemory(args.UID)
	if !m.burstable.set(args.UID, 0) {
		return nil
	}
	// Surplus shares are no reason to hold up a status. The next pod corrects them.
	if err := observed(ctx, "Update", m.shareBurstable); err != nil {
		logr.FromContextOrDiscard(ctx).Error(err, "Failed to lower the CPU shares of Burstable pods")
	}
	return nil
}

// CleanUpPod implements [nodekit.Cleaner]. It kills what is left in the pod's cgroup,
// and removes it.
func (m *Manager) CleanUpPod(ctx context.Context, args nodekit.EndArgs) error {
	if m.opts.ContainersOnly {
		return nil
	}
	m.podLocks.Delete(args.UID) // The pod's other calls have returned.
	return observed(ctx, "Destroy", func() (err error) {
		for _, class := range classes {
			err = errors.Join(err, m.kernel.remove(m.names.pod(class, args.UID)))
		}
		return err
	})
}

// observed shows a change of cgroups to whoever sees the hook's call.
func observed(ctx context.Context, name string, change func() error) error {
	op := nodekit.Operation{Kind: nodekit.OperationCgroup, Name: name}
	return observe.Nested(ctx, op, func(context.Context) error { return change() })
}

// ListLeftovers implements [nodekit.LeftoverLister]. It names every pod that has a cgroup.
func (m *Manager) ListLeftovers(context.Context) ([]types.UID, error) {
	if m.opts.ContainersOnly {
		return nil, nil
	}
	var uids []types.UID
	for _, class := range classes {
		found, err := m.podsIn(class)
		if err != nil {
			return nil, err
		}
		uids = append(uids, found...)
	}
	return uids, nil
}

// podsIn names the pods that have a cgroup in a class.
func (m *Manager) podsIn(class v1.PodQOSClass) ([]types.UID, error) {
	children, err := m.kernel.children(m.QOSPath(class))
	if err != nil {
		return nil, fmt.Errorf("listing the cgroups of %s pods: %w", class, err)
	}
	var uids []types.UID
	for _, name := range children {
		if uid, ok := m.names.podUID(class, name); ok {
			uids = append(uids, uid)
		}
	}
	return uids, nil
}

func (m *Manager) lockPod(uid types.UID) (unlock func()) {
	entry, _ := m.podLocks.LoadOrStore(uid, new(sync.Mutex))
	lock := entry.(*sync.Mutex)
	lock.Lock()
	return lock.Unlock
}
