package criruntime

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"
)

// RunningPods returns the pods that have a ready sandbox or a running container, wanted or
// not, newest first. Each has only its namespace, name and UID, and the names and images of
// its running containers.
func (r *Runtime) RunningPods(ctx context.Context) ([]v1.Pod, error) {
	pods := map[types.UID]v1.Pod{}
	created := map[types.UID]int64{}
	ready := &runtimeapi.PodSandboxStateValue{State: runtimeapi.PodSandboxState_SANDBOX_READY}
	for s, err := range r.client.Sandboxes(ctx, &runtimeapi.PodSandboxFilter{State: ready}) {
		if err != nil {
			return nil, fmt.Errorf("listing sandboxes: %w", err)
		}
		meta := s.GetMetadata()
		uid := types.UID(meta.GetUid())
		pods[uid] = v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: meta.GetNamespace(), Name: meta.GetName(), UID: uid}}
		created[uid] = s.CreatedAt
	}
	running := &runtimeapi.ContainerStateValue{State: runtimeapi.ContainerState_CONTAINER_RUNNING}
	for c, err := range r.client.Containers(ctx, &runtimeapi.ContainerFilter{State: running}) {
		if err != nil {
			return nil, fmt.Errorf("listing containers: %w", err)
		}
		uid := types.UID(c.Labels[kubelettypes.KubernetesPodUIDLabel])
		if uid == "" {
			continue // No agent made it.
		}
		pod := pods[uid] // Its sandbox may have died.
		pod.Namespace = c.Labels[kubelettypes.KubernetesPodNamespaceLabel]
		pod.Name = c.Labels[kubelettypes.KubernetesPodNameLabel]
		pod.UID = uid
		pod.Spec.Containers = append(pod.Spec.Containers, v1.Container{Name: c.GetMetadata().GetName(), Image: c.GetImage().GetImage()})
		pods[uid] = pod
	}
	return slices.SortedFunc(maps.Values(pods), func(a, b v1.Pod) int {
		return cmp.Or(cmp.Compare(created[b.UID], created[a.UID]), cmp.Compare(a.UID, b.UID))
	}), nil
}
