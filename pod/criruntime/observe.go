package criruntime

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"time"

	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
)

// detailedInstances is how many of a container's newest instances get a status
// call: a pod's status shows no more. Older ones that have exited are only listed.
const detailedInstances = 2

// podRecord is an observation of a pod. It is immutable. The next one asks only
// for the status of what has changed since.
type podRecord struct {
	state       *nodekit.PodState
	fingerprint fingerprint
	// settled are the instances whose status holds until their phase changes.
	settled map[string]*nodekit.ContainerState
	// unsettled is set if some instance's status must be read again.
	unsettled bool
	// updates is the runtime's count when the observation began.
	updates uint64
	paths   podPaths
}

// ObservePod implements [lifecycle.Runtime].
func (r *Runtime) ObservePod(ctx context.Context, uid types.UID) (*nodekit.PodState, error) {
	r.mu.Lock()
	last := cmp.Or(r.observed[uid], &podRecord{state: &nodekit.PodState{}})
	record := &podRecord{state: &nodekit.PodState{}, updates: r.updates, paths: last.paths}
	r.mu.Unlock()

	selector := map[string]string{kubelettypes.KubernetesPodUIDLabel: string(uid)}
	if err := r.observeSandboxes(ctx, selector, last, record); err != nil {
		return nil, err
	}
	if err := r.observeContainers(ctx, selector, last, record); err != nil {
		return nil, err
	}
	r.mu.Lock()
	r.observed[uid] = record
	r.mu.Unlock()
	if record.unsettled {
		background.Notify(r.foundUnsettled)
	}
	return record.state, nil
}

// RunningUIDs returns the pods of a source whose sandboxes are ready.
func (r *Runtime) RunningUIDs(ctx context.Context, source nodekit.PodSource) (uids []types.UID, err error) {
	ready := &runtimeapi.PodSandboxStateValue{State: runtimeapi.PodSandboxState_SANDBOX_READY}
	for s, err := range r.client.Sandboxes(ctx, &runtimeapi.PodSandboxFilter{State: ready}) {
		if err != nil {
			return nil, fmt.Errorf("listing sandboxes: %w", err)
		}
		if nodekit.PodSource(s.Annotations[nodekit.SourceAnnotation]) == source {
			uids = append(uids, types.UID(s.Labels[kubelettypes.KubernetesPodUIDLabel]))
		}
	}
	return uids, nil
}

func (r *Runtime) observeSandboxes(ctx context.Context, selector map[string]string, last, record *podRecord) error {
	state := record.state
	var handler string // A pod's sandboxes all have the same.
	for s, err := range r.client.Sandboxes(ctx, &runtimeapi.PodSandboxFilter{LabelSelector: selector}) {
		if err != nil {
			return fmt.Errorf("listing sandboxes: %w", err)
		}
		record.fingerprint.add(s.Id, int32(s.State))
		record.paths, handler = r.pathsOfLabels(s.Labels), s.RuntimeHandler
		state.Sandboxes = append(state.Sandboxes, nodekit.SandboxState{
			ID: nodekit.SandboxID(s.Id), Attempt: s.GetMetadata().GetAttempt(), Ready: s.State == runtimeapi.PodSandboxState_SANDBOX_READY,
		})
	}
	if err := r.observeHandler(ctx, handler, state); err != nil {
		return err
	}
	// Attempts, unlike creation times, keep their order when the clock is set back.
	slices.SortFunc(state.Sandboxes, func(a, b nodekit.SandboxState) int {
		return cmp.Or(cmp.Compare(b.Attempt, a.Attempt), cmp.Compare(a.ID, b.ID))
	})
	ready := state.ReadySandbox()
	if ready == nil {
		return nil
	}
	if before := last.state.ReadySandbox(); before != nil && before.ID == ready.ID && (before.HostNetwork || len(last.state.IPs) > 0) {
		ready.HostNetwork, state.IPs = before.HostNetwork, last.state.IPs
		return nil
	}
	response, err := r.cri.PodSandboxStatus(ctx, &runtimeapi.PodSandboxStatusRequest{PodSandboxId: string(ready.ID)})
	if err != nil {
		return fmt.Errorf("reading the status of sandbox %s: %w", ready.ID, err)
	}
	status := response.GetStatus()
	ready.Ready = status.GetState() == runtimeapi.PodSandboxState_SANDBOX_READY
	ready.HostNetwork = status.GetLinux().GetNamespaces().GetOptions().GetNetwork() == runtimeapi.NamespaceMode_NODE
	addresses := append([]*runtimeapi.PodIP{{Ip: status.GetNetwork().GetIp()}}, status.GetNetwork().GetAdditionalIps()...)
	for _, address := range addresses {
		if ip, err := netip.ParseAddr(address.Ip); err == nil {
			state.IPs = append(state.IPs, ip.Unmap())
		}
	}
	return nil
}

