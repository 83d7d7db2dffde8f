package critest

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// workingSetMetric is the one metric that the runtime reports.
const workingSetMetric = "container_memory_working_set_bytes"

// SetContainerStats fixes a container's usage, which is zero by default. The
// runtime fills in the attributes, and reports only the writable layer of a
// container that is not running.
func (r *Runtime) SetContainerStats(id string, stats *runtimeapi.ContainerStats) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	c, err := r.container(id)
	if err == nil {
		c.stats = stats
	}
	return err
}

// SetSandboxStats fixes a sandbox's usage, which is zero by default. The
// runtime fills in the containers.
func (r *Runtime) SetSandboxStats(id string, stats *runtimeapi.LinuxPodSandboxStats) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	s, err := r.sandbox(id)
	if err == nil {
		s.stats = stats
	}
	return err
}

func zeroUsage() (*runtimeapi.CpuUsage, *runtimeapi.MemoryUsage, *runtimeapi.FilesystemUsage) {
	now, zero := time.Now().UnixNano(), &runtimeapi.UInt64Value{}
	return &runtimeapi.CpuUsage{Timestamp: now, UsageCoreNanoSeconds: zero, UsageNanoCores: zero},
		&runtimeapi.MemoryUsage{Timestamp: now, WorkingSetBytes: zero, UsageBytes: zero, RssBytes: zero},
		&runtimeapi.FilesystemUsage{Timestamp: now, FsId: &runtimeapi.FilesystemIdentifier{Mountpoint: "/"}, UsedBytes: zero, InodesUsed: zero}
}

func (c *container) usage() *runtimeapi.ContainerStats {
	stats := proto.CloneOf(c.stats)
	if stats == nil {
		stats = &runtimeapi.ContainerStats{}
		stats.Cpu, stats.Memory, stats.WritableLayer = zeroUsage()
	}
	if !c.running() {
		stats = &runtimeapi.ContainerStats{WritableLayer: stats.GetWritableLayer()}
	}
	stats.Attributes = &runtimeapi.ContainerAttributes{
		Id: c.id, Metadata: c.config.GetMetadata(), Labels: c.config.GetLabels(), Annotations: c.config.GetAnnotations(),
	}
	return stats
}

func (s *sandbox) usage() *runtimeapi.PodSandboxStats {
	linux := proto.CloneOf(s.stats)
	if linux == nil {
		linux = &runtimeapi.LinuxPodSandboxStats{}
		linux.Cpu, linux.Memory, _ = zeroUsage()
	}
	linux.Containers = nil
	for _, c := range s.containers {
		linux.Containers = append(linux.Containers, c.usage())
	}
	return &runtimeapi.PodSandboxStats{
		Attributes: &runtimeapi.PodSandboxAttributes{
			Id: s.id, Metadata: s.config.GetMetadata(), Labels: s.config.GetLabels(), Annotations: s.config.GetAnnotations(),
		},
		Linux: linux,
	}
}

func (r *Runtime) listContainerStats(filter *runtimeapi.ContainerStatsFilter) []*runtimeapi.ContainerStats {
	r.mu.Lock()
	defer r.mu.Unlock()
	var items []*runtimeapi.ContainerStats
	for c := range r.matchingContainers(filter) {
		items = append(items, c.usage())
	}
	return items
}

func (r *Runtime) listSandboxStats(filter *runtimeapi.PodSandboxStatsFilter) []*runtimeapi.PodSandboxStats {
	r.mu.Lock()
	defer r.mu.Unlock()
	var items []*runtimeapi.PodSandboxStats
	for s := range r.matchingSandboxes(filter.GetId(), filter.GetLabelSelector()) {
		if s.ready() {
			items = append(items, s.usage())
		}
	}
	return items
}

func (r *Runtime) listSandboxMetrics() []*runtimeapi.PodSandboxMetrics {
	workingSet := func(memory *runtimeapi.MemoryUsage) []*runtimeapi.Metric {
		return []*runtimeapi.Metric{{
			Name: workingSetMetric, MetricType: runtimeapi.MetricType_GAUGE, Timestamp: memory.GetTimestamp(), Value: memory.GetWorkingSetBytes(),
		}}
	}
	var items []*runtimeapi.PodSandboxMetrics
	for _, pod := range r.listSandboxStats(nil) {
		item := &runtimeapi.PodSandboxMetrics{PodSandboxId: pod.GetAttributes().GetId(), Metrics: workingSet(pod.GetLinux().GetMemory())}
		for _, c := range pod.GetLinux().GetContainers() {
			if c.GetMemory() != nil {
				item.ContainerMetrics = append(item.ContainerMetrics, &runtimeapi.ContainerMetrics{
					ContainerId: c.GetAttributes().GetId(), Metrics: workingSet(c.GetMemory()),
				})
			}
		}
		items = append(items, item)
	}
	return items
}

