package cgroup

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"time"

	"github.com/go-logr/logr"
)

// cpusetInterval is how often Run looks for CPUs that came back online.
const cpusetInterval = 10 * time.Second

// cpusetWatch is what the last call of widenCPUSets found.
type cpusetWatch struct {
	mu sync.Mutex
	// settled means that no cgroup lacked a CPU. One that is made while the others are
	// widened may copy the old set, so it takes a walk that changes nothing.
	settled bool
	failure string
}

// losesCPUs reports whether hotplug narrows the manager's cgroups. Cgroup v1 takes a CPU
// that goes offline out of every cpuset, and gives it back only to the root.
func (m *Manager) losesCPUs() bool { return !m.host.v2 && !m.opts.ContainersOnly }

// widenCPUSets gives kubepods, the classes and the pods all the CPUs of their parents.
// They lose a CPU together, so as a rule it only has to compare kubepods with the root.
func (m *Manager) widenCPUSets(ctx context.Context) {
	if !m.losesCPUs() {
		return
	}
	w := &m.cpusets
	w.mu.Lock()
	defer w.mu.Unlock()
	var failure error
	changed := false
	widen := func(path string) {
		widened, err := m.kernel.inheritCPUs(path)
		changed = changed || widened
		if failure == nil && err != nil && !errors.Is(err, fs.ErrNotExist) {
			failure = fmt.Errorf("cgroup %s: %w", path, err)
		}
	}
	if widen(m.NodePath()); w.settled && !changed && failure == nil {
		return
	}
	for _, class := range classes {
		widen(m.QOSPath(class))
		uids, err := m.podsIn(class)
		if failure == nil {
			failure = err
		}
		for _, uid := range uids {
			widen(m.names.pod(class, uid))
		}
	}
	w.settled = !changed && failure == nil
	if failure == nil {
		w.failure = ""
	} else if w.failure != failure.Error() {
		w.failure = failure.Error()
		logr.FromContextOrDiscard(ctx).Error(failure, "Pods can't use all CPUs yet", "retryIn", cpusetInterval)
	}
}
