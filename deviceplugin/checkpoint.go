package deviceplugin

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/checksum"
)

// checkpoint is the kubelet's kubelet_internal_checkpoint.
type checkpoint struct {
	Data     content
	Checksum uint32
}

type content struct {
	PodDeviceEntries []entry
	// RegisteredDevices has the healthy IDs of each resource.
	RegisteredDevices map[string][]string
}

// An entry is a grant as it is stored.
type entry struct {
	PodUID        string
	ContainerName string
	ResourceName  string
	DeviceIDs     idsByNode
	// AllocResp is the plugin's answer, as it was sent.
	AllocResp []byte
}

// idsByNode lists a device under each of its NUMA nodes, or under noNode.
type idsByNode map[int64][]string

const noNode = -1

var kubeletTypes = strings.NewReplacer(
	"deviceplugin.content", "checkpoint.checkpointData",
	"deviceplugin.entry", "checkpoint.PodDevicesEntry",
	"deviceplugin.idsByNode", "checkpoint.DevicesPerNUMA",
)

func (c content) encode() []byte {
	slices.SortFunc(c.PodDeviceEntries, func(a, b entry) int {
		return cmp.Or(cmp.Compare(a.PodUID, b.PodUID), cmp.Compare(a.ContainerName, b.ContainerName), cmp.Compare(a.ResourceName, b.ResourceName))
	})
	data, _ := json.Marshal(checkpoint{c, checksum.Of(c, kubeletTypes)}) // Numbers and strings always encode.
	return data
}

// decodeCheckpoint returns what it could read even with an error, but that can't be trusted.
func decodeCheckpoint(data []byte) (content, error) {
	var file checkpoint
	if err := json.Unmarshal(data, &file); err != nil {
		return file.Data, err
	}
	if sum := checksum.Of(file.Data, kubeletTypes); sum != file.Checksum {
		return file.Data, fmt.Errorf("the checksum is %d, but the content gives %d", file.Checksum, sum)
	}
	return file.Data, nil
}

func entryOf(uid types.UID, s slot, g grant) entry {
	e := entry{PodUID: string(uid), ContainerName: s.container, ResourceName: string(s.resource), DeviceIDs: idsByNode{}}
	for _, id := range g.devices.ids() {
		if g.devices[id] == 0 {
			e.DeviceIDs[noNode] = append(e.DeviceIDs[noNode], id)
		}
		for node := range g.devices[id].All() {
			e.DeviceIDs[int64(node)] = append(e.DeviceIDs[int64(node)], id)
		}
	}
	e.AllocResp, _ = proto.MarshalOptions{Deterministic: true}.Marshal(g.answer) // It was decoded before.
	return e
}

func (e entry) slot() slot { return slot{e.ContainerName, v1.ResourceName(e.ResourceName)} }

func (e entry) grant() grant {
	g := grant{progress: inUse, devices: devices{}}
	for node, ids := range e.DeviceIDs {
		for _, id := range ids {
			g.devices[id] |= nodekit.NUMANode(int(node))
		}
	}
	// An empty answer is stored as "", and a lost one as null.
	if answer := new(pluginapi.ContainerAllocateResponse); e.AllocResp != nil && proto.Unmarshal(e.AllocResp, answer) == nil {
		g.progress, g.answer = allocated, answer
	}
	return g
}

// devicesAnnotation has a container's entries, in JSON.
const devicesAnnotation = "nodekit.devices"

func annotate(options *nodekit.ContainerOptions, entries []entry) {
	data, _ := json.Marshal(entries) // Numbers and strings always encode.
	options.Annotations[devicesAnnotation] = string(data)
}
