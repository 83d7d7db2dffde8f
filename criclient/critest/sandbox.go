package critest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// A Sandbox is a snapshot of one pod sandbox.
type Sandbox struct {
	Config *runtimeapi.PodSandboxConfig // as the runtime was given it
	Status *runtimeapi.PodSandboxStatus
}

// Sandboxes returns every sandbox, oldest first.
func (r *Runtime) Sandboxes() []Sandbox {
	r.mu.Lock()
	defer r.mu.Unlock()
	var all []Sandbox
	for _, s := range r.sandboxes.byID {
		all = append(all, Sandbox{Config: s.config, Status: s.status()})
	}
	slices.SortFunc(all, func(a, b Sandbox) int { return cmp.Compare(a.Status.GetCreatedAt(), b.Status.GetCreatedAt()) })
	return all
}

// AddSandbox puts a sandbox in place with no call and no event, and returns its
// ID. It panics if the sandbox has no metadata or its name is taken.
func (r *Runtime) AddSandbox(config *runtimeapi.PodSandboxConfig, state runtimeapi.PodSandboxState) string {
	r.mu.Lock()
	defer r.mu.Unlock()
	s, err := r.addSandbox(config, "")
	if err != nil {
		panic(fmt.Sprintf("critest: AddSandbox: %v", err))
	}
	if s.state = state; !s.ready() {
		s.ip = ""
	}
	return s.id
}

// KillSandbox ends a ready sandbox's own process. The sandbox turns not ready,
// but its containers run on and it keeps its address until it is stopped.
func (r *Runtime) KillSandbox(id string) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	s, err := r.readySandbox(id)
	if err != nil {
		return err
	}
	r.endSandbox(s)
	return nil
}

type sandbox struct {
	id, name   string
	config     *runtimeapi.PodSandboxConfig
	handler    string
	state      runtimeapi.PodSandboxState
	createdAt  int64
	ip         string
	containers map[string]*container
	stats      *runtimeapi.LinuxPodSandboxStats // nil unless the test set them
}

func (s *sandbox) labels() map[string]string { return s.config.GetLabels() }

func (s *sandbox) ready() bool { return s.state == runtimeapi.PodSandboxState_SANDBOX_READY }

func (s *sandbox) status() *runtimeapi.PodSandboxStatus {
	return &runtimeapi.PodSandboxStatus{
		Id:        s.id,
		Metadata:  s.config.GetMetadata(),
		State:     s.state,
		CreatedAt: s.createdAt,
		Network:   &runtimeapi.PodSandboxNetworkStatus{Ip: s.ip},
		Linux: &runtimeapi.LinuxPodSandboxStatus{
			Namespaces: &runtimeapi.Namespace{Options: s.config.GetLinux().GetSecurityContext().GetNamespaceOptions()},
		},
		Labels:         s.config.GetLabels(),
		Annotations:    s.config.GetAnnotations(),
		RuntimeHandler: s.handler,
	}
}

func usesHostNetwork(config *runtimeapi.PodSandboxConfig) bool {
	return config.GetLinux().GetSecurityContext().GetNamespaceOptions().GetNetwork() == runtimeapi.NamespaceMode_NODE
}

// The methods of Runtime below need mu held.

func (r *Runtime) sandbox(id string) (*sandbox, error) {
	if s, ok := r.sandboxes.byID[id]; ok {
		return s, nil
	}
	return nil, status.Errorf(codes.NotFound, "sandbox %q: not found", id)
}

func (r *Runtime) readySandbox(id string) (*sandbox, error) {
	s, err := r.sandbox(id)
	if err == nil && !s.ready() {
		return nil, fmt.Errorf("sandbox %q is not running", id)
	}
	return s, err
}

