package criruntime

import (
	"context"
	"encoding/json"
	"fmt"
	"strconv"

	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"github.com/nodekit/nodekit"
)

// RunningStaticUID returns the UID of the static pod of that name whose sandbox is ready or,
// if there is none, was made last. It returns "" if the runtime has no such pod.
func (r *Runtime) RunningStaticUID(ctx context.Context, name types.NamespacedName) (types.UID, error) {
	sandbox, err := r.currentStaticSandbox(ctx, map[string]string{
		kubelettypes.KubernetesPodNamespaceLabel: name.Namespace,
		kubelettypes.KubernetesPodNameLabel:      name.Name,
	})
	return types.UID(sandbox.GetLabels()[kubelettypes.KubernetesPodUIDLabel]), err
}

// InspectPod returns how a static pod was started, or nil if the runtime has no sandbox of it.
// Only containerd tells what the containers' processes are.
func (r *Runtime) InspectPod(ctx context.Context, uid types.UID) (*nodekit.StartedPod, error) {
	sandbox, err := r.currentStaticSandbox(ctx, map[string]string{kubelettypes.KubernetesPodUIDLabel: string(uid)})
	if sandbox == nil {
		return nil, err
	}
	newest := map[string]*runtimeapi.Container{}
	for c, err := range r.client.Containers(ctx, &runtimeapi.ContainerFilter{PodSandboxId: sandbox.Id}) {
		if err != nil {
			return nil, fmt.Errorf("listing containers: %w", err)
		}
		name := c.GetMetadata().GetName()
		if c.GetMetadata().GetAttempt() >= newest[name].GetMetadata().GetAttempt() {
			newest[name] = c
		}
	}
	pod := &nodekit.StartedPod{
		Ready: isReady(sandbox), Labels: sandbox.Labels, Annotations: sandbox.Annotations,
		Containers: map[string]nodekit.StartedContainer{},
	}
	for name, c := range newest {
		process, err := r.processOf(ctx, c.Id)
		if err != nil {
			return nil, fmt.Errorf("reading the status of container %s: %w", c.Id, err)
		}
		hash, _ := strconv.ParseUint(c.Annotations[hashAnnotation], 16, 32) // Absent means unknown.
		pod.Containers[name] = nodekit.StartedContainer{SpecHash: uint32(hash), Process: process}
	}
	return pod, nil
}

// currentStaticSandbox returns nil if no static pod's sandbox has those labels.
func (r *Runtime) currentStaticSandbox(ctx context.Context, labels map[string]string) (current *runtimeapi.PodSandbox, err error) {
	for s, err := range r.client.Sandboxes(ctx, &runtimeapi.PodSandboxFilter{LabelSelector: labels}) {
		if err != nil {
			return nil, fmt.Errorf("listing sandboxes: %w", err)
		}
		if nodekit.PodSource(s.Annotations[nodekit.SourceAnnotation]).Static() && supersedes(s, current) {
			current = s
		}
	}
	return current, nil
}

func supersedes(s, other *runtimeapi.PodSandbox) bool {
	if other == nil {
		return true
	}
	if isReady(s) != isReady(other) {
		return isReady(s)
	}
	return s.CreatedAt > other.CreatedAt
}

func isReady(s *runtimeapi.PodSandbox) bool {
	return s.State == runtimeapi.PodSandboxState_SANDBOX_READY
}

// verboseInfo is the part of containerd's verbose status that repeats the request for a container.
type verboseInfo struct {
	Config *struct {
		Command, Args []string
		Envs          []struct{ Key, Value string }
	}
}

// processOf returns nil if the runtime doesn't tell. It fails only if the runtime gives no
// answer, so that one damaged container can't keep every static pod waiting.
func (r *Runtime) processOf(ctx context.Context, id string) (*nodekit.StartedProcess, error) {
	response, err := r.cri.ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: id, Verbose: true})
	switch grpcstatus.Code(err) {
	case codes.Unavailable, codes.DeadlineExceeded, codes.Canceled:
		return nil, err
	default:
	}
	var info verboseInfo
	if json.Unmarshal([]byte(response.GetInfo()["info"]), &info) != nil || info.Config == nil {
		return nil, nil
	}
	process := &nodekit.StartedProcess{Command: info.Config.Command, Args: info.Config.Args, Env: map[string]string{}}
	for _, env := range info.Config.Envs {
		process.Env[env.Key] = env.Value
	}
	return process, nil
}
