package podresources

import (
	"cmp"
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"
	"k8s.io/utils/cpuset"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/internal/podstatus"
)

// lister answers the API's calls.
type lister struct {
	podresourcesapi.UnimplementedPodResourcesListerServer
	pods Pods
	opts Options
}

func (l *lister) List(context.Context, *podresourcesapi.ListPodResourcesRequest) (*podresourcesapi.ListPodResourcesResponse, error) {
	response := &podresourcesapi.ListPodResourcesResponse{}
	for snapshot := range l.pods.All() {
		if !finished(snapshot) {
			response.PodResources = append(response.PodResources, l.describe(snapshot.Pod))
		}
	}
	return response, nil
}

func (l *lister) Get(_ context.Context, request *podresourcesapi.GetPodResourcesRequest) (*podresourcesapi.GetPodResourcesResponse, error) {
	// A pod that is still stopping may share its name with its successor.
	var newest *nodekit.PodSnapshot
	for snapshot := range l.pods.All() {
		if pod := snapshot.Pod; pod.Name == request.GetPodName() && pod.Namespace == request.GetPodNamespace() &&
			!finished(snapshot) && (newest == nil || snapshot.Life > newest.Life) {
			newest = snapshot
		}
	}
	if newest == nil {
		return nil, status.Errorf(codes.NotFound, "pod %.253q in namespace %.63q not found", request.GetPodName(), request.GetPodNamespace())
	}
	return &podresourcesapi.GetPodResourcesResponse{PodResources: l.describe(newest.Pod)}, nil
}

func (l *lister) GetAllocatableResources(context.Context, *podresourcesapi.AllocatableResourcesRequest) (*podresourcesapi.AllocatableResourcesResponse, error) {
	response := &podresourcesapi.AllocatableResourcesResponse{}
	if l.opts.CPUs != nil {
		response.CpuIds = cpuIDs(l.opts.CPUs.AllocatableCPUs())
	}
	if l.opts.Devices != nil {
		response.Devices = devicesOf(l.opts.Devices.AllocatableDevices())
	}
	if l.opts.Memory != nil {
		response.Memory = memoryOf(l.opts.Memory.AllocatableMemory())
	}
	return response, nil
}

func (l *lister) describe(pod *v1.Pod) *podresourcesapi.PodResources {
	described := &podresourcesapi.PodResources{Name: pod.Name, Namespace: pod.Namespace}
	for c := range podspec.All(pod) {
		if c.Kind != podspec.Sidecar && c.Kind != podspec.App {
			continue
		}
		container := &podresourcesapi.ContainerResources{Name: c.Name}
		if l.opts.CPUs != nil {
			container.CpuIds = cpuIDs(l.opts.CPUs.ExclusiveCPUs(pod, c.Container))
		}
		if l.opts.Claims != nil {
			container.DynamicResources = l.opts.Claims.DynamicResources(pod, c.Container)
		}
		if l.opts.Devices != nil {
			container.Devices = devicesOf(l.opts.Devices.AllocatedDevices(pod, c.Container))
		}
		if l.opts.Memory != nil {
			container.Memory = memoryOf(l.opts.Memory.PinnedMemory(pod, c.Container))
		}
		described.Containers = append(described.Containers, container)
	}
	return described
}

// finished reports whether the pod's phase is terminal, by when it holds nothing.
func finished(snapshot *nodekit.PodSnapshot) bool {
	return podstatus.Terminal(cmp.Or(snapshot.Status, &snapshot.Pod.Status))
}

func cpuIDs(cpus cpuset.CPUSet) []int64 {
	var ids []int64
	for _, id := range cpus.List() {
		ids = append(ids, int64(id))
	}
	return ids
}

// devicesOf has an entry for each device, and all its NUMA nodes in that.
func devicesOf(devices []nodekit.PluginDevice) (entries []*podresourcesapi.ContainerDevices) {
	for _, d := range devices {
		entries = append(entries, &podresourcesapi.ContainerDevices{ResourceName: string(d.Resource), DeviceIds: []string{d.ID}, Topology: topologyOf(d.Nodes)})
	}
	return entries
}

func memoryOf(blocks []nodekit.MemoryBlock) (entries []*podresourcesapi.ContainerMemory) {
	for _, b := range blocks {
		entries = append(entries, &podresourcesapi.ContainerMemory{MemoryType: string(b.Type), Size: uint64(b.Bytes), Topology: topologyOf(b.Nodes)})
	}
	return entries
}

func topologyOf(nodes nodekit.NUMANodes) *podresourcesapi.TopologyInfo {
	if nodes == 0 {
		return nil
	}
	topology := &podresourcesapi.TopologyInfo{}
	for id := range nodes.All() {
		topology.Nodes = append(topology.Nodes, &podresourcesapi.NUMANode{ID: int64(id)})
	}
	return topology
}
