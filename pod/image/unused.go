package image

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	crierrors "k8s.io/cri-api/pkg/errors"
)

// listUnused returns the images that may be removed, the least recently used first.
// If any list is incomplete, none may be.
func (m *Manager) listUnused(ctx context.Context) ([]unusedImage, error) {
	listed := time.Now()
	var images []*runtimeapi.Image
	for image, err := range m.client.Images(ctx, nil) {
		if err != nil {
			return nil, fmt.Errorf("list images: %w", err)
		}
		images = append(images, image)
	}
	inUse, err := m.imagesInUse(ctx)
	if err != nil {
		return nil, err
	}
	unused := slices.DeleteFunc(m.usage.observe(images, inUse, listed), func(image unusedImage) bool {
		return listed.Sub(image.firstSeen) < m.opts.GC.MinAge
	})
	slices.SortFunc(unused, func(a, b unusedImage) int {
		return cmp.Or(a.lastUsed.Compare(b.lastUsed), a.firstSeen.Compare(b.firstSeen), cmp.Compare(a.GetId(), b.GetId()))
	})
	return unused, nil
}

// imagesInUse returns how the runtime's containers refer to their images: by ID or,
// in older runtimes, by digest. A tag is no evidence, for it can move.
func (m *Manager) imagesInUse(ctx context.Context) (map[string]bool, error) {
	inUse, err := m.sandboxImages(ctx)
	if err != nil {
		return nil, fmt.Errorf("look up the sandbox image: %w", err)
	}
	running := map[string]bool{}
	for container, err := range m.client.Containers(ctx, nil) {
		if err != nil {
			return nil, fmt.Errorf("list containers: %w", err)
		}
		inUse[container.GetImageId()], inUse[container.GetImageRef()] = true, true
		if container.GetState() == runtimeapi.ContainerState_CONTAINER_RUNNING {
			running[container.GetId()] = true
		}
	}
	maps.DeleteFunc(m.mounted, func(id string, _ []string) bool { return !running[id] })
	for id := range running {
		images, err := m.mountedImages(ctx, id)
		if err != nil {
			return nil, fmt.Errorf("read the mounts of container %s: %w", id, err)
		}
		for _, image := range images {
			inUse[image] = true
		}
	}
	return inUse, nil
}

// mountedImages returns a container's image volumes, which an earlier agent may have
// mounted. Only a status shows them. They never change, so it is asked for once, and
// a container whose status hangs later on stops no collection.
func (m *Manager) mountedImages(ctx context.Context, id string) ([]string, error) {
	images, known := m.mounted[id]
	if known {
		return images, nil
	}
	response, err := m.service.ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: id})
	if err != nil && !crierrors.IsNotFound(err) {
		return nil, err
	}
	for _, mount := range response.GetStatus().GetMounts() {
		if image := mount.GetImage().GetImage(); image != "" {
			images = append(images, image)
		}
	}
	m.mounted[id] = images
	return images, nil
}
