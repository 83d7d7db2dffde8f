package critest

import (
	"context"
	"iter"
	"slices"

	"google.golang.org/grpc"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// inBatches sends by count, whatever the size, and nothing for an empty list.
func inBatches[T any](items []T, size int, send func([]T) error) error {
	for batch := range slices.Chunk(items, size) {
		if err := send(batch); err != nil {
			return err
		}
	}
	return nil
}

// A containerFilter is a filter of containers or of their stats.
type containerFilter interface {
	GetId() string
	GetPodSandboxId() string
	GetLabelSelector() map[string]string
}

// matchingContainers needs mu held.
func (r *Runtime) matchingContainers(filter containerFilter) iter.Seq[*container] {
	candidates := r.containers.candidates(filter.GetLabelSelector())
	if s, ok := r.sandboxes.byID[filter.GetPodSandboxId()]; ok {
		candidates = s.containers
	} else if filter.GetPodSandboxId() != "" {
		candidates = nil
	}
	return matching(candidates, filter.GetId(), filter.GetLabelSelector())
}

// matchingSandboxes needs mu held.
func (r *Runtime) matchingSandboxes(id string, selector map[string]string) iter.Seq[*sandbox] {
	return matching(r.sandboxes.candidates(selector), id, selector)
}

func (r *Runtime) listContainers(filter *runtimeapi.ContainerFilter) []*runtimeapi.Container {
	r.mu.Lock()
	defer r.mu.Unlock()
	var items []*runtimeapi.Container
	for c := range r.matchingContainers(filter) {
		if want := filter.GetState(); want != nil && want.GetState() != c.state {
			continue
		}
		item := &runtimeapi.Container{
			Id:           c.id,
			PodSandboxId: c.sandbox.id,
			Metadata:     c.config.GetMetadata(),
			Image:        c.config.GetImage(),
			ImageRef:     c.image.GetId(),
			State:        c.state,
			CreatedAt:    c.createdAt,
			Labels:       c.config.GetLabels(),
			Annotations:  c.config.GetAnnotations(),
		}
		if !r.legacy {
			item.ImageId = c.image.GetId()
		}
		items = append(items, item)
	}
	return items
}

func (r *Runtime) listSandboxes(filter *runtimeapi.PodSandboxFilter) []*runtimeapi.PodSandbox {
	r.mu.Lock()
	defer r.mu.Unlock()
	var items []*runtimeapi.PodSandbox
	for s := range r.matchingSandboxes(filter.GetId(), filter.GetLabelSelector()) {
		if want := filter.GetState(); want != nil && want.GetState() != s.state {
			continue
		}
		items = append(items, &runtimeapi.PodSandbox{
			Id:             s.id,
			Metadata:       s.config.GetMetadata(),
			State:          s.state,
			CreatedAt:      s.createdAt,
			Labels:         s.config.GetLabels(),
			Annotations:    s.config.GetAnnotations(),
			RuntimeHandler: s.handler,
		})
	}
	return items
}

func (r runtimeService) ListContainers(_ context.Context, request *runtimeapi.ListContainersRequest) (*runtimeapi.ListContainersResponse, error) {
	return &runtimeapi.ListContainersResponse{Containers: r.listContainers(request.GetFilter())}, nil
}

func (r runtimeService) StreamContainers(request *runtimeapi.StreamContainersRequest, stream grpc.ServerStreamingServer[runtimeapi.StreamContainersResponse]) error {
	return inBatches(r.listContainers(request.GetFilter()), r.opts.BatchSize, func(batch []*runtimeapi.Container) error {
		return stream.Send(&runtimeapi.StreamContainersResponse{Containers: batch})
	})
}

func (r runtimeService) ListPodSandbox(_ context.Context, request *runtimeapi.ListPodSandboxRequest) (*runtimeapi.ListPodSandboxResponse, error) {
	return &runtimeapi.ListPodSandboxResponse{Items: r.listSandboxes(request.GetFilter())}, nil
}

func (r runtimeService) StreamPodSandboxes(request *runtimeapi.StreamPodSandboxesRequest, stream grpc.ServerStreamingServer[runtimeapi.StreamPodSandboxesResponse]) error {
	return inBatches(r.listSandboxes(request.GetFilter()), r.opts.BatchSize, func(batch []*runtimeapi.PodSandbox) error {
		return stream.Send(&runtimeapi.StreamPodSandboxesResponse{PodSandboxes: batch})
	})
}
