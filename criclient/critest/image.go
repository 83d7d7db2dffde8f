package critest

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/distribution/reference"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const pulledImageSize = 1 << 20

// AddImage puts an image in place, or replaces the one with its ID. Its names
// must be in full form, such as docker.io/library/busybox:latest, and are taken
// from any image that had them.
func (r *Runtime) AddImage(image *runtimeapi.Image) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.images.add(image)
}

// SetImageFsInfo fixes the answer to ImageFsInfo. By default it is one
// filesystem, mounted at /, that holds the sum of the images' sizes.
func (r *Runtime) SetImageFsInfo(info *runtimeapi.ImageFsInfoResponse) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.images.fsInfo = info
}

// imageStore is guarded by Runtime.mu. It replaces images, never changes them.
type imageStore struct {
	byID   map[string]*runtimeapi.Image
	byName map[string]string // tag or digest to ID
	fsInfo *runtimeapi.ImageFsInfoResponse
}

func namesOf(image *runtimeapi.Image) []string {
	return slices.Concat(image.GetRepoTags(), image.GetRepoDigests())
}

// find returns the image with this ID or name, or nil.
func (s *imageStore) find(name string) *runtimeapi.Image {
	if image, ok := s.byID[name]; ok {
		return image
	}
	ref, err := reference.ParseDockerRef(name)
	if err != nil {
		return nil
	}
	if id, ok := s.byName[ref.String()]; ok {
		return s.byID[id]
	}
	return nil
}

func (s *imageStore) add(image *runtimeapi.Image) {
	s.remove(s.byID[image.GetId()])
	s.byID[image.GetId()] = image
	for _, name := range namesOf(image) {
		if id, taken := s.byName[name]; taken && id != image.GetId() {
			previous, isName := proto.CloneOf(s.byID[id]), func(n string) bool { return n == name }
			previous.RepoTags = slices.DeleteFunc(previous.RepoTags, isName)
			previous.RepoDigests = slices.DeleteFunc(previous.RepoDigests, isName)
			s.byID[id] = previous
		}
		s.byName[name] = image.GetId()
	}
}

func (s *imageStore) remove(image *runtimeapi.Image) {
	for _, name := range namesOf(image) {
		delete(s.byName, name)
	}
	delete(s.byID, image.GetId())
}

// pull makes up an image for the name, unless there is one.
func (s *imageStore) pull(name string) (*runtimeapi.Image, error) {
	ref, err := reference.ParseDockerRef(name)
	if err != nil {
		return nil, fmt.Errorf("failed to parse image reference %q: %w", name, err)
	}
	if image := s.find(name); image != nil {
		return image, nil
	}
	image := &runtimeapi.Image{Id: "sha256:" + hashOf("config of "+ref.String()), Size: pulledImageSize}
	if _, byDigest := ref.(reference.Digested); byDigest {
		image.RepoDigests = []string{ref.String()}
	} else {
		image.RepoTags = []string{ref.String()}
		image.RepoDigests = []string{ref.Name() + "@sha256:" + hashOf("manifest of "+ref.String())}
	}
	s.add(image)
	return image, nil
}

func (r imageService) PullImage(_ context.Context, request *runtimeapi.PullImageRequest) (*runtimeapi.PullImageResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	image, err := r.images.pull(request.GetImage().GetImage())
	return &runtimeapi.PullImageResponse{ImageRef: image.GetId()}, err
}

func (r imageService) ImageStatus(_ context.Context, request *runtimeapi.ImageStatusRequest) (*runtimeapi.ImageStatusResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return &runtimeapi.ImageStatusResponse{Image: r.images.find(request.GetImage().GetImage())}, nil
}

func (r imageService) RemoveImage(_ context.Context, request *runtimeapi.RemoveImageRequest) (*runtimeapi.RemoveImageResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.images.remove(r.images.find(request.GetImage().GetImage()))
	return &runtimeapi.RemoveImageResponse{}, nil
}

func (r imageService) ImageFsInfo(context.Context, *runtimeapi.ImageFsInfoRequest) (*runtimeapi.ImageFsInfoResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.images.fsInfo != nil {
		return r.images.fsInfo, nil
	}
	var used uint64
	for _, image := range r.images.byID {
		used += image.GetSize()
	}
	return &runtimeapi.ImageFsInfoResponse{ImageFilesystems: []*runtimeapi.FilesystemUsage{{
		Timestamp:  time.Now().UnixNano(),
		FsId:       &runtimeapi.FilesystemIdentifier{Mountpoint: "/"},
		UsedBytes:  &runtimeapi.UInt64Value{Value: used},
		InodesUsed: &runtimeapi.UInt64Value{Value: uint64(len(r.images.byID))},
	}}}, nil
}

// listImages takes no filter, since containerd ignores it.
func (r *Runtime) listImages() []*runtimeapi.Image {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Values(r.images.byID))
}

func (r imageService) ListImages(context.Context, *runtimeapi.ListImagesRequest) (*runtimeapi.ListImagesResponse, error) {
	return &runtimeapi.ListImagesResponse{Images: r.listImages()}, nil
}

func (r imageService) StreamImages(_ *runtimeapi.StreamImagesRequest, stream grpc.ServerStreamingServer[runtimeapi.StreamImagesResponse]) error {
	return inBatches(r.listImages(), r.opts.BatchSize, func(batch []*runtimeapi.Image) error {
		return stream.Send(&runtimeapi.StreamImagesResponse{Images: batch})
	})
}