func (r *Runtime) observeHandler(ctx context.Context, handler string, state *nodekit.PodState) (err error) {
	r.mu.Lock()
	can, known := r.recursiveHandlers[handler]
	r.mu.Unlock()
	if !known {
		can, err = r.recursiveReadOnly(ctx, handler)
	}
	state.RecursiveReadOnly = can
	return err
}

func (r *Runtime) observeContainers(ctx context.Context, selector map[string]string, last, record *podRecord) error {
	runtimeName, err := r.runtimeName(ctx)
	if err != nil {
		return err
	}
	var instances []nodekit.ContainerState
	for c, err := range r.client.Containers(ctx, &runtimeapi.ContainerFilter{LabelSelector: selector}) {
		if err != nil {
			return fmt.Errorf("listing containers: %w", err)
		}
		record.fingerprint.add(c.Id, int32(c.State))
		hash, _ := strconv.ParseUint(c.Annotations[hashAnnotation], 16, 32) // Absent means unknown.
		instances = append(instances, nodekit.ContainerState{
			ID:   nodekit.ContainerID{Runtime: runtimeName, ID: c.Id},
			Name: c.GetMetadata().GetName(), Sandbox: nodekit.SandboxID(c.PodSandboxId),
			Phase: phaseOf(c.State), RestartCount: int32(c.GetMetadata().GetAttempt()), SpecHash: uint32(hash),
			Image: c.GetImage().GetUserSpecifiedImage(),
		})
	}
	slices.SortFunc(instances, func(a, b nodekit.ContainerState) int {
		return cmp.Or(cmp.Compare(b.RestartCount, a.RestartCount), cmp.Compare(a.Name, b.Name), cmp.Compare(a.ID.ID, b.ID.ID))
	})

	record.state.Containers = instances
	record.settled = map[string]*nodekit.ContainerState{}
	seen := map[string]int{}
	for i := range instances {
		instance := &instances[i]
		seen[instance.Name]++
		if known := last.settled[instance.ID.ID]; known != nil && known.Phase == instance.Phase && !r.updatedSince(last, instance.ID) {
			*instance = *known
		} else if seen[instance.Name] > detailedInstances && instance.Phase == nodekit.ContainerExited {
			continue
		} else if err := r.describe(ctx, instance); grpcstatus.Code(err) == codes.NotFound {
			return fmt.Errorf("container %s was removed while its pod was read", instance.ID.ID)
		} else if err != nil {
			return fmt.Errorf("reading the status of container %s: %w", instance.ID.ID, err)
		}
		if settled(instance) {
			record.settled[instance.ID.ID] = instance
		} else {
			record.unsettled = true
		}
	}
	return nil
}

// settleTime is how long after a kill the runtime may yet learn that it was for memory.
// It sends no event when it does.
const settleTime = 2 * time.Second

func settled(instance *nodekit.ContainerState) bool {
	const killed = 128 + 9
	return instance.ExitCode != killed || instance.Reason != "Error" || time.Since(instance.FinishedAt).Abs() >= settleTime
}

// describe fills in what only an instance's status tells.
func (r *Runtime) describe(ctx context.Context, instance *nodekit.ContainerState) error {
	response, err := r.cri.ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: instance.ID.ID})
	if err != nil {
		return err
	}
	status := response.GetStatus()
	if status == nil {
		return grpcstatus.Error(codes.Internal, "the runtime sent no status")
	}
	instance.Phase = phaseOf(status.State)
	instance.Image, instance.ImageRef = imageName(instance, status), status.ImageRef
	instance.StartedAt = timeOf(status.StartedAt)
	instance.Resources = resourcesOf(status.GetResources().GetLinux())
	if user := status.GetUser().GetLinux(); user != nil {
		instance.User = &v1.ContainerUser{Linux: &v1.LinuxContainerUser{UID: user.Uid, GID: user.Gid, SupplementalGroups: user.SupplementalGroups}}
	}
	if r.opts.ReportStopSignals {
		instance.StopSignal = signalOf(status.StopSignal)
	}
	if instance.Phase == nodekit.ContainerExited {
		// One that could not be started has no start time of its own.
		instance.StartedAt = timeOf(cmp.Or(status.StartedAt, status.CreatedAt))
		instance.FinishedAt = timeOf(status.FinishedAt)
		instance.ExitCode, instance.Reason, instance.Message = status.ExitCode, status.Reason, terminationMessage(status)
	}
	return nil
}

func phaseOf(state runtimeapi.ContainerState) nodekit.ContainerPhase {
	switch state {
	case runtimeapi.ContainerState_CONTAINER_CREATED:
		return nodekit.ContainerCreated
	case runtimeapi.ContainerState_CONTAINER_RUNNING:
		return nodekit.ContainerRunning
	case runtimeapi.ContainerState_CONTAINER_EXITED:
		return nodekit.ContainerExited
	default:
		return nodekit.ContainerUnknown
	}
}

func timeOf(unixNanos int64) time.Time {
	if unixNanos <= 0 {
		return time.Time{}
	}
	return time.Unix(0, unixNanos)
}
