package offline

// This file says what is kept of each object. All else would cause writes, and help no pod start.

import (
	"encoding/json"
	"slices"

	v1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	resourcev1 "k8s.io/api/resource/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// essenceOf returns what is kept of an object, or nil if it is of no kind that pods need.
func essenceOf(object runtime.Object) json.RawMessage {
	var kept runtime.Object
	switch o := object.(type) {
	// These two lose "immutable", or a client would never ask for them again.
	case *v1.ConfigMap:
		kept = &v1.ConfigMap{ObjectMeta: identityOf(o), Data: o.Data, BinaryData: o.BinaryData}
	case *v1.Secret:
		kept = &v1.Secret{ObjectMeta: identityOf(o), Type: o.Type, Data: o.Data}
	case *v1.Service:
		spec := v1.ServiceSpec{ClusterIP: o.Spec.ClusterIP, ClusterIPs: o.Spec.ClusterIPs, Ports: o.Spec.Ports}
		kept = &v1.Service{ObjectMeta: identityOf(o), Spec: spec}
	case *v1.ServiceAccount:
		kept = &v1.ServiceAccount{ObjectMeta: unversioned(o.ObjectMeta)}
	case *v1.PersistentVolumeClaim:
		status := v1.PersistentVolumeClaimStatus{Phase: o.Status.Phase, Capacity: o.Status.Capacity}
		kept = &v1.PersistentVolumeClaim{ObjectMeta: unversioned(o.ObjectMeta), Spec: o.Spec, Status: status}
	case *v1.PersistentVolume:
		kept = &v1.PersistentVolume{ObjectMeta: unversioned(o.ObjectMeta), Spec: o.Spec}
	case *v1.Node:
		kept = &v1.Node{
			ObjectMeta: metav1.ObjectMeta{Name: o.Name, Labels: o.Labels},
			Spec:       v1.NodeSpec{PodCIDRs: o.Spec.PodCIDRs},
			Status:     v1.NodeStatus{Addresses: o.Status.Addresses},
		}
	case *storagev1.CSIDriver:
		kept = &storagev1.CSIDriver{ObjectMeta: identityOf(o), Spec: o.Spec}
	case *nodev1.RuntimeClass:
		kept = &nodev1.RuntimeClass{ObjectMeta: identityOf(o), Handler: o.Handler}
	case *resourcev1.ResourceClaim:
		status := resourcev1.ResourceClaimStatus{Allocation: o.Status.Allocation, ReservedFor: o.Status.ReservedFor}
		kept = &resourcev1.ResourceClaim{ObjectMeta: unversioned(o.ObjectMeta), Spec: o.Spec, Status: status}
	default:
		return nil
	}
	encoded, _ := json.Marshal(kept) // API types always encode.
	return encoded
}

// decode returns nil for an object that is absent or unknown.
func decode[T any](essence json.RawMessage) *T {
	object := new(T)
	if json.Unmarshal(essence, object) != nil {
		return nil
	}
	return object
}

func identityOf(object metav1.Object) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: object.GetNamespace(), Name: object.GetName(), UID: object.GetUID()}
}

func unversioned(meta metav1.ObjectMeta) metav1.ObjectMeta {
	meta.ResourceVersion, meta.ManagedFields = "", nil
	return meta
}

// essenceOfPod joins the API server's copy of a pod with the essence of the node's status.
func essenceOfPod(pod *v1.Pod, status *v1.PodStatus) *v1.Pod {
	kept := &v1.Pod{ObjectMeta: unversioned(pod.ObjectMeta), Spec: pod.Spec, Status: *status}
	kept.Finalizers = nil

	// Others write these.
	kept.Status.ResourceClaimStatuses = pod.Status.ResourceClaimStatuses
	kept.Status.ExtendedResourceClaimStatus = pod.Status.ExtendedResourceClaimStatus
	kept.Status.NodeAllocatableResourceClaimStatuses = pod.Status.NodeAllocatableResourceClaimStatuses
	for _, gate := range pod.Spec.ReadinessGates {
		kept.Status.Conditions = slices.Concat(kept.Status.Conditions, essenceOfConditions(&pod.Status, gate.ConditionType))
	}
	return kept
}

// essenceOfStatus returns what an agent goes by when it adopts a pod. With it, no container
// runs twice and no restart count falls, even if a reboot has emptied the runtime.
func essenceOfStatus(status *v1.PodStatus) *v1.PodStatus {
	return &v1.PodStatus{
		ObservedGeneration: status.ObservedGeneration,
		Phase:              status.Phase,
		StartTime:          status.StartTime,
		Resources:          status.Resources,
		Conditions:         essenceOfConditions(status, v1.PodResizePending, v1.PodResizeInProgress),

		InitContainerStatuses:      essenceOfContainers(status.InitContainerStatuses),
		ContainerStatuses:          essenceOfContainers(status.ContainerStatuses),
		EphemeralContainerStatuses: essenceOfContainers(status.EphemeralContainerStatuses),
	}
}

func essenceOfConditions(status *v1.PodStatus, types ...v1.PodConditionType) (kept []v1.PodCondition) {
	for _, c := range status.Conditions {
		if slices.Contains(types, c.Type) {
			kept = append(kept, v1.PodCondition{Type: c.Type, Status: c.Status, Reason: c.Reason, LastTransitionTime: c.LastTransitionTime})
		}
	}
	return kept
}

func essenceOfContainers(statuses []v1.ContainerStatus) (kept []v1.ContainerStatus) {
	for _, s := range statuses {
		if s.ContainerID == "" {
			continue
		}
		if s.State.Waiting != nil {
			s.State.Waiting = &v1.ContainerStateWaiting{} // Its reason changes with every attempt.
		}
		kept = append(kept, v1.ContainerStatus{
			Name: s.Name, ContainerID: s.ContainerID, RestartCount: s.RestartCount, Image: s.Image, ImageID: s.ImageID,
			State: s.State, LastTerminationState: s.LastTerminationState, Started: s.Started,
			Resources: s.Resources, AllocatedResources: s.AllocatedResources,
		})
	}
	return kept
}
