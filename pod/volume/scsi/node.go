package scsi

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit"
)

// attachWait is how long a pod waits for the controller before it is told so.
const attachWait = time.Minute

func uniqueName(t transport, r *request) v1.UniqueVolumeName {
	return v1.UniqueVolumeName(t.pluginName() + "/" + r.id)
}

// AmendNode sets the iSCSI and Fibre Channel volumes in the Node's volumesInUse, and leaves
// the others. The Node must have the result of earlier calls, as the API server last had it.
func (m *Manager) AmendNode(node *v1.Node) {
	m.mu.Lock()
	defer m.mu.Unlock()
	inUse := sets.New[v1.UniqueVolumeName]()
	for _, d := range m.disks {
		for _, r := range d.claims {
			inUse.Insert(uniqueName(d.transport, r))
		}
	}
	for _, name := range node.Status.VolumesInUse {
		if !inUse.Has(name) && !m.isReleased(name) {
			inUse.Insert(name)
		}
	}
	if !inUse.Equal(sets.New(node.Status.VolumesInUse...)) {
		node.Status.VolumesInUse = sets.List(inUse)
	}
}

// isReleased reports whether a name is that of a disk which the node certainly does not have.
// The caller holds the lock.
func (m *Manager) isReleased(name v1.UniqueVolumeName) bool {
	for _, t := range m.transports {
		id, isOwn := strings.CutPrefix(string(name), t.pluginName()+"/")
		if !isOwn {
			continue
		}
		for _, d := range m.disks {
			if d.transport == t && t.identifies(id, d.dir) {
				return false
			}
		}
		return m.disks != nil
	}
	return false
}

// awaitAttachment is the node's half of a lock. The controller gives a ReadWriteOnce volume to
// one node at a time, and takes none away that is in volumesInUse.
func (m *Manager) awaitAttachment(ctx context.Context, name v1.UniqueVolumeName, pod *v1.Pod) error {
	// A static pod has only inline volumes, which the controller gives to every node that asks.
	if m.opts.Node == nil || nodekit.IsStatic(pod) {
		return nil
	}
	wait, cancel := context.WithTimeout(ctx, attachWait)
	defer cancel()
	err := m.opts.Node.Await(wait, func(node *v1.Node) bool {
		attached := slices.ContainsFunc(node.Status.VolumesAttached, func(a v1.AttachedVolume) bool { return a.Name == name })
		return attached && slices.Contains(node.Status.VolumesInUse, name)
	})
	if err != nil && ctx.Err() == nil {
		return fmt.Errorf("volume %s has not been attached to the node yet", name)
	}
	return err
}

func (m *Manager) wakeNode() {
	if m.opts.Node != nil {
		m.opts.Node.Wake()
	}
}
