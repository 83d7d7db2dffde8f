package memorymanager

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/checksum"
	"github.com/nodekit/nodekit/internal/statefile"
)

// checkpoint is the kubelet's memory_manager_state.
type checkpoint struct {
	PolicyName   string       `json:"policyName"`
	MachineState nodeStates   `json:"machineState"`
	Entries      blocksOfPods `json:"entries,omitempty"`
	Checksum     sum          `json:"checksum"`
}

type (
	nodeStates   map[int]*nodeState
	blocksOfPods map[string]map[string][]block
	sum          uint64
)

type nodeState struct {
	NumberOfAssignments int                        `json:"numberOfAssignments"`
	MemoryMap           map[v1.ResourceName]*table `json:"memoryMap"`
	Cells               []int                      `json:"cells"`
}

type table struct {
	TotalMemSize   uint64 `json:"total"`
	SystemReserved uint64 `json:"systemReserved"`
	Allocatable    uint64 `json:"allocatable"`
	Reserved       uint64 `json:"reserved"`
	Free           uint64 `json:"free"`
}

type block struct {
	NUMAAffinity []int           `json:"numaAffinity"`
	Type         v1.ResourceName `json:"type"`
	Size         uint64          `json:"size"`
}

var kubeletTypes = strings.NewReplacer(
	"memorymanager.checkpoint", "state.MemoryManagerCheckpoint",
	"memorymanager.nodeStates", "state.NUMANodeMap",
	"memorymanager.nodeState", "state.NUMANodeState",
	"memorymanager.table", "state.MemoryTable",
	"memorymanager.blocksOfPods", "state.ContainerMemoryAssignments",
	"memorymanager.block", "state.Block",
	"memorymanager.sum", "checksum.Checksum",
)

func (c checkpoint) sum() sum {
	c.Checksum = 0
	return sum(checksum.Of(&c, kubeletTypes))
}

// encode returns the state file. A ledger without a machine is that of the policy None.
func (l ledger) encode() []byte {
	c := checkpoint{PolicyName: string(None), MachineState: nodeStates{}, Entries: blocksOfPods{}}
	if l.machine != nil {
		c.PolicyName, c.MachineState = string(Static), l.nodeStates()
	}
	for uid, pod := range l.pods {
		c.Entries[string(uid)] = map[string][]block{}
		for name, g := range pod {
			var blocks []block
			for _, kind := range g.bytes.kinds() {
				blocks = append(blocks, block{slices.Collect(g.nodes.All()), kind, uint64(g.bytes[kind])})
			}
			c.Entries[string(uid)][name] = blocks
		}
	}
	c.Checksum = c.sum()
	data, _ := json.Marshal(c) // Numbers and strings always encode.
	return data
}

func (l ledger) nodeStates() nodeStates {
	u, states := l.usage(), nodeStates{}
	for node, total := range l.machine.total {
		state := &nodeState{NumberOfAssignments: u.blocks[node], MemoryMap: map[v1.ResourceName]*table{}, Cells: []int{node}}
		if group, inUse := u.groups[node]; inUse {
			state.Cells = slices.Collect(group.All())
		}
		for kind, bytes := range total {
			allocatable, free := uint64(l.machine.allocatable(node, kind)), uint64(u.free[node][kind])
			state.MemoryMap[kind] = &table{uint64(bytes), uint64(l.machine.reserved[node][kind]), allocatable, allocatable - free, free}
		}
		states[node] = state
	}
	return states
}

// decodeGrants reads a state file's entries. Its account of the machine follows from those.
func decodeGrants(data []byte) (map[types.UID]grants, error) {
	var file struct {
		checkpoint
		// Later kubelets add memory that belongs to a whole pod, and the content once more as a string.
		PodEntries map[string]json.RawMessage `json:"podEntries"`
		Data       json.RawMessage            `json:"data"`
	}
	file.MachineState, file.Entries = nodeStates{}, blocksOfPods{}
	if err := json.Unmarshal(data, &file); err != nil {
		return nil, err
	}
	switch {
	case len(file.PodEntries) > 0, file.PolicyName == "" && file.Data != nil:
		return nil, fmt.Errorf("%w of the kubelet; remove it to have memory placed afresh", statefile.ErrNewer)
	case file.PolicyName == "":
		return nil, errors.New("policyName is missing")
	case file.Checksum != 0 && file.Checksum != file.sum():
		return nil, fmt.Errorf("checksum is %d, but the content gives %d", file.Checksum, file.sum())
	}

	pods := map[types.UID]grants{}
	for uid, containers := range file.Entries {
		pod := grants{}
		for name, blocks := range containers {
			if g := grantOf(blocks); g.nodes != 0 {
				pod[name] = g
			}
		}
		if len(pod) > 0 {
			pods[types.UID(uid)] = pod
		}
	}
	return pods, nil
}

func grantOf(blocks []block) grant {
	g := grant{bytes: amounts{}}
	for _, b := range blocks {
		g.bytes[b.Type] += int64(min(b.Size, maxBytes))
		for _, node := range b.NUMAAffinity {
			g.nodes |= nodekit.NUMANode(node)
		}
	}
	return g
}
