package criruntime

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"github.com/nodekit/nodekit"
)

// minCheckpointTimeout is the least that the runtime gets, as from a kubelet with its default settings.
const minCheckpointTimeout = 2 * time.Minute

// CheckpointContainer has the runtime save a running container in an archive, and returns
// its path: checkpoints/checkpoint-POD_NAMESPACE-CONTAINER-TIME.tar in the root directory.
// The archive holds the container's memory, and stays until somebody removes it.
//
// A timeout counts only above two minutes. The error wraps [nodekit.ErrNotRunning] if the
// container does not run.
//
// Once the runtime has been asked, the call waits for its answer even if ctx ends, and then
// removes the archive. A runtime that overruns the timeout may still write one afterwards.
func (r *Runtime) CheckpointContainer(ctx context.Context, pod nodekit.PodRef, container string, timeout time.Duration) (string, error) {
	id, err := r.runningInstance(ctx, pod, container)
	if err != nil {
		return "", err
	}
	dir := filepath.Join(r.opts.RootDir, "checkpoints")
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", err
	}
	path := r.claimArchive(dir, pod, container)
	defer r.archives.Delete(path)
	// A runtime may go on writing after a cancelled call, so the archive could not be removed.
	_, err = r.cri.CheckpointContainer(context.WithoutCancel(ctx), &runtimeapi.CheckpointContainerRequest{
		ContainerId: id,
		Location:    path,
		Timeout:     wholeSeconds(max(timeout, minCheckpointTimeout)),
	})
	if err := cmp.Or(err, ctx.Err()); err != nil {
		os.Remove(path) // Nobody would learn of it.
		return "", err
	}
	return path, nil
}

// claimArchive returns a path that no other checkpoint has. Names tell only seconds apart,
// so the second checkpoint within one is named for the next.
func (r *Runtime) claimArchive(dir string, pod nodekit.PodRef, container string) string {
	for at := time.Now(); ; at = at.Add(time.Second) {
		path := filepath.Join(dir, fmt.Sprintf("checkpoint-%s_%s-%s-%s.tar", pod.Name, pod.Namespace, container, at.Format(time.RFC3339)))
		if _, claimed := r.archives.LoadOrStore(path, true); claimed {
			continue
		}
		if _, err := os.Lstat(path); err != nil {
			return path
		}
		r.archives.Delete(path)
	}
}

func (r *Runtime) runningInstance(ctx context.Context, pod nodekit.PodRef, container string) (id string, err error) {
	for c, err := range r.client.Containers(ctx, &runtimeapi.ContainerFilter{
		State: &runtimeapi.ContainerStateValue{State: runtimeapi.ContainerState_CONTAINER_RUNNING},
		LabelSelector: map[string]string{
			kubelettypes.KubernetesPodUIDLabel:        string(pod.UID),
			kubelettypes.KubernetesContainerNameLabel: container,
		},
	}) {
		return c.GetId(), err
	}
	return "", fmt.Errorf("container %q: %w", container, nodekit.ErrNotRunning)
}
