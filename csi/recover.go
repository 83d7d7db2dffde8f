package csi

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"github.com/go-logr/logr"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/internal/dirlist"
	"github.com/nodekit/nodekit/internal/poddir"
)

// recoverVolumes takes over what earlier agents left. Only then may any of it be released.
func (m *Manager) recoverVolumes(ctx context.Context) {
	if !keepTrying(ctx, "Can't read which volumes the node has; still trying", m.load) {
		return
	}
	close(m.loaded)
	if m.opts.Synced != nil {
		select {
		case <-m.opts.Synced:
		case <-ctx.Done():
			return
		}
	}
	if !keepTrying(ctx, "Can't find the volume of a damaged "+recordName+"; still trying", m.identifyAll) {
		return
	}
	m.change(func() {
		m.recovered = true
		for _, v := range m.volumes {
			m.replan(v)
		}
	})
	m.node.Wake()
}

// keepTrying reports false if ctx ends before an attempt succeeds.
func keepTrying(ctx context.Context, complaint string, attempt func(context.Context) error) bool {
	for retries := retryBackOff.Retrier(); ; {
		err := attempt(ctx)
		if err == nil {
			return true
		}
		if retries.Fresh() && ctx.Err() == nil {
			logr.FromContextOrDiscard(ctx).Error(err, complaint)
		}
		if retries.Wait(ctx) != nil {
			return false
		}
	}
}

// load reads the records. It never looks into a mount, which may hang.
func (m *Manager) load(ctx context.Context) error {
	stagings, stagingsErr := dirlist.AtDepth(m.paths.plugin(), 2)
	locations, locationsErr := m.findLocations()
	if err := errors.Join(stagingsErr, locationsErr); err != nil {
		return err
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	for _, dir := range stagings {
		name := filepath.Base(dir)
		if filepath.Dir(dir) == m.paths.devices() {
			locations = append(locations, location{name: name, block: true})
		} else if r, err := readRecord(filepath.Join(dir, recordName)); err == nil {
			v := m.inheritVolume(volumeKey{volumeID: r.volumeID()}, r.Label)
			v.stagingPath = filepath.Join(dir, stagingName) // Old kubelets chose another.
		}
	}
	for _, at := range locations {
		switch r, err := readRecord(m.paths.record(at)); {
		case err == nil && r.Mode == string(storagev1.VolumeLifecycleEphemeral):
			m.inheritInline(at, r.volumeID())
		case err == nil:
			m.inherit(at, at.keyOf(r.volumeID()), r.Label)
		case m.mayHoldVolume(at):
			logr.FromContextOrDiscard(ctx).Error(err, "A volume's record is damaged, and will be rebuilt")
			m.unidentified[at] = true
		}
	}
	return nil
}

func (at location) keyOf(id volumeID) volumeKey {
	if at.block {
		return volumeKey{id, at.name}
	}
	return volumeKey{volumeID: id}
}

// findLocations lists the places at which a volume may have been published.
func (m *Manager) findLocations() (locations []location, err error) {
	pods, err := dirlist.AtDepth(poddir.Parent(m.paths.root), 1)
	list := func(dir string, depth int) []string {
		if !isDir(dir) {
			return nil
		}
		paths, listErr := dirlist.AtDepth(dir, depth)
		err = errors.Join(err, listErr)
		return paths
	}
	for _, dir := range pods {
		pod := types.UID(filepath.Base(dir))
		for _, path := range list(filepath.Join(dir, "volumes", pluginDirName), 1) {
			locations = append(locations, location{pod, filepath.Base(path), false})
		}
		for _, path := range list(filepath.Join(dir, "volumeDevices", pluginDirName), 1) {
			locations = append(locations, location{pod, filepath.Base(path), true})
		}
	}
	// A kubelet makes the pod's link only after the call.
	for _, path := range list(m.paths.devices("publish"), 2) {
		locations = append(locations, location{types.UID(filepath.Base(path)), filepath.Base(filepath.Dir(path)), true})
	}
	return locations, err
}

func isDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

// mayHoldVolume reports whether a driver has left anything at a location. One without a pod
// stands for a raw block volume's staging.
func (m *Manager) mayHoldVolume(at location) bool {
	path := m.paths.target(at)
	if at.pod == "" {
		path = m.paths.devices("staging", at.name)
	}
	siblings, _ := dirlist.AtDepth(filepath.Dir(path), 1)
	return slices.Contains(siblings, path)
}

// inheritVolume takes a volume as perhaps staged. The caller holds the lock.
func (m *Manager) inheritVolume(key volumeKey, label string) *volume {
	v := m.volumeOf(key)
	v.inherited = true
	if v.staged == undone {
		v.staged = uncertain
	}
	if label != "" {
		v.label = label
	}
	return v
}

// inherit takes a persistent volume as perhaps staged, and as perhaps published if the
// location has a pod. The caller holds the lock.
func (m *Manager) inherit(at location, key volumeKey, label string) *publication {
	if key.handle == inlineHandle(at.pod, at.name) {
		return m.inheritInline(at, key.volumeID)
	}
	return m.inheritPublication(at, m.inheritVolume(key, label))
}

func (m *Manager) inheritInline(at location, id volumeID) *publication {
	return m.inheritPublication(at, m.volumeOf(volumeKey{volumeID: id}))
}

func (m *Manager) inheritPublication(at location, v *volume) *publication {
	m.dropUnidentified(at)
	if p := m.pods[at.pod][at.name]; p != nil || at.pod == "" {
		return p
	}
	p := m.addPublication(at, v)
	p.intent, p.published = inherited, uncertain
	// Nobody would ask to clean up a pod that has no directory.
	if !isDir(filepath.Join(poddir.Parent(m.paths.root), string(at.pod))) {
		p.intent = unwanted
	}
	return p
}