func (r *Runtime) addSandbox(config *runtimeapi.PodSandboxConfig, handler string) (*sandbox, error) {
	meta := config.GetMetadata()
	if meta == nil {
		return nil, errors.New("sandbox config must include metadata")
	}
	s := &sandbox{
		id:         r.newID(),
		name:       fmt.Sprintf("%s_%s_%s_%d", meta.GetName(), meta.GetNamespace(), meta.GetUid(), meta.GetAttempt()),
		config:     config,
		handler:    handler,
		createdAt:  r.now(),
		containers: map[string]*container{},
	}
	if err := r.reserve("sandbox", s.name, s.id); err != nil {
		return nil, err
	}
	if !usesHostNetwork(config) {
		r.lastAddress++
		s.ip = netip.AddrFrom4([4]byte{127, 88, byte(r.lastAddress >> 8), byte(r.lastAddress)}).String()
	}
	r.sandboxes.add(s.id, s)
	return s, nil
}

func (r *Runtime) endSandbox(s *sandbox) {
	if s.ready() {
		s.state = runtimeapi.PodSandboxState_SANDBOX_NOTREADY
		r.publish(runtimeapi.ContainerEventType_CONTAINER_STOPPED_EVENT, s.id, s)
	}
}

func (r *Runtime) stopSandbox(s *sandbox) {
	for _, c := range s.containers {
		r.finish(c, Exit{Code: killedCode})
	}
	r.endSandbox(s)
	s.ip = ""
}

// stopUnknown answers a request to stop something that does not exist.
func (r *Runtime) stopUnknown(notFound error) error {
	if r.legacy {
		return notFound
	}
	return nil
}

func (r runtimeService) RunPodSandbox(_ context.Context, request *runtimeapi.RunPodSandboxRequest) (*runtimeapi.RunPodSandboxResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	handler := request.GetRuntimeHandler()
	if handler != "" && !slices.ContainsFunc(r.opts.Handlers, func(h *runtimeapi.RuntimeHandler) bool { return h.GetName() == handler }) {
		return nil, fmt.Errorf("no runtime for %q is configured", handler)
	}
	if !usesHostNetwork(request.GetConfig()) && !r.networkReady() {
		return nil, errors.New("failed to setup network for sandbox: cni plugin not initialized")
	}
	s, err := r.addSandbox(request.GetConfig(), handler)
	if err != nil {
		return nil, err
	}
	r.publish(runtimeapi.ContainerEventType_CONTAINER_CREATED_EVENT, s.id, s)
	r.publish(runtimeapi.ContainerEventType_CONTAINER_STARTED_EVENT, s.id, s)
	return &runtimeapi.RunPodSandboxResponse{PodSandboxId: s.id}, nil
}

func (r runtimeService) StopPodSandbox(_ context.Context, request *runtimeapi.StopPodSandboxRequest) (*runtimeapi.StopPodSandboxResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s, err := r.sandbox(request.GetPodSandboxId())
	if err != nil {
		return &runtimeapi.StopPodSandboxResponse{}, r.stopUnknown(err)
	}
	r.stopSandbox(s)
	return &runtimeapi.StopPodSandboxResponse{}, nil
}

func (r runtimeService) RemovePodSandbox(_ context.Context, request *runtimeapi.RemovePodSandboxRequest) (*runtimeapi.RemovePodSandboxResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if s, ok := r.sandboxes.byID[request.GetPodSandboxId()]; ok {
		r.stopSandbox(s)
		for _, c := range s.containers {
			r.removeContainer(c)
		}
		r.sandboxes.remove(s.id)
		delete(r.names, s.name)
		r.publish(runtimeapi.ContainerEventType_CONTAINER_DELETED_EVENT, s.id, s)
	}
	return &runtimeapi.RemovePodSandboxResponse{}, nil
}

func (r runtimeService) PodSandboxStatus(_ context.Context, request *runtimeapi.PodSandboxStatusRequest) (*runtimeapi.PodSandboxStatusResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s, err := r.sandbox(request.GetPodSandboxId())
	if err != nil {
		return nil, err
	}
	return &runtimeapi.PodSandboxStatusResponse{Status: s.status()}, nil
}

func (r runtimeService) UpdatePodSandboxResources(_ context.Context, request *runtimeapi.UpdatePodSandboxResourcesRequest) (*runtimeapi.UpdatePodSandboxResourcesResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	_, err := r.sandbox(request.GetPodSandboxId())
	return &runtimeapi.UpdatePodSandboxResourcesResponse{}, err
}
