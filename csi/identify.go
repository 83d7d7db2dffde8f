package csi

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/internal/apicall"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/mounts"
)

// errUnidentifiable means that all who might know a damaged record's volume have answered, in vain.
var errUnidentifiable = errors.New("is damaged, and nothing else says which volume is there; unmount that by hand")

// identifyAll finds the volumes of damaged records. If it succeeds, no volume that the Node
// lists is on the node without the manager's knowledge.
func (m *Manager) identifyAll(ctx context.Context) error {
	node, err := m.storedNode(ctx)
	if err != nil {
		return err
	}
	// A staging path is named by a hash of its volume.
	for _, id := range listedVolumes(node) {
		key := volumeKey{volumeID: id}
		if isDir(beside(m.paths.staging(key), "")) {
			m.change(func() { m.inheritVolume(key, "") })
		}
	}
	for _, at := range m.unidentifiedLocations() {
		if err := m.identify(ctx, at); err != nil && !errors.Is(err, errUnidentifiable) {
			return err
		}
	}
	return nil
}

// identifyPod does so for one pod that is ending.
func (m *Manager) identifyPod(ctx context.Context, pod types.UID) (failure error) {
	for _, at := range m.unidentifiedLocations() {
		if at.pod != pod {
			continue
		}
		err := m.identify(ctx, at)
		if errors.Is(err, errUnidentifiable) && m.clearIfUnmounted(at) {
			continue
		}
		failure = errors.Join(failure, err)
	}
	return failure
}

// identifyRivals does so for other pods that may have a volume which s may not share.
// It fails while one of them can't be ruled out.
func (m *Manager) identifyRivals(ctx context.Context, s *source) error {
	if s.inline || (!s.exclusive && s.label == "") {
		return nil
	}
	for _, at := range m.unidentifiedLocations() {
		if at.name != s.name || at.pod == s.pod.UID {
			continue
		}
		if err := m.identify(ctx, at); err != nil {
			return err
		}
	}
	return nil
}

// clearIfUnmounted gives up a location whose driver will never be known.
func (m *Manager) clearIfUnmounted(at location) bool {
	if isMounted, err := mounts.IsPoint(m.paths.target(at)); isMounted || err != nil {
		return false
	}
	if at.block && mounts.ReleaseDevice(m.paths.heldDevice(at)) != nil {
		return false
	}
	if m.removePublicationFiles(at) != nil {
		return false
	}
	m.change(func() { m.dropUnidentified(at) })
	return true
}

// isSuspected reports whether a volume may be published where a record is damaged. A refusal
// to show the PersistentVolume does not rule that out. The caller holds the lock.
func (m *Manager) isSuspected(v *volume) bool {
	for at := range m.unidentified {
		if at.pod != "" && at.block == v.isBlock() && (v.name == "" || v.name == at.name) {
			return true
		}
	}
	return false
}

// dropUnidentified frees the volumes that were suspected of being at a location. The caller holds the lock.
func (m *Manager) dropUnidentified(at location) {
	if !m.unidentified[at] {
		return
	}
	delete(m.unidentified, at)
	for _, v := range m.volumes {
		background.Notify(v.wake)
	}
}

func (m *Manager) unidentifiedLocations() []location {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Keys(m.unidentified))
}

// identify inherits the volume at a location. Each way of finding it returns the zero ID if it does not know.
func (m *Manager) identify(ctx context.Context, at location) error {
	for _, find := range []func(context.Context, location) (volumeID, error){m.findInPod, m.findByPersistentVolume, m.findByAttachment, m.findByMount} {
		id, err := find(ctx, at)
		if err != nil {
			return fmt.Errorf("%s is damaged: %w", m.paths.record(at), err)
		}
		if id == (volumeID{}) {
			continue
		}
		m.change(func() {
			if m.unidentified[at] {
				m.inherit(at, at.keyOf(id), "")
				m.replan(m.volumes[at.keyOf(id)])
			}
		})
		return nil
	}
	return fmt.Errorf("%s %w", m.paths.record(at), errUnidentifiable)
}

// findInPod knows the volumes that are written out in a pod's spec.
func (m *Manager) findInPod(ctx context.Context, at location) (volumeID, error) {
	if m.opts.Pod == nil {
		return volumeID{}, nil
	}
	pod := m.opts.Pod(at.pod)
	if pod == nil {
		return volumeID{}, nil
	}
	for _, volume := range pod.Spec.Volumes {
		if !m.Provides(&volume, nil) {
			continue
		}
		if s, err := m.newSource(ctx, pod, &volume, nil); err == nil && s.name == at.name {
			return s.volumeID, nil
		}
	}
	return volumeID{}, nil
}

// findByPersistentVolume works for as long as a pod of the node has the volume.
func (m *Manager) findByPersistentVolume(ctx context.Context, at location) (volumeID, error) {
	pv, err := get(ctx, m.core.PersistentVolumes().Get, at.name)
	if err != nil {
		return volumeID{}, unlessOutOfReach(err)
	}
	if pv, err = asCSI(ctx, "", nil, pv); err != nil {
		return volumeID{}, nil // It is of another kind, and only has the same name.
	}
	return keyOf(pv).volumeID, nil
}

// findByAttachment works for as long as the volume is attached.
func (m *Manager) findByAttachment(ctx context.Context, at location) (volumeID, error) {
	node, err := m.storedNode(ctx)
	if err != nil {
		return volumeID{}, err
	}
	for _, id := range listedVolumes(node) {
		attachment, err := get(ctx, m.storage.VolumeAttachments().Get, m.attachmentName(id))
		if err != nil {
			// While the Node has a volume attached, a refusal does not show that it is not this one.
			if unlessOutOfReach(err) != nil || isAttached(node, id.uniqueName()) {
				return volumeID{}, err
			}
			continue
		}
		if name := attachment.Spec.Source.PersistentVolumeName; name != nil && *name == at.name {
			return id, nil
		}
	}
	return volumeID{}, nil
}

// findByMount works if just one staged volume has the file system that is published there.
func (m *Manager) findByMount(_ context.Context, at location) (volumeID, error) {
	if at.pod == "" {
		return volumeID{}, nil
	}
	table, err := readMountTable()
	if err != nil {
		return volumeID{}, err
	}
	target := table.at(m.paths.target(at))
	if target == nil {
		return volumeID{}, nil
	}
	var matches []volumeID
	m.change(func() {
		for _, v := range m.volumes {
			if slices.Contains(table.referencesTo(v.stagingPath), target.Mountpoint) {
				matches = append(matches, v.volumeID)
			}
		}
	})
	if len(matches) != 1 {
		return volumeID{}, nil
	}
	return matches[0], nil
}

// unlessOutOfReach drops the error for an object that is missing. A node is forbidden to read such a one.
func unlessOutOfReach(err error) error {
	if apicall.IsAbsent(err) || apierrors.IsForbidden(err) {
		return nil
	}
	return err
}

// listedVolumes returns the CSI volumes that a Node has in use or attached.
func listedVolumes(node *v1.Node) (ids []volumeID) {
	names := slices.Clone(node.Status.VolumesInUse)
	for _, attached := range node.Status.VolumesAttached {
		names = append(names, attached.Name)
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		if id, ok := parseUniqueName(name); ok {
			ids = append(ids, id)
		}
	}
	return ids
}
