package allocation

import (
	"cmp"
	"encoding/json"
	"errors"
	"hash/fnv"
	"io"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/dump"

	"github.com/nodekit/nodekit/internal/statefile"
)

// kubeletFile is a record of pods' resources in the format of kubelet 1.34.
type kubeletFile struct {
	path string
	// entries is nil until loaded. They stay encoded, so that those of other pods
	// keep what a later kubelet has added.
	entries map[types.UID]json.RawMessage
	unsaved bool
}

type kubeletEnvelope struct {
	// Data is the JSON of a kubeletData.
	Data     string `json:"data"`
	Checksum uint32 `json:"checksum"`
}

type kubeletData struct {
	Entries map[types.UID]json.RawMessage `json:"entries"`
}

type kubeletEntry struct {
	ContainerResources map[string]v1.ResourceRequirements
	// PodLevelResources is for later kubelets. That of 1.34 ignores it.
	PodLevelResources *v1.ResourceRequirements `json:",omitempty"`
}

func allocatedEntry(r *record) kubeletEntry {
	entry := kubeletEntry{map[string]v1.ResourceRequirements{}, r.PodLevel}
	for name, c := range r.Containers {
		entry.ContainerResources[name] = c.Allocated
	}
	return entry
}

func appliedEntry(r *record) kubeletEntry {
	entry := kubeletEntry{map[string]v1.ResourceRequirements{}, cmp.Or(r.AppliedPodLevel, r.PodLevel)}
	for name, c := range r.Containers {
		entry.ContainerResources[name] = c.Applied
	}
	return entry
}

func kubeletChecksum(data string) uint32 {
	hash := fnv.New32a()
	_, _ = io.WriteString(hash, dump.ForHash(data))
	return hash.Sum32()
}

// update gives pods the resources that view picks, and drops those without a record.
// It writes only if that changes something, or if the last write failed.
func (f *kubeletFile) update(log logr.Logger, pending map[types.UID]*record, view func(*record) kubeletEntry) error {
	for uid, r := range pending {
		if err := f.load(log); err != nil {
			return err
		}
		if r == nil {
			f.unsaved = f.unsaved || f.entries[uid] != nil
			delete(f.entries, uid)
			continue
		}
		var before kubeletEntry
		entry := view(r)
		if json.Unmarshal(f.entries[uid], &before) == nil && equality.Semantic.DeepEqual(before, entry) {
			continue
		}
		encoded, err := json.Marshal(entry)
		if err != nil {
			return err
		}
		f.entries[uid], f.unsaved = encoded, true
	}
	if !f.unsaved {
		return nil
	}
	return f.save()
}

func (f *kubeletFile) load(log logr.Logger) error {
	if f.entries != nil {
		return nil
	}
	var data kubeletData
	found, err := statefile.Read(log, f.path, func(content []byte) error {
		var envelope kubeletEnvelope
		if err := json.Unmarshal(content, &envelope); err != nil {
			return err
		}
		if envelope.Checksum != kubeletChecksum(envelope.Data) {
			return errors.New("its checksum is wrong")
		}
		return json.Unmarshal([]byte(envelope.Data), &data)
	})
	if err != nil {
		return err
	}
	if f.entries = data.Entries; !found || f.entries == nil {
		f.entries = map[types.UID]json.RawMessage{}
	}
	return nil
}

// save is durable, because a kubelet refuses to start on a file that a crash has cut short.
func (f *kubeletFile) save() error {
	data, err := json.Marshal(kubeletData{f.entries})
	if err != nil {
		return err
	}
	content, err := json.Marshal(kubeletEnvelope{string(data), kubeletChecksum(string(data))})
	if err != nil {
		return err
	}
	err = statefile.Write(f.path, content)
	f.unsaved = err != nil
	return err
}
