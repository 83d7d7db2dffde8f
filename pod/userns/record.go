package userns

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/nodekit/nodekit"
)

// recordName is the kubelet's name for the file in a pod's directory.
const recordName = "userns"

// record is the content of that file.
type record struct {
	UIDs []mapping `json:"uidMappings"`
	GIDs []mapping `json:"gidMappings"`
}

type mapping struct {
	HostID      uint32 `json:"hostId"`
	ContainerID uint32 `json:"containerId"`
	Length      uint32 `json:"length"`
}

func (m mapping) onHost() span { return span{uint64(m.HostID), uint64(m.HostID) + uint64(m.Length)} }

func recordOfBlock(block span) record {
	whole := []mapping{{HostID: uint32(block.first), Length: uint32(block.end - block.first)}}
	return record{UIDs: whole, GIDs: whole}
}

func recordOfMappings(ids *nodekit.IDMappings) record {
	convert := func(ranges []nodekit.IDRange) (mappings []mapping) {
		for _, r := range ranges {
			mappings = append(mappings, mapping{r.HostID, r.ContainerID, r.Length})
		}
		return mappings
	}
	return record{convert(ids.UIDs), convert(ids.GIDs)}
}

func (r record) mappings() *nodekit.IDMappings {
	convert := func(mappings []mapping) (ranges []nodekit.IDRange) {
		for _, m := range mappings {
			ranges = append(ranges, nodekit.IDRange{ContainerID: m.ContainerID, HostID: m.HostID, Length: m.Length})
		}
		return ranges
	}
	return &nodekit.IDMappings{UIDs: convert(r.UIDs), GIDs: convert(r.GIDs)}
}

func (r record) all() []mapping { return slices.Concat(r.UIDs, r.GIDs) }

// decodeRecord rejects a record that would give a pod the host's IDs.
func decodeRecord(data []byte) (r record, err error) {
	if err := json.Unmarshal(data, &r); err != nil {
		return record{}, err
	}
	if len(r.UIDs) == 0 || len(r.GIDs) == 0 {
		return record{}, errors.New("uidMappings or gidMappings is empty")
	}
	for _, m := range r.all() {
		if s := m.onHost(); s.isEmpty() || s.first < minIDsPerPod || s.end > usable.end+1 {
			return record{}, fmt.Errorf("%d IDs from %d on are not for a pod", m.Length, m.HostID)
		}
	}
	return r, nil
}
