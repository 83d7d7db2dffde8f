package critest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// A Container is a snapshot of one container.
type Container struct {
	SandboxID string
	Config    *runtimeapi.ContainerConfig // as the runtime was given it
	Status    *runtimeapi.ContainerStatus
}

// Containers returns every container, oldest first.
func (r *Runtime) Containers() []Container {
	r.mu.Lock()
	defer r.mu.Unlock()
	var all []Container
	for _, c := range r.containers.byID {
		all = append(all, Container{SandboxID: c.sandbox.id, Config: c.config, Status: c.status(r.legacy)})
	}
	slices.SortFunc(all, func(a, b Container) int { return cmp.Compare(a.Status.GetCreatedAt(), b.Status.GetCreatedAt()) })
	return all
}

// AddContainer puts a container in place with no call and no event, and returns
// its ID. It has the zero [Behavior], and its image need not be present. It
// panics if the sandbox is unknown, or the container has no metadata or a name
// that is taken.
func (r *Runtime) AddContainer(sandboxID string, config *runtimeapi.ContainerConfig, state runtimeapi.ContainerState) string {
	r.mu.Lock()
	defer r.mu.Unlock()
	s, err := r.sandbox(sandboxID)
	if err != nil {
		panic(fmt.Sprintf("critest: AddContainer: %v", err))
	}
	c, err := r.addContainer(s, config)
	if err != nil {
		panic(fmt.Sprintf("critest: AddContainer: %v", err))
	}
	if c.state = state; state != runtimeapi.ContainerState_CONTAINER_CREATED {
		c.startedAt = r.now()
	}
	if state == runtimeapi.ContainerState_CONTAINER_EXITED {
		r.recordExit(c, Exit{})
	}
	return c.id
}

type container struct {
	id, name  string
	sandbox   *sandbox
	config    *runtimeapi.ContainerConfig
	image     *runtimeapi.Image // nil if seeded without one
	behavior  Behavior
	resources *runtimeapi.LinuxContainerResources
	stats     *runtimeapi.ContainerStats // nil unless the test set them

	state                            runtimeapi.ContainerState
	createdAt, startedAt, finishedAt int64
	exit                             Exit
	exited                           chan struct{}
	timers                           []*time.Timer
}

func (c *container) labels() map[string]string { return c.config.GetLabels() }

func (c *container) running() bool { return c.state == runtimeapi.ContainerState_CONTAINER_RUNNING }

func (c *container) alive() bool {
	return c.running() || c.state == runtimeapi.ContainerState_CONTAINER_UNKNOWN
}

func (c *container) stopTimers() {
	for _, timer := range c.timers {
		timer.Stop()
	}
	c.timers = nil
}

func (c *container) status(legacy bool) *runtimeapi.ContainerStatus {
	s := &runtimeapi.ContainerStatus{
		Id:          c.id,
		Metadata:    c.config.GetMetadata(),
		State:       c.state,
		CreatedAt:   c.createdAt,
		StartedAt:   c.startedAt,
		FinishedAt:  c.finishedAt,
		ExitCode:    c.exit.Code,
		Reason:      c.exit.Reason,
		Message:     c.exit.Message,
		Image:       c.config.GetImage(),
		ImageRef:    c.image.GetId(),
		Labels:      c.config.GetLabels(),
		Annotations: c.config.GetAnnotations(),
		Mounts:      c.config.GetMounts(),
		Resources:   &runtimeapi.ContainerResources{Linux: c.resources},
	}
	if tags := c.image.GetRepoTags(); len(tags) > 0 {
		s.Image = &runtimeapi.ImageSpec{Image: tags[0]}
	}
	if digests := c.image.GetRepoDigests(); len(digests) > 0 {
		s.ImageRef = digests[0]
	}
	if dir, file := c.sandbox.config.GetLogDirectory(), c.config.GetLogPath(); dir != "" && file != "" {
		s.LogPath = filepath.Join(dir, file)
	}
	if !legacy {
		s.ImageId, s.StopSignal = c.image.GetId(), c.config.GetStopSignal()
	}
	return s
}

// The methods of Runtime below need mu held.

func (r *Runtime) container(id string) (*container, error) {
	if c, ok := r.containers.byID[id]; ok {
		return c, nil
	}
	return nil, status.Errorf(codes.NotFound, "container %q: not found", id)
}

func (r *Runtime) runningContainer(id string) (*container, error) {
	c, err := r.container(id)
	if err == nil && !c.running() {
		return nil, fmt.Errorf("container %q is in %s state", id, c.state)
	}
	return c, err
}

func (r *Runtime) addContainer(s *sandbox, config *runtimeapi.ContainerConfig) (*container, error) {
	meta, pod := config.GetMetadata(), s.config.GetMetadata()
	if meta == nil {
		return nil, errors.New("container config must include metadata")
	}
	c := &container{
		id: r.newID(),
		// The sandbox's attempt is no part of it: names outlast sandboxes.
		name:      fmt.Sprintf("%s_%s_%s_%s_%d", meta.GetName(), pod.GetName(), pod.GetNamespace(), pod.GetUid(), meta.GetAttempt()),
		sandbox:   s,
		config:    config,
		image:     r.images.find(config.GetImage().GetImage()),
		resources: config.GetLinux().GetResources(),
		createdAt: r.now(),
		exited:    make(chan struct{}),
	}
	if err := r.reserve("container", c.name, c.id); err != nil {
		return nil, err
	}
	r.containers.add(c.id, c)
	s.containers[c.id] = c
	return c, nil
}

