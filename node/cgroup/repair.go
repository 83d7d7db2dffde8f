package cgroup

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

// repairInterval is how often Run looks for what has changed under running pods.
const repairInterval = 5 * time.Second

// runningPods are the prepared pods that have not been released.
type runningPods struct {
	mu   sync.Mutex
	pods map[types.UID]runningPod
}

type runningPod struct {
	pod        *v1.Pod
	containers []nodekit.ContainerID
	// exclusive is what HasExclusiveCPUs said when the pod's quota was last fitted.
	exclusive bool
}

// edit changes the record of a pod, if it has one.
func (r *runningPods) edit(uid types.UID, change func(*runningPod)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if p, ok := r.pods[uid]; ok {
		change(&p)
		r.pods[uid] = p
	}
}

func (r *runningPods) add(p runningPod) {
	r.mu.Lock()
	defer r.mu.Unlock()
	p.containers = r.pods[p.pod.UID].containers
	r.pods[p.pod.UID] = p
}

func (r *runningPods) remove(uid types.UID) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.pods, uid)
}

func (r *runningPods) list() []runningPod {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Values(r.pods))
}

// AmendStatus implements [nodekit.StatusAmender]. It adds nothing, and only notes which
// containers run.
func (m *Manager) AmendStatus(args nodekit.StatusArgs) {
	var running []nodekit.ContainerID
	for i := range args.State.Containers {
		if c := &args.State.Containers[i]; c.Phase == nodekit.ContainerRunning {
			running = append(running, c.ID)
		}
	}
	m.running.edit(args.Pod.UID, func(p *runningPod) {
		p.pod = args.Pod
		p.containers = running
	})
}

func (m *Manager) hasExclusiveCPUs(pod *v1.Pod) bool {
	return m.opts.HasExclusiveCPUs != nil && m.opts.HasExclusiveCPUs(pod)
}

// losesOOMGroup reports whether systemd may clear memory.oom.group, as it does in every
// scope when it is reloaded, and in one whose resources are updated.
func (m *Manager) losesOOMGroup() bool {
	return m.host.v2 && m.opts.Systemd && !m.opts.SingleProcessOOMKill
}

func (m *Manager) repairPods(ctx context.Context) {
	for _, p := range m.running.list() {
		err := m.followExclusiveCPUs(p)
		if m.losesOOMGroup() {
			err = errors.Join(err, m.restoreOOMGroups(p))
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			logr.FromContextOrDiscard(ctx).Error(err, "Could not repair a pod's cgroups", "podUID", p.pod.UID, "retryIn", repairInterval)
		}
	}
}

// followExclusiveCPUs lifts the quota of a pod that has gained CPUs of its own, and
// brings it back for one that has lost them.
func (m *Manager) followExclusiveCPUs(p runningPod) error {
	exclusive := m.hasExclusiveCPUs(p.pod)
	if exclusive == p.exclusive {
		return nil
	}
	d := shrink
	if exclusive {
		d = grow
	}
	defer m.lockPod(p.pod.UID)()
	if err := m.fitCPU(m.PodPath(p.pod), d, m.podValues(p.pod)); err != nil {
		return err
	}
	m.running.edit(p.pod.UID, func(p *runningPod) { p.exclusive = exclusive })
	return nil
}

func (m *Manager) restoreOOMGroups(p runningPod) error {
	for _, id := range p.containers {
		path, err := m.ContainerPath(p.pod, id)
		if err == nil {
			err = m.kernel.groupOOMKills(path)
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}
