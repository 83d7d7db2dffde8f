package scsi

import (
	"context"
	"errors"
	"maps"
	"path/filepath"

	v1 "k8s.io/api/core/v1"
)

// A disk is a LUN that the node has or wants, either as a file system or as a raw device.
type disk struct {
	transport transport
	mode      v1.PersistentVolumeMode
	// dir exists from before the disk is connected until it has been disconnected.
	dir string

	// The manager's lock guards these.

	// claims are the requests of pods. A pod of an earlier agent has none at first, so only the
	// kernel can say that a disk is unused.
	claims map[claimKey]*request
	// release is nil unless the disk is being released.
	release *release
}

// claimKey has the directory that package pod/volume has given a pod, and its request's id.
// One directory may serve two requests that spell a disk differently.
type claimKey struct{ podDir, id string }

func newDisk(t transport, mode v1.PersistentVolumeMode, dir string) *disk {
	return &disk{transport: t, mode: mode, dir: dir, claims: map[claimKey]*request{}}
}

// claim keeps a disk from being released, and has it listed as in use, until the pod's
// directory is given to [Manager.unclaim].
func (m *Manager) claim(t transport, r *request, podDir string) (*disk, error) {
	if err := m.load(); err != nil {
		return nil, err
	}
	d, isNew, err := m.addClaim(t, r, claimKey{podDir, r.id})
	if isNew {
		m.wakeNode()
	}
	return d, err
}

func (m *Manager) addClaim(t transport, r *request, key claimKey) (_ *disk, isNew bool, _ error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	dir := filepath.Join(m.parentDir(t, r.mode), r.dir)
	if m.disks[dir] == nil {
		m.disks[dir] = newDisk(t, r.mode, dir)
	}
	d := m.disks[dir]
	if d.claims[key] != nil {
		return d, false, nil
	}
	for _, other := range d.claims {
		if err := r.checkSharing(other); err != nil {
			return nil, false, err
		}
	}
	d.claims[key] = r
	return d, true, nil
}

func (r *request) checkSharing(other *request) error {
	if r.initiator != other.initiator {
		// A target may give each initiator another disk under one number.
		return errors.New("the LUN is in use with another initiatorName")
	}
	if r.pod == other.pod {
		return nil
	}
	if r.exclusive || other.exclusive {
		return errors.New("volume uses the ReadWriteOncePod access mode and is already in use by another pod")
	}
	return nil
}

// unclaim drops the claims that were made for a directory of a pod.
func (m *Manager) unclaim(podDir string) {
	m.change(func() {
		for _, d := range m.disks {
			maps.DeleteFunc(d.claims, func(key claimKey, _ *request) bool { return key.podDir == podDir })
		}
	})
	// The pod may be an earlier agent's, and after a reboot nothing says which disk it had.
	m.releaseUnclaimed()
}

// connect returns the device by which to use a disk. The caller holds its directory's lock.
func (m *Manager) connect(ctx context.Context, d *disk, r *request) (device, error) {
	if err := m.makeDiskDir(d); err != nil {
		return "", err
	}
	paths, err := r.connect(ctx, d.dir)
	if err != nil {
		return "", err
	}
	return m.host.choose(ctx, paths)
}