func (r runtimeService) ContainerStats(_ context.Context, request *runtimeapi.ContainerStatsRequest) (*runtimeapi.ContainerStatsResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	c, err := r.container(request.GetContainerId())
	if err != nil {
		return nil, err
	}
	return &runtimeapi.ContainerStatsResponse{Stats: c.usage()}, nil
}

func (r runtimeService) PodSandboxStats(_ context.Context, request *runtimeapi.PodSandboxStatsRequest) (*runtimeapi.PodSandboxStatsResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s, err := r.readySandbox(request.GetPodSandboxId())
	if err != nil {
		return nil, err
	}
	return &runtimeapi.PodSandboxStatsResponse{Stats: s.usage()}, nil
}

func (r runtimeService) ListContainerStats(_ context.Context, request *runtimeapi.ListContainerStatsRequest) (*runtimeapi.ListContainerStatsResponse, error) {
	return &runtimeapi.ListContainerStatsResponse{Stats: r.listContainerStats(request.GetFilter())}, nil
}

func (r runtimeService) StreamContainerStats(request *runtimeapi.StreamContainerStatsRequest, stream grpc.ServerStreamingServer[runtimeapi.StreamContainerStatsResponse]) error {
	return inBatches(r.listContainerStats(request.GetFilter()), r.opts.BatchSize, func(batch []*runtimeapi.ContainerStats) error {
		return stream.Send(&runtimeapi.StreamContainerStatsResponse{ContainerStats: batch})
	})
}

func (r runtimeService) ListPodSandboxStats(_ context.Context, request *runtimeapi.ListPodSandboxStatsRequest) (*runtimeapi.ListPodSandboxStatsResponse, error) {
	if request.GetFilter() == nil {
		if err := r.unfilteredStatsFault(); err != nil {
			return nil, err
		}
	}
	return &runtimeapi.ListPodSandboxStatsResponse{Stats: r.listSandboxStats(request.GetFilter())}, nil
}

// unfilteredStatsFault imitates containerd 1.6, which skips the sandboxes that
// are not ready only if it has a filter.
func (r *Runtime) unfilteredStatsFault() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, s := range r.sandboxes.byID {
		if r.legacy && !s.ready() {
			return fmt.Errorf("sandbox container %q is not in ready state", s.id)
		}
	}
	return nil
}

func (r runtimeService) StreamPodSandboxStats(request *runtimeapi.StreamPodSandboxStatsRequest, stream grpc.ServerStreamingServer[runtimeapi.StreamPodSandboxStatsResponse]) error {
	return inBatches(r.listSandboxStats(request.GetFilter()), r.opts.BatchSize, func(batch []*runtimeapi.PodSandboxStats) error {
		return stream.Send(&runtimeapi.StreamPodSandboxStatsResponse{PodSandboxStats: batch})
	})
}

func (r runtimeService) ListMetricDescriptors(context.Context, *runtimeapi.ListMetricDescriptorsRequest) (*runtimeapi.ListMetricDescriptorsResponse, error) {
	return &runtimeapi.ListMetricDescriptorsResponse{Descriptors: []*runtimeapi.MetricDescriptor{
		{Name: workingSetMetric, Help: "Current working set in bytes."},
	}}, nil
}

func (r runtimeService) ListPodSandboxMetrics(context.Context, *runtimeapi.ListPodSandboxMetricsRequest) (*runtimeapi.ListPodSandboxMetricsResponse, error) {
	return &runtimeapi.ListPodSandboxMetricsResponse{PodMetrics: r.listSandboxMetrics()}, nil
}

func (r runtimeService) StreamPodSandboxMetrics(_ *runtimeapi.StreamPodSandboxMetricsRequest, stream grpc.ServerStreamingServer[runtimeapi.StreamPodSandboxMetricsResponse]) error {
	return inBatches(r.listSandboxMetrics(), r.opts.BatchSize, func(batch []*runtimeapi.PodSandboxMetrics) error {
		return stream.Send(&runtimeapi.StreamPodSandboxMetricsResponse{PodSandboxMetrics: batch})
	})
}
