package zeroplugin

import (
	"context"
	"slices"
	"strings"

	"google.golang.org/grpc"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	registerapi "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
)

// service answers the agent.
type service struct {
	pluginapi.UnimplementedDevicePluginServer
	registerapi.UnimplementedRegistrationServer
	*Plugin
}

func (service) GetInfo(context.Context, *registerapi.InfoRequest) (*registerapi.PluginInfo, error) {
	return &registerapi.PluginInfo{Type: registerapi.DevicePlugin, Name: string(Resource), SupportedVersions: []string{pluginapi.Version}}, nil
}

func (service) NotifyRegistrationStatus(context.Context, *registerapi.RegistrationStatus) (*registerapi.RegistrationStatusResponse, error) {
	return &registerapi.RegistrationStatusResponse{}, nil
}

func (s service) GetDevicePluginOptions(context.Context, *pluginapi.Empty) (*pluginapi.DevicePluginOptions, error) {
	return &pluginapi.DevicePluginOptions{PreStartRequired: s.PreStart, GetPreferredAllocationAvailable: true}, nil
}

func (s service) ListAndWatch(_ *pluginapi.Empty, stream grpc.ServerStreamingServer[pluginapi.ListAndWatchResponse]) error {
	for {
		s.mu.Lock()
		unhealthy, changed := s.unhealthy, s.changed
		s.mu.Unlock()
		list := &pluginapi.ListAndWatchResponse{}
		for _, id := range s.IDs {
			device := &pluginapi.Device{ID: id, Health: pluginapi.Healthy}
			if slices.Contains(unhealthy, id) {
				device.Health = pluginapi.Unhealthy
			}
			if node := slices.IndexFunc([]string{"n0-", "n1-"}, func(prefix string) bool { return strings.HasPrefix(id, prefix) }); node >= 0 {
				device.Topology = &pluginapi.TopologyInfo{Nodes: []*pluginapi.NUMANode{{ID: int64(node)}}}
			}
			list.Devices = append(list.Devices, device)
		}
		if err := stream.Send(list); err != nil {
			return err
		}
		select {
		case <-changed:
		case <-stream.Context().Done():
			return nil
		}
	}
}

func (service) GetPreferredAllocation(_ context.Context, request *pluginapi.PreferredAllocationRequest) (*pluginapi.PreferredAllocationResponse, error) {
	asked := request.ContainerRequests[0]
	ids := asked.MustIncludeDeviceIDs
	for _, id := range slices.Backward(slices.Sorted(slices.Values(asked.AvailableDeviceIDs))) {
		if len(ids) < int(asked.AllocationSize) && !slices.Contains(ids, id) {
			ids = append(ids, id)
		}
	}
	return &pluginapi.PreferredAllocationResponse{ContainerResponses: []*pluginapi.ContainerPreferredAllocationResponse{{DeviceIDs: ids}}}, nil
}

func (s service) Allocate(ctx context.Context, request *pluginapi.AllocateRequest) (*pluginapi.AllocateResponse, error) {
	ids := slices.Sorted(slices.Values(request.ContainerRequests[0].DevicesIds))
	answer := &pluginapi.ContainerAllocateResponse{Envs: map[string]string{Variable: strings.Join(ids, ",")}}
	for _, id := range ids {
		answer.Devices = append(answer.Devices, &pluginapi.DeviceSpec{HostPath: "/dev/zero", ContainerPath: "/dev/" + id, Permissions: "r"})
	}
	if s.Amend != nil {
		s.Amend(answer)
	}
	return &pluginapi.AllocateResponse{ContainerResponses: []*pluginapi.ContainerAllocateResponse{answer}}, s.intercept(ctx, ids)
}

func (s service) PreStartContainer(ctx context.Context, request *pluginapi.PreStartContainerRequest) (*pluginapi.PreStartContainerResponse, error) {
	return &pluginapi.PreStartContainerResponse{}, s.intercept(ctx, slices.Sorted(slices.Values(request.DevicesIds)))
}
