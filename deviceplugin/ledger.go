package deviceplugin

import (
	"maps"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/nodekit/nodekit"
)

// progress is how far a grant has come.
type progress int

const (
	reserved  progress = iota // its devices may yet be exchanged for others
	chosen                    // they are final, and the plugin is being asked
	inUse                     // a container has them, but the plugin's answer is lost
	allocated                 // the plugin has answered
)

// devices are IDs, each with its NUMA nodes. They are replaced, never changed.
type devices map[string]nodekit.NUMANodes

// A grant is what one slot has.
type grant struct {
	progress progress
	devices  devices
	// near are the NUMA nodes that it was placed for, if any.
	near   nodekit.NUMANodes
	answer *pluginapi.ContainerAllocateResponse
}

// grants are those of one pod. An init container's devices may also be a later container's.
type grants map[slot]grant

func (g grants) has(resource v1.ResourceName) bool {
	for s := range g {
		if s.resource == resource {
			return true
		}
	}
	return false
}

// ledger says who has which devices. It does no I/O.
type ledger map[types.UID]grants

func (l ledger) set(uid types.UID, s slot, g grant) {
	if l[uid] == nil {
		l[uid] = grants{}
	}
	l[uid][s] = g
}

// taken returns the devices of a resource whose grants have come at least this far.
func (l ledger) taken(resource v1.ResourceName, atLeast progress) sets.Set[string] {
	ids := sets.New[string]()
	for _, pod := range l {
		for s, g := range pod {
			if s.resource == resource && g.progress >= atLeast {
				for id := range g.devices {
					ids.Insert(id)
				}
			}
		}
	}
	return ids
}

// reservations returns the devices of a slot's resource that other slots have merely reserved,
// each with the NUMA nodes that it was placed for.
func (l ledger) reservations(ownPod types.UID, own slot) map[string]nodekit.NUMANodes {
	near := map[string]nodekit.NUMANodes{}
	for uid, pod := range l {
		for s, g := range pod {
			if uid == ownPod && s == own {
				continue
			}
			if s.resource == own.resource && g.progress == reserved {
				for id := range g.devices {
					near[id] |= g.near
				}
			}
		}
	}
	return near
}

// exchange renames devices in every grant that is merely reserved. Since swaps has each
// pair both ways, no device gains a second pod, and init containers still share theirs.
func (l ledger) exchange(resource v1.ResourceName, swaps map[string]string, inv inventory) {
	if len(swaps) == 0 {
		return
	}
	for _, pod := range l {
		for s, g := range pod {
			if s.resource != resource || g.progress != reserved {
				continue
			}
			renamed := make(devices, len(g.devices))
			for id, nodes := range g.devices {
				if other, ok := swaps[id]; ok {
					id, nodes = other, inv.devices[other].nodes
				}
				renamed[id] = nodes
			}
			g.devices = renamed
			pod[s] = g
		}
	}
}

// without returns a copy that lacks these pods. It shares the others' grants.
func (l ledger) without(uids sets.Set[types.UID]) ledger {
	rest := maps.Clone(l)
	maps.DeleteFunc(rest, func(uid types.UID, _ grants) bool { return uids.Has(uid) })
	return rest
}
