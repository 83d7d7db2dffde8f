package criruntime

import (
	"context"
	"errors"
	"fmt"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/lifecycle"
)

func wantsUserNamespace(pod *v1.Pod) bool { return !ptr.Deref(pod.Spec.HostUsers, true) }

// checkUserNamespace returns an error if a pod that wants its own users would get the host's.
func (r *Runtime) checkUserNamespace(ctx context.Context, spec lifecycle.SandboxSpec) error {
	if !wantsUserNamespace(spec.Pod) {
		return nil
	}
	if spec.Options.UserNamespace == nil {
		return errors.New("spec.hostUsers: no hook has given the pod its IDs")
	}
	// A runtime that doesn't know the field would ignore it.
	features, err := r.handlerFeatures(ctx, spec.Options.RuntimeHandler)
	if err == nil && !features.GetUserNamespaces() {
		return errors.New("spec.hostUsers: the runtime does not support user namespaces")
	}
	return err
}

// userNamespace is the node's if there are no mappings.
func userNamespace(ids *nodekit.IDMappings) *runtimeapi.UserNamespace {
	if ids == nil {
		return &runtimeapi.UserNamespace{Mode: runtimeapi.NamespaceMode_NODE}
	}
	return &runtimeapi.UserNamespace{Mode: runtimeapi.NamespaceMode_POD, Uids: idMappings(ids.UIDs), Gids: idMappings(ids.GIDs)}
}

func idMappings(ranges []nodekit.IDRange) []*runtimeapi.IDMapping {
	mappings := make([]*runtimeapi.IDMapping, len(ranges))
	for i, r := range ranges {
		mappings[i] = &runtimeapi.IDMapping{ContainerId: r.ContainerID, HostId: r.HostID, Length: r.Length}
	}
	return mappings
}

func idRanges(mappings []*runtimeapi.IDMapping) []nodekit.IDRange {
	ranges := make([]nodekit.IDRange, len(mappings))
	for i, m := range mappings {
		ranges[i] = nodekit.IDRange{ContainerID: m.ContainerId, HostID: m.HostId, Length: m.Length}
	}
	return ranges
}

// UserNamespaceOf returns the IDs of the pod's ready sandbox. It returns nil if there is no
// such sandbox, or if that has the host's users.
func (r *Runtime) UserNamespaceOf(ctx context.Context, pod types.UID) (*nodekit.IDMappings, error) {
	for sandbox, err := range r.client.Sandboxes(ctx, &runtimeapi.PodSandboxFilter{
		State:         &runtimeapi.PodSandboxStateValue{State: runtimeapi.PodSandboxState_SANDBOX_READY},
		LabelSelector: map[string]string{kubelettypes.KubernetesPodUIDLabel: string(pod)},
	}) {
		if err != nil {
			return nil, fmt.Errorf("listing sandboxes: %w", err)
		}
		answer, err := r.cri.PodSandboxStatus(ctx, &runtimeapi.PodSandboxStatusRequest{PodSandboxId: sandbox.Id})
		if err != nil {
			return nil, plain(err)
		}
		if users := answer.GetStatus().GetLinux().GetNamespaces().GetOptions().GetUsernsOptions(); len(users.GetUids()) > 0 {
			return &nodekit.IDMappings{UIDs: idRanges(users.Uids), GIDs: idRanges(users.Gids)}, nil
		}
	}
	return nil, nil
}
