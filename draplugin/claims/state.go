package claims

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/go-logr/logr"
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/draplugin/internal/calls"
	"github.com/nodekit/nodekit/internal/statefile"
)

const (
	stateKind    = "DRACheckpoint"
	stateGroup   = "checkpoint.dra.kubelet.k8s.io/"
	stateVersion = stateGroup + "v1"
)

// The following types are the kubelet's format, down to the order of their fields.
type (
	stateEnvelope struct {
		Data     string // a stateData
		Checksum uint32 // CRC-32 of Data
	}
	stateData struct {
		Kind               string `json:"kind"`
		APIVersion         string `json:"apiVersion"`
		ClaimInfoStateList []claimRecord
	}
	claimRecord struct {
		ClaimUID    types.UID
		ClaimName   string
		Namespace   string
		PodUIDs     map[types.UID]struct{}
		DriverState map[string]driverRecord
	}
	driverRecord struct {
		Devices []device
		// SkipNodeOperations is unknown to kubelet 1.34, which ignores it.
		SkipNodeOperations []resourcev1.SkipNodeOperation `json:",omitempty"`
	}
	device struct {
		PoolName     string
		DeviceName   string
		ShareID      *string `json:",omitempty"`
		RequestNames []string
		CDIDeviceIDs []string
	}
)

func encodeState(records []claimRecord) ([]byte, error) {
	data, err := json.Marshal(stateData{stateKind, stateVersion, records})
	if err != nil {
		return nil, err
	}
	return json.Marshal(stateEnvelope{string(data), crc32.ChecksumIEEE(data)})
}

func decodeState(content []byte) ([]claimRecord, error) {
	var envelope stateEnvelope
	if err := json.Unmarshal(content, &envelope); err != nil {
		return nil, err
	}
	if crc32.ChecksumIEEE([]byte(envelope.Data)) != envelope.Checksum {
		return nil, errors.New("the checksum is wrong")
	}
	var data stateData
	err := json.Unmarshal([]byte(envelope.Data), &data)
	switch {
	case data.APIVersion != stateVersion && strings.HasPrefix(data.APIVersion, stateGroup):
		return nil, fmt.Errorf("format %q was %w; this one reads %s", data.APIVersion, statefile.ErrNewer, stateVersion)
	case err != nil:
		return nil, err
	case data.APIVersion != stateVersion || data.Kind != stateKind:
		return nil, fmt.Errorf("it holds a %q of %q", data.Kind, data.APIVersion)
	}
	seen := map[types.NamespacedName]bool{}
	for i, r := range data.ClaimInfoStateList {
		name := types.NamespacedName{Namespace: r.Namespace, Name: r.ClaimName}
		if r.ClaimUID == "" || r.ClaimName == "" || r.Namespace == "" || seen[name] {
			return nil, fmt.Errorf("ClaimInfoStateList[%d] is incomplete or repeated", i)
		}
		seen[name] = true
	}
	return data.ClaimInfoStateList, nil
}

// stateFile is written outside the manager's lock, so that nobody waits for the
// disk but those who must, and pods that start together share a write.
type stateFile struct {
	// path is the kubelet's file, and copyPath has the same content.
	path, copyPath string

	mu       sync.Mutex
	revision uint64 // what the disk has
	// damage is why the file could not be read, until it has been set aside.
	damage error
}

// setAside is put off until the manager is used, so that New changes nothing. The caller holds the lock.
func (f *stateFile) setAside(ctx context.Context) error {
	if f.damage == nil {
		return nil
	}
	_, err := statefile.Read(logr.FromContextOrDiscard(ctx), f.path, func([]byte) error { return f.damage })
	if err == nil {
		f.damage = nil
	}
	return err
}

// read returns the file's records or, if it is damaged or missing, those of the copy.
// Only a record leads to the claims of a pod that was deleted while no agent ran.
func (f *stateFile) read() (records []claimRecord, lost bool, err error) {
	f.damage = nil
	content, err := os.ReadFile(f.path)
	if err == nil {
		records, err = decodeState(content)
		if errors.Is(err, statefile.ErrNewer) {
			return nil, false, fmt.Errorf("%s: %w", f.path, err)
		}
		if err == nil {
			return records, false, nil
		}
		f.damage = err
	} else if !errors.Is(err, fs.ErrNotExist) {
		return nil, false, err
	}
	content, _ = os.ReadFile(f.copyPath) // Without a good copy, there are no records.
	records, _ = decodeState(content)
	return records, f.damage != nil || len(records) > 0, nil
}

// Reload reads the state file again, for a caller that could not lock the root
// directory before [New]. It must come before the manager's first use as a hook.
func (m *Manager) Reload() error {
	records, lost, err := m.file.read()
	if err != nil {
		return fmt.Errorf("claims: %w", err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.recordsLost = lost
	m.claims = map[types.NamespacedName]*claim{}
	m.pods = map[types.UID]*pod{}
	m.revision = 0 // Any record then makes the first save write both files.
	for _, r := range records {
		c := &claim{name: types.NamespacedName{Namespace: r.Namespace, Name: r.ClaimName}, uid: r.ClaimUID, users: map[types.UID]bool{}}
		for _, driver := range slices.Sorted(maps.Keys(r.DriverState)) {
			recorded := r.DriverState[driver]
			if need := calls.Left(recorded.SkipNodeOperations); need != calls.None {
				c.parts = append(c.parts, &part{claim: c, driver: driver, devices: recorded.Devices, skipsUnprepare: need == calls.PrepareOnly})
			}
		}
		for uid := range r.PodUIDs {
			m.join(uid, c)
		}
		if len(r.PodUIDs) == 0 {
			m.join(c.uid, c) // No pod has that UID, so it is released as a leftover.
		}
	}
	return nil
}

// save returns once the disk has every change made before the call.
func (m *Manager) save(ctx context.Context) error {
	m.file.mu.Lock()
	defer m.file.mu.Unlock()
	if err := m.file.setAside(ctx); err != nil {
		return err
	}
	records, revision := m.recordsAfter(m.file.revision)
	if revision == m.file.revision {
		return nil
	}
	content, err := encodeState(records)
	if err == nil {
		err = statefile.Write(m.file.copyPath, content)
	}
	if err == nil {
		err = statefile.Write(m.file.path, content)
	}
	if err != nil {
		return fmt.Errorf("recording claims: %w", err)
	}
	m.file.revision = revision
	return nil
}

// recordsAfter returns the present revision and, if that is not the given one, its records.
func (m *Manager) recordsAfter(revision uint64) ([]claimRecord, uint64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.revision == revision {
		return nil, revision
	}
	records := make([]claimRecord, 0, len(m.claims))
	for _, c := range m.claims {
		r := claimRecord{
			ClaimUID: c.uid, ClaimName: c.name.Name, Namespace: c.name.Namespace,
			PodUIDs: map[types.UID]struct{}{}, DriverState: map[string]driverRecord{},
		}
		for uid := range c.users {
			r.PodUIDs[uid] = struct{}{}
		}
		for _, p := range c.parts {
			recorded := driverRecord{Devices: p.devices}
			if p.skipsUnprepare {
				recorded.SkipNodeOperations = []resourcev1.SkipNodeOperation{resourcev1.SkipNodeOperationNodeUnprepareResources}
			}
			r.DriverState[p.driver] = recorded
		}
		records = append(records, r)
	}
	slices.SortFunc(records, func(a, b claimRecord) int { return cmp.Compare(a.ClaimUID, b.ClaimUID) })
	return records, m.revision
}
