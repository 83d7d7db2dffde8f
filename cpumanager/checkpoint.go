package cpumanager

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/fnv"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/cpuset"
	"k8s.io/utils/dump"

	"github.com/nodekit/nodekit/internal/statefile"
)

// checkpoint is what the state file says.
type checkpoint struct {
	policy string
	shared cpuset.CPUSet
	pods   map[types.UID]assignment
}

// checkpointFile is version 2 of the kubelet's cpu_manager_state.
type checkpointFile struct {
	PolicyName    string                       `json:"policyName"`
	DefaultCPUSet string                       `json:"defaultCpuSet"`
	Entries       map[string]map[string]string `json:"entries,omitempty"`
	Checksum      uint32                       `json:"checksum"`

	// Version 3 adds CPUs that belong to a whole pod. Version 4 adds a string with the
	// other fields once more, and leaves Checksum 0 so that older kubelets can read them.
	PodEntries json.RawMessage `json:"podEntries,omitempty"`
	Data       json.RawMessage `json:"data,omitempty"`
}

// sum is the kubelet's checksum: a hash of its own Go value, type names and all.
func (f *checkpointFile) sum() uint32 {
	hash := fnv.New32a()
	fmt.Fprintf(hash, "(*state.CPUManagerCheckpoint){PolicyName:%s DefaultCPUSet:%s Entries:%s Checksum:(checksum.Checksum)0}",
		dump.ForHash(f.PolicyName), dump.ForHash(f.DefaultCPUSet), dump.ForHash(f.Entries))
	return hash.Sum32()
}

func (c checkpoint) encode() []byte {
	file := checkpointFile{PolicyName: c.policy, DefaultCPUSet: c.shared.String(), Entries: map[string]map[string]string{}}
	for uid, assigned := range c.pods {
		entry := map[string]string{}
		for name, cpus := range assigned {
			entry[name] = cpus.String()
		}
		if len(entry) > 0 {
			file.Entries[string(uid)] = entry
		}
	}
	file.Checksum = file.sum()
	data, _ := json.Marshal(file) // Strings always encode.
	return data
}

// decodeCheckpoint also reads a later version, if version 2 can say all that it does.
func decodeCheckpoint(data []byte) (c checkpoint, err error) {
	file := checkpointFile{Entries: map[string]map[string]string{}}
	if err = json.Unmarshal(data, &file); err == nil {
		c, err = file.checkpoint()
	}
	understood := err == nil && file.dataFitsVersion2()
	hasUnknownData := file.Data != nil && !understood
	if file.PodEntries != nil || hasUnknownData {
		return checkpoint{}, fmt.Errorf("%w of the kubelet; remove it to have CPUs assigned afresh", statefile.ErrNewer)
	}
	return c, err
}

func (f *checkpointFile) dataFitsVersion2() bool {
	var text string
	var inner checkpointFile
	return json.Unmarshal(f.Data, &text) == nil && json.Unmarshal([]byte(text), &inner) == nil && inner.PodEntries == nil
}

func (f *checkpointFile) checkpoint() (checkpoint, error) {
	switch {
	case f.PolicyName == "":
		return checkpoint{}, errors.New("policyName is missing")
	case f.Checksum != 0 && f.Checksum != f.sum(): // The kubelet too lets 0 pass.
		return checkpoint{}, fmt.Errorf("checksum is %d, but the content gives %d", f.Checksum, f.sum())
	}
	shared, err := parseList(f.DefaultCPUSet)
	if err != nil {
		return checkpoint{}, fmt.Errorf("defaultCpuSet: %w", err)
	}
	c := checkpoint{policy: f.PolicyName, shared: shared, pods: map[types.UID]assignment{}}
	for uid, entry := range f.Entries {
		assigned := assignment{}
		for name, list := range entry {
			cpus, err := parseList(list)
			if err != nil {
				return checkpoint{}, fmt.Errorf("entries[%q][%q]: %w", uid, name, err)
			}
			if !cpus.IsEmpty() {
				assigned[name] = cpus
			}
		}
		if len(assigned) > 0 {
			c.pods[types.UID(uid)] = assigned
		}
	}
	return c, nil
}
