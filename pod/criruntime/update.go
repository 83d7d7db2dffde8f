package criruntime

import (
	"context"
	"fmt"
	"strings"

	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"github.com/nodekit/nodekit"
)

var (
	_ nodekit.ContainerUpdater = (*Runtime)(nil)
	_ nodekit.SandboxUpdater   = (*Runtime)(nil)
)

// LiveContainers implements [nodekit.ContainerUpdater].
func (r *Runtime) LiveContainers(ctx context.Context) ([]nodekit.LiveContainer, error) {
	runtimeName, err := r.runtimeName(ctx)
	if err != nil {
		return nil, err
	}
	var live []nodekit.LiveContainer
	seen := map[string]bool{}
	// In this order, one that starts between the two lists is seen twice, not missed.
	for _, state := range []runtimeapi.ContainerState{runtimeapi.ContainerState_CONTAINER_CREATED, runtimeapi.ContainerState_CONTAINER_RUNNING} {
		for c, err := range r.client.Containers(ctx, &runtimeapi.ContainerFilter{State: &runtimeapi.ContainerStateValue{State: state}}) {
			if err != nil {
				return live, fmt.Errorf("listing containers: %w", err)
			}
			if uid := c.Labels[kubelettypes.KubernetesPodUIDLabel]; uid != "" && !seen[c.Id] {
				seen[c.Id] = true
				live = append(live, nodekit.LiveContainer{
					PodUID: types.UID(uid), Name: c.GetMetadata().GetName(), ID: nodekit.ContainerID{Runtime: runtimeName, ID: c.Id},
				})
			}
		}
	}
	return live, nil
}

// UpdateContainer implements [nodekit.ContainerUpdater].
func (r *Runtime) UpdateContainer(ctx context.Context, id nodekit.ContainerID, values nodekit.CgroupValues) error {
	end, err := r.turns.take(ctx, id.ID)
	if err != nil {
		return err
	}
	defer end()
	_, err = r.cri.UpdateContainerResources(ctx, &runtimeapi.UpdateContainerResourcesRequest{ContainerId: id.ID, Linux: criResources(&values)})
	if grpcstatus.Code(err) != codes.NotFound {
		r.unsettle(id)
	}
	if err == nil {
		return nil
	}
	// Runtimes have no one answer for a container that has just ended.
	response, statusErr := r.cri.ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: id.ID})
	if grpcstatus.Code(statusErr) == codes.NotFound || response.GetStatus().GetState() == runtimeapi.ContainerState_CONTAINER_EXITED {
		return nil
	}
	return plain(err)
}

// UpdateSandbox implements [nodekit.SandboxUpdater].
func (r *Runtime) UpdateSandbox(ctx context.Context, id nodekit.SandboxID, options *nodekit.SandboxOptions) error {
	_, err := r.cri.UpdatePodSandboxResources(ctx, &runtimeapi.UpdatePodSandboxResourcesRequest{
		PodSandboxId: string(id), Resources: criResources(options.Resources), Overhead: criResources(options.Overhead),
	})
	answer := grpcstatus.Convert(err)
	// containerd 2.2 has no code for it.
	saysUnimplemented := answer.Code() == codes.Unknown && strings.Contains(answer.Message(), "not implemented")
	if answer.Code() == codes.Unimplemented || saysUnimplemented {
		return nil
	}
	return unlessGone(err)
}

// unsettle outdates what any observation so far has read of an instance, even one
// that is still under way.
func (r *Runtime) unsettle(id nodekit.ContainerID) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.updates++
	r.lastUpdate[id.ID] = r.updates
}

func (r *Runtime) updatedSince(record *podRecord, id nodekit.ContainerID) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.lastUpdate[id.ID] > record.updates
}
