package eviction

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/internal/podstatus"
)

// ContainerRemover returns an [Options.RemoveContainers] for a CRI runtime. It
// removes the containers of ended pods, which are otherwise kept until the pod is
// deleted, together with their logs.
func ContainerRemover(pods Pods, runtime *criclient.Client) func(context.Context) (removed int, err error) {
	return func(ctx context.Context) (removed int, err error) {
		ended := map[types.UID]bool{}
		for snapshot := range pods.All() {
			ended[snapshot.Pod.UID] = isDispensable(snapshot)
		}
		var ids []string
		var errs []error
		exited := &runtimeapi.ContainerStateValue{State: runtimeapi.ContainerState_CONTAINER_EXITED}
		for c, err := range runtime.Containers(ctx, &runtimeapi.ContainerFilter{State: exited}) {
			if err != nil {
				errs = append(errs, err)
			} else if ended[types.UID(c.GetLabels()[kubelettypes.KubernetesPodUIDLabel])] {
				ids = append(ids, c.GetId())
			}
		}
		for _, id := range ids {
			if err := removeContainer(ctx, runtime.RuntimeService(), id); err != nil {
				errs = append(errs, err)
			} else {
				removed++
			}
		}
		return removed, errors.Join(errs...)
	}
}

// isDispensable reports whether a pod's containers can go. They are the only
// lasting record of how it ended until the API server has that, and a static pod's
// for good. An evicted pod can't wait: more would be evicted in its place.
func isDispensable(s *nodekit.PodSnapshot) bool {
	if s.Source != nodekit.SourceAPI || !podstatus.Terminal(s.Status) {
		return false
	}
	return s.Status.Reason == evictedReason || s.APICopy != nil && podstatus.Terminal(&s.APICopy.Status)
}

// hasEndingPod reports whether some pod's containers have exited and are about to be
// dispensable. Until then their files count for no pod, and can't be reclaimed.
func (m *Manager) hasEndingPod() bool {
	if m.opts.RemoveContainers == nil {
		return false
	}
	live := func(c v1.ContainerStatus) bool { return c.State.Terminated == nil }
	for s := range m.pods.All() {
		if s.Source != nodekit.SourceAPI || s.Status == nil || isDispensable(s) {
			continue
		}
		if all := s.Status.ContainerStatuses; len(all) > 0 && !slices.ContainsFunc(all, live) {
			return true
		}
	}
	return false
}

func removeContainer(ctx context.Context, runtime runtimeapi.RuntimeServiceClient, id string) error {
	response, err := runtime.ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: id})
	if err != nil {
		return err
	}
	// The logs go first, since only the container leads to them.
	logErr := removeLogs(response.GetStatus().GetLogPath())
	_, err = runtime.RemoveContainer(ctx, &runtimeapi.RemoveContainerRequest{ContainerId: id})
	return errors.Join(logErr, err)
}

// removeLogs removes a log and its rotations, whose names add a dot and a time.
func removeLogs(path string) error {
	if !filepath.IsAbs(path) {
		return nil
	}
	dir, name := filepath.Split(path)
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name()+".", name+".") {
			err = errors.Join(err, os.Remove(filepath.Join(dir, entry.Name())))
		}
	}
	return err
}