func (r *Runtime) removeContainer(c *container) {
	r.finish(c, Exit{Code: killedCode})
	r.containers.remove(c.id)
	delete(c.sandbox.containers, c.id)
	delete(r.names, c.name)
	r.publish(runtimeapi.ContainerEventType_CONTAINER_DELETED_EVENT, c.id, c.sandbox)
}

func (r runtimeService) CreateContainer(_ context.Context, request *runtimeapi.CreateContainerRequest) (*runtimeapi.CreateContainerResponse, error) {
	r.mu.Lock()
	choose := r.behavior
	r.mu.Unlock()
	var behavior Behavior
	if choose != nil {
		behavior = choose(request.GetSandboxConfig(), request.GetConfig())
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	s, err := r.readySandbox(request.GetPodSandboxId())
	if err != nil {
		return nil, err
	}
	if image := request.GetConfig().GetImage().GetImage(); r.images.find(image) == nil {
		return nil, status.Errorf(codes.NotFound, "failed to resolve image %q: not found", image)
	}
	c, err := r.addContainer(s, request.GetConfig())
	if err != nil {
		return nil, err
	}
	c.behavior = behavior
	r.publish(runtimeapi.ContainerEventType_CONTAINER_CREATED_EVENT, c.id, s)
	return &runtimeapi.CreateContainerResponse{ContainerId: c.id}, nil
}

func (r runtimeService) StartContainer(_ context.Context, request *runtimeapi.StartContainerRequest) (*runtimeapi.StartContainerResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	c, err := r.container(request.GetContainerId())
	if err != nil {
		return nil, err
	}
	if c.state != runtimeapi.ContainerState_CONTAINER_CREATED {
		return nil, fmt.Errorf("container %q is in %s state", c.id, c.state)
	}
	if !c.sandbox.ready() {
		c.behavior.StartError = fmt.Sprintf("sandbox container %q is not running", c.sandbox.id)
	}
	return &runtimeapi.StartContainerResponse{}, r.start(c)
}

func (r runtimeService) StopContainer(ctx context.Context, request *runtimeapi.StopContainerRequest) (*runtimeapi.StopContainerResponse, error) {
	c, err := r.signalStop(request)
	if c == nil {
		return &runtimeapi.StopContainerResponse{}, err
	}
	grace := time.NewTimer(seconds(request.GetTimeout()))
	defer grace.Stop()
	select {
	case <-c.exited:
	case <-grace.C:
		r.mu.Lock()
		defer r.mu.Unlock()
		r.finish(c, Exit{Code: killedCode})
	case <-ctx.Done(): // as in containerd, nobody is left to kill it
		return nil, status.FromContextError(ctx.Err()).Err()
	}
	return &runtimeapi.StopContainerResponse{}, nil
}

// signalStop returns the container if there is one to wait for.
func (r runtimeService) signalStop(request *runtimeapi.StopContainerRequest) (*container, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	c, err := r.container(request.GetContainerId())
	if err != nil {
		return nil, r.stopUnknown(err)
	}
	if !c.alive() {
		return nil, nil
	}
	if request.GetTimeout() > 0 {
		r.finishAfter(c, c.behavior.StopDelay, Exit{Code: c.behavior.StopCode})
	}
	return c, nil
}

func seconds(n int64) time.Duration {
	return time.Duration(min(max(n, 0), int64(math.MaxInt64/time.Second))) * time.Second
}

func (r runtimeService) RemoveContainer(_ context.Context, request *runtimeapi.RemoveContainerRequest) (*runtimeapi.RemoveContainerResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if c, ok := r.containers.byID[request.GetContainerId()]; ok {
		r.removeContainer(c)
	}
	return &runtimeapi.RemoveContainerResponse{}, nil
}

func (r runtimeService) ContainerStatus(_ context.Context, request *runtimeapi.ContainerStatusRequest) (*runtimeapi.ContainerStatusResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	c, err := r.container(request.GetContainerId())
	if err != nil {
		return nil, err
	}
	return &runtimeapi.ContainerStatusResponse{Status: c.status(r.legacy)}, nil
}

// UpdateContainerResources leaves alone the fields that the request leaves zero.
func (r runtimeService) UpdateContainerResources(_ context.Context, request *runtimeapi.UpdateContainerResourcesRequest) (*runtimeapi.UpdateContainerResourcesResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	c, err := r.container(request.GetContainerId())
	if err != nil {
		return nil, err
	}
	merged := &runtimeapi.LinuxContainerResources{}
	proto.Merge(merged, c.resources)
	if len(request.GetLinux().GetHugepageLimits()) > 0 {
		merged.HugepageLimits = nil // Merge would append
	}
	proto.Merge(merged, request.GetLinux())
	c.resources = merged
	return &runtimeapi.UpdateContainerResourcesResponse{}, nil
}

func (r runtimeService) ReopenContainerLog(_ context.Context, request *runtimeapi.ReopenContainerLogRequest) (*runtimeapi.ReopenContainerLogResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	_, err := r.runningContainer(request.GetContainerId())
	return &runtimeapi.ReopenContainerLogResponse{}, err
}
