package criruntime

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/lifecycle"
)

// RemoveGarbage implements [lifecycle.Runtime]. It finds a container's files from the
// pod's last observation.
func (r *Runtime) RemoveGarbage(ctx context.Context, garbage lifecycle.Garbage) error {
	r.mu.Lock()
	record := r.observed[garbage.UID]
	for _, id := range garbage.Containers {
		delete(r.unstarted, id.ID)
		delete(r.lastUpdate, id.ID)
	}
	r.mu.Unlock()

	var errs []error
	// Files go first: once the runtime forgets a container, nothing leads to them.
	if record != nil && !garbage.Final {
		if err := r.removeUnstarted(ctx, record, garbage.Containers); err != nil {
			return err
		}
		errs = append(errs, r.removeInstanceFiles(record, garbage.Containers))
	}
	for _, id := range garbage.Containers {
		_, err := r.cri.RemoveContainer(ctx, &runtimeapi.RemoveContainerRequest{ContainerId: id.ID})
		if err = unlessGone(err); err != nil && len(errs) < maxReportedErrors {
			errs = append(errs, err)
		}
	}
	for _, id := range garbage.Sandboxes {
		_, err := r.cri.RemovePodSandbox(ctx, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: string(id)})
		errs = append(errs, unlessGone(err))
	}
	if err := errors.Join(errs...); err != nil || !garbage.Final {
		return err
	}
	if err := r.removePodFiles(garbage.UID, record); err != nil {
		return err
	}
	r.mu.Lock()
	delete(r.observed, garbage.UID)
	r.mu.Unlock()
	return nil
}

const maxReportedErrors = 5

// removeUnstarted removes instances that were observed as created, and fails if one
// has started since: the runtime may yet complete the call of an agent that was killed.
func (r *Runtime) removeUnstarted(ctx context.Context, record *podRecord, ids []nodekit.ContainerID) error {
	for _, instance := range record.state.Containers {
		if instance.Phase != nodekit.ContainerCreated || !slices.Contains(ids, instance.ID) {
			continue
		}
		err := r.describe(ctx, &instance)
		if err == nil && instance.Phase != nodekit.ContainerCreated {
			return fmt.Errorf("container %s has started after all", instance.ID.ID)
		}
		if err == nil {
			_, err = r.cri.RemoveContainer(ctx, &runtimeapi.RemoveContainerRequest{ContainerId: instance.ID.ID})
		}
		if err := unlessGone(err); err != nil {
			return err
		}
	}
	return nil
}

func (r *Runtime) removeInstanceFiles(record *podRecord, ids []nodekit.ContainerID) error {
	doomed := make(map[nodekit.ContainerID]bool, len(ids))
	for _, id := range ids {
		doomed[id] = true
	}
	var errs []error
	logsByDir := map[string]map[string]bool{}
	for i := range record.state.Containers {
		instance := &record.state.Containers[i]
		files, ok := record.paths.instance(instance.Name, instance.RestartCount)
		if !ok || !doomed[instance.ID] {
			continue
		}
		if logsByDir[files.logDir()] == nil {
			logsByDir[files.logDir()] = map[string]bool{}
		}
		logsByDir[files.logDir()][filepath.Base(files.log())] = true
		link := files.link(instance.ID.ID)
		err := link.remove()
		if err == nil {
			r.inventory.forgetLink(record.paths.uid, link)
		}
		errs = append(errs, err, os.RemoveAll(files.message()))
	}
	for dir, logs := range logsByDir {
		// A log's rotations are named "<n>.log.<time>", and perhaps ".gz".
		errs = append(errs, removeEntries(dir, func(name string) bool {
			number, _, _ := strings.Cut(name, ".")
			return logs[number+".log"]
		}))
	}
	return errors.Join(errs...)
}

func (r *Runtime) removePodFiles(uid types.UID, record *podRecord) error {
	if err := r.loadInventory(); err != nil {
		return err
	}
	if record != nil && record.paths != (podPaths{}) {
		r.inventory.add(record.paths)
	}
	dirs, links := r.inventory.get(uid)
	var errs []error
	for _, link := range links {
		errs = append(errs, link.remove())
	}
	for _, paths := range dirs {
		errs = append(errs, os.RemoveAll(paths.messages), os.RemoveAll(paths.logs))
		_ = os.Remove(filepath.Dir(paths.messages)) // Only if no hook keeps anything there.
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	r.inventory.forgetPod(uid)
	return nil
}

func removeEntries(dir string, match func(name string) bool) error {
	entries, err := entriesOf(dir)
	for _, entry := range entries {
		if match(entry.Name()) {
			err = errors.Join(err, os.RemoveAll(filepath.Join(dir, entry.Name())))
		}
	}
	return err
}
