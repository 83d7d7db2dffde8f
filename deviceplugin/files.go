package deviceplugin

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit/internal/statefile"
	"github.com/nodekit/nodekit/internal/writable"
)

// files is the content of the two state files.
type files struct {
	loaded     bool
	checkpoint []byte
	notes      notes
}

// notes is what the kubelet's checkpoint has no room for, or must outlive it.
type notes struct {
	// Resources are those that only a plugin can provide.
	Resources []v1.ResourceName `json:"resources"`
	// DoubtedPods were running when the checkpoint was lost, and may have devices.
	DoubtedPods []types.UID `json:"doubtedPods,omitempty"`
}

func checkpointPath(opts Options) string {
	return filepath.Join(opts.Dir, "kubelet_internal_checkpoint")
}

func (m *Manager) notesFile() statefile.File[notes] {
	return statefile.File[notes]{Path: filepath.Join(m.opts.RootDir, "nodekit", "devices.json"), Version: 1}
}

func isNewMachine(opts Options) bool {
	isMissing := func(path string) bool {
		_, err := os.Stat(path)
		return errors.Is(err, fs.ErrNotExist)
	}
	return opts.RootDir != "" && isMissing(checkpointPath(opts)) && isMissing(filepath.Join(opts.RootDir, "pods"))
}

// CheckStart returns the error that its directory or state files would cause in [Manager.Run].
// It changes nothing.
func (m *Manager) CheckStart(context.Context) error {
	err := statefile.Check(checkpointPath(m.opts), func(data []byte) error {
		_, err := decodeCheckpoint(data)
		return err
	})
	if m.opts.RootDir != "" {
		err = errors.Join(err, m.notesFile().Check())
	}
	if !m.opts.NoSocket {
		err = errors.Join(err, writable.Dir(m.opts.Dir))
	}
	if err != nil {
		return fmt.Errorf("deviceplugin: %w", err)
	}
	return nil
}

// Load reads the state files, once. Run and the hooks do that too. Call it before the Node
// is first written, or that may offer the devices of plugins which are not back yet.
func (m *Manager) Load(ctx context.Context) error {
	m.files.Lock()
	defer m.files.Unlock()
	if m.written.loaded {
		return nil
	}
	log := logr.FromContextOrDiscard(ctx)
	var read files
	var err error
	if m.opts.RootDir != "" {
		if read.notes, err = m.notesFile().Load(log); err != nil {
			return fmt.Errorf("deviceplugin: %w", err)
		}
	}
	var stored content
	intact, err := statefile.Read(log, checkpointPath(m.opts), func(data []byte) (err error) {
		if stored, err = decodeCheckpoint(data); err == nil {
			read.checkpoint = data
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("deviceplugin: %w", err)
	}
	read.loaded = true
	m.written = read
	m.takeIn(stored, intact, read.notes)
	m.opts.NodeChanged()
	return nil
}

func (m *Manager) takeIn(stored content, intact bool, n notes) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.recovery.checkpointLost = !intact
	m.changed = true // Pods may have been released already.
	for _, name := range n.Resources {
		m.expect(name)
	}
	for _, uid := range n.DoubtedPods {
		m.doubt(uid)
	}
	// Even a damaged file's names are better than letting pods run without their devices.
	for name, ids := range stored.RegisteredDevices {
		if isExtended(v1.ResourceName(name)) {
			m.expect(v1.ResourceName(name)).recorded = ids
		}
	}
	for _, e := range stored.PodDeviceEntries {
		if uid := types.UID(e.PodUID); intact && !m.recovery.cleared.Has(uid) {
			m.ledger.set(uid, e.slot(), e.grant())
			m.expect(e.slot().resource)
		}
	}
}

// save writes the files if they are out of date. Until what runs has been looked at, they
// stay as they are: an intact checkpoint would hide that one was lost.
func (m *Manager) save() error {
	m.files.Lock()
	defer m.files.Unlock()
	m.mu.Lock()
	if !m.changed || !m.recovery.surveyed {
		m.mu.Unlock()
		return nil
	}
	m.changed = false
	current, n := m.snapshot()
	m.mu.Unlock()

	if err := m.write(current.encode(), n); err != nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.markChanged()
		return fmt.Errorf("saving who has which devices: %w", err)
	}
	return nil
}

func (m *Manager) snapshot() (content, notes) {
	current := content{RegisteredDevices: map[string][]string{}}
	for name, o := range m.offers {
		current.RegisteredDevices[string(name)] = slices.Concat(o.recorded, o.inventory().healthy())
	}
	for uid, pod := range m.ledger {
		for s, g := range pod {
			if g.progress >= inUse {
				current.PodDeviceEntries = append(current.PodDeviceEntries, entryOf(uid, s, g))
			}
		}
	}
	resources := sets.List(sets.KeySet(m.offers).Union(m.withdrawn))
	return current, notes{Resources: resources, DoubtedPods: slices.Sorted(maps.Keys(m.recovery.doubted))}
}

func (m *Manager) write(data []byte, n notes) error {
	old := m.written.notes
	if m.opts.RootDir != "" && (!slices.Equal(n.Resources, old.Resources) || !slices.Equal(n.DoubtedPods, old.DoubtedPods)) {
		if err := m.notesFile().Save(n); err != nil {
			return err
		}
		m.written.notes = n
	}
	if !bytes.Equal(data, m.written.checkpoint) {
		if err := statefile.Write(checkpointPath(m.opts), data); err != nil {
			return err
		}
		m.written.checkpoint = data
	}
	return nil
}
