package status

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// nodeFields are the node's part of a status, as a strategic merge patch.
//
// A write sends them all, empty ones too, and not a difference: then it has the
// same result whatever the server held, even if the node's copy of that is stale.
// Only a condition and volumeHealth have to be known of to be removed.
type nodeFields struct {
	ObservedGeneration int64            `json:"observedGeneration,omitempty"`
	Phase              v1.PodPhase      `json:"phase,omitempty"`
	Reason             string           `json:"reason"`
	Message            string           `json:"message"`
	StartTime          *metav1.Time     `json:"startTime,omitempty"`
	Conditions         []conditionPatch `json:"conditions,omitempty"`

	HostIP  string    `json:"hostIP"`
	HostIPs []ipPatch `json:"hostIPs"`
	PodIP   string    `json:"podIP"`
	PodIPs  []ipPatch `json:"podIPs"`

	InitContainerStatuses      []v1.ContainerStatus `json:"initContainerStatuses"`
	ContainerStatuses          []v1.ContainerStatus `json:"containerStatuses"`
	EphemeralContainerStatuses []v1.ContainerStatus `json:"ephemeralContainerStatuses"`

	// Older servers warn of these, so they are sent only when set.
	AllocatedResources v1.ResourceList          `json:"allocatedResources,omitempty"`
	Resources          *v1.ResourceRequirements `json:"resources,omitempty"`
	// VolumeHealth replaces the server's list. If it is empty but not nil, it clears that.
	VolumeHealth []v1.PodVolumeHealth `json:"volumeHealth,omitzero"`
}

// conditionPatch is merged into the condition of its type, so unlike a
// [v1.PodCondition] it spells out an empty reason and message.
type conditionPatch struct {
	v1.PodCondition
	Reason    string `json:"reason"`
	Message   string `json:"message"`
	Directive string `json:"$patch,omitempty"`
}

type ipPatch struct {
	IP        string `json:"ip,omitempty"`
	Directive string `json:"$patch,omitempty"`
}

func newNodeFields(status *v1.PodStatus, owns func(*v1.PodCondition) bool) *nodeFields {
	f := &nodeFields{
		ObservedGeneration: status.ObservedGeneration,
		Phase:              status.Phase, Reason: status.Reason, Message: status.Message,
		StartTime: status.StartTime,

		HostIP: status.HostIP, HostIPs: replacingIPs(status.HostIP, status.HostIPs),
		PodIP: status.PodIP, PodIPs: replacingIPs(status.PodIP, status.PodIPs),

		InitContainerStatuses:      nilIfEmpty(status.InitContainerStatuses),
		ContainerStatuses:          nilIfEmpty(status.ContainerStatuses),
		EphemeralContainerStatuses: nilIfEmpty(status.EphemeralContainerStatuses),

		AllocatedResources: status.AllocatedResources, Resources: status.Resources,
	}
	if len(status.VolumeHealth) > 0 {
		f.VolumeHealth = status.VolumeHealth
	}
	for _, condition := range status.Conditions {
		if owns(&condition) {
			f.Conditions = append(f.Conditions, conditionPatch{PodCondition: condition, Reason: condition.Reason, Message: condition.Message})
		}
	}
	return f
}

// replacingIPs returns a list that replaces the server's, where a plain one would
// be merged with it. As on the server, a lone primary address implies the list.
func replacingIPs[IP v1.HostIP | v1.PodIP](primary string, ips []IP) []ipPatch {
	var list []ipPatch
	for _, ip := range ips {
		list = append(list, ipPatch{IP: v1.PodIP(ip).IP})
	}
	switch {
	case len(list) > 0:
	case primary != "":
		list = []ipPatch{{IP: primary}}
	default:
		return nil
	}
	return append(list, ipPatch{Directive: "replace"})
}

func nilIfEmpty(statuses []v1.ContainerStatus) []v1.ContainerStatus {
	if len(statuses) == 0 {
		return nil
	}
	return statuses
}

// digest is equal for fields that the API server would store alike.
type digest [sha256.Size]byte

func (f *nodeFields) digest() digest {
	sorted := *f
	sorted.Conditions = slices.SortedFunc(slices.Values(f.Conditions), func(a, b conditionPatch) int { return cmp.Compare(a.Type, b.Type) })
	encoded, _ := json.Marshal(&sorted) // These types always encode.
	return sha256.Sum256(encoded)
}

// patch returns the request that turns held into f, on the pod of that UID only.
func (f *nodeFields) patch(uid types.UID, held *nodeFields) []byte {
	var request struct {
		Metadata struct {
			UID types.UID `json:"uid"`
		} `json:"metadata"`
		Status nodeFields `json:"status"`
	}
	request.Metadata.UID, request.Status = uid, *f
	request.Status.Conditions = slices.Clip(f.Conditions)
	for _, conditionType := range f.surplus(held) {
		removal := conditionPatch{PodCondition: v1.PodCondition{Type: conditionType}, Directive: "delete"}
		request.Status.Conditions = append(request.Status.Conditions, removal)
	}
	if f.clearsVolumeHealth(held) {
		request.Status.VolumeHealth = []v1.PodVolumeHealth{}
	}
	encoded, _ := json.Marshal(&request) // These types always encode.
	return encoded
}

// surplus returns the conditions that must be removed to turn held into f.
func (f *nodeFields) surplus(held *nodeFields) []v1.PodConditionType {
	var surplus []v1.PodConditionType
	for _, old := range held.Conditions {
		kept := slices.ContainsFunc(f.Conditions, func(c conditionPatch) bool { return c.Type == old.Type })
		if !kept && old.Type != v1.DisruptionTarget { // Others set that one too.
			surplus = append(surplus, old.Type)
		}
	}
	return surplus
}

// clearsVolumeHealth reports whether volumeHealth must be removed to turn held into f.
func (f *nodeFields) clearsVolumeHealth(held *nodeFields) bool {
	return len(f.VolumeHealth) == 0 && len(held.VolumeHealth) > 0
}

// overlooked reports whether the server has stored something that a patch made from held did not know to remove.
func (f *nodeFields) overlooked(held, stored *nodeFields) bool {
	if f.clearsVolumeHealth(stored) && !f.clearsVolumeHealth(held) {
		return true
	}
	removed := f.surplus(held)
	return slices.ContainsFunc(f.surplus(stored), func(t v1.PodConditionType) bool { return !slices.Contains(removed, t) })
}
