package cgroup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
)

var errInUse = errors.New("below current usage")

// direction is the ways in which a pod's cgroup may change.
type direction int

const (
	grow direction = 1 << iota
	shrink
)

// allows reports whether a value may change, given how the new compares to the old.
func (d direction) allows(comparison int) bool {
	if comparison > 0 {
		return d&grow != 0
	}
	return comparison < 0 && d&shrink != 0
}

// GrowPod raises the cpu or memory values of a prepared pod's cgroup that are below
// what the pod's spec asks for, and lowers none. It compares with the kernel's, so it is safe
// to repeat.
func (m *Manager) GrowPod(ctx context.Context, pod *v1.Pod, name v1.ResourceName) error {
	return m.fit(ctx, pod, grow, name)
}

// ShrinkPod lowers those that are above, and raises none. It fails rather than set
// a memory limit that the pod's usage has reached.
func (m *Manager) ShrinkPod(ctx context.Context, pod *v1.Pod, name v1.ResourceName) error {
	return m.fit(ctx, pod, shrink, name)
}

func (m *Manager) fit(ctx context.Context, pod *v1.Pod, d direction, resources ...v1.ResourceName) error {
	if m.opts.ContainersOnly {
		return nil
	}
	defer m.lockPod(pod.UID)()
	return observed(ctx, "Update", func() error { return m.fitLocked(pod, d, resources...) })
}

func (m *Manager) fitLocked(pod *v1.Pod, d direction, resources ...v1.ResourceName) error {
	path, want := m.PodPath(pod), m.podValues(pod)
	for _, name := range resources {
		var err error
		switch name {
		case v1.ResourceMemory:
			m.reserveMemoryFor(pod)
			err = m.fitMemory(path, d, want.MemoryLimit)
		case v1.ResourceCPU:
			if err = m.fitCPU(path, d, want); err == nil {
				err = m.shareWith(pod)
			}
		default:
			err = fmt.Errorf("a pod's %s can't be resized", name)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (m *Manager) fitMemory(path string, d direction, want int64) error {
	have, err := m.kernel.memoryLimit(path)
	if err != nil {
		return err
	}
	// The kernel keeps whole pages.
	comparison := cmp.Compare(cmp.Or(want, math.MaxInt64)/m.host.pageSize, cmp.Or(have, math.MaxInt64)/m.host.pageSize)
	if !d.allows(comparison) {
		return nil
	}
	if comparison < 0 {
		usage, err := m.kernel.memoryUsage(path)
		if err != nil {
			return err
		}
		if usage >= want {
			// The usage is left out, or every retry would change the pod's status.
			return fmt.Errorf("cannot decrease memory limits: attempting to set pod memory limit (%d) %w", want, errInUse)
		}
	}
	return m.kernel.set(path, controls{memory: cmp.Or(want, unlimited)})
}

func (m *Manager) fitCPU(path string, d direction, want nodekit.CgroupValues) error {
	have, err := m.kernel.cpu(path)
	if err != nil {
		return err
	}
	var change controls
	if d.allows(cmp.Compare(m.weight(want.CPUShares), have.weight)) {
		change.shares = want.CPUShares
	}
	if d.allows(cmp.Compare(cpus(want.CPUQuota, want.CPUPeriod), cpus(have.quota, have.period))) {
		change.quota, change.period = cmp.Or(want.CPUQuota, unlimited), m.opts.CPUPeriod
	}
	if change.shares == 0 && change.quota == 0 {
		return nil
	}
	return m.kernel.set(path, change)
}

// cpus is how many CPUs a quota keeps busy.
func cpus(quota, period time.Duration) float64 {
	if quota <= 0 {
		return math.Inf(1)
	}
	return float64(quota) / float64(period)
}

// ContainerMemoryUsage returns the bytes charged to a container's cgroup, page cache
// included. If it has no cgroup, the error wraps [io/fs.ErrNotExist].
func (m *Manager) ContainerMemoryUsage(pod *v1.Pod, id nodekit.ContainerID) (int64, error) {
	path, err := m.ContainerPath(pod, id)
	if err != nil {
		return 0, err
	}
	return m.kernel.memoryUsage(path)
}
