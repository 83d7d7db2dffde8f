package volume

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/internal/exactmode"
	"github.com/nodekit/nodekit/internal/fsgroup"
	"github.com/nodekit/nodekit/internal/mounts"
	"github.com/nodekit/nodekit/internal/poddir"
	"github.com/nodekit/nodekit/internal/podspec"
	"github.com/nodekit/nodekit/internal/projectquota"
)

// memoryFS is a tmpfs or, if it has a page size, a hugetlbfs.
type memoryFS struct {
	size         int64 // zero leaves the kernel's default
	hugePageSize int64
}

func (m *Manager) setUpEmptyDir(ctx context.Context, dir podDir, spec Spec) (Source, error) {
	path, marker := dir.volume(emptyDirPlugin, spec), dir.readyMarker(spec.Volume.Name)
	// Files that a volume has already would stay outside its project.
	if m.opts.ProjectQuotas && projectquota.Suits(spec.Pod, spec.Volume.EmptyDir) && !exists(path) {
		if err := makeDirs(path); err != nil {
			return Source{}, err
		}
		if err := projectquota.Assign(path); err != nil {
			logr.FromContextOrDiscard(ctx).Info("Going without a project quota", "volume", spec.Volume.Name, "err", err)
		}
	}
	err := m.ensureEmptyDir(path, marker, spec.Pod, spec.Volume.EmptyDir)
	return Source{Path: path, SELinuxRelabel: true}, err
}

// ensureEmptyDir makes a directory on the given medium. One that is marked ready
// is left as its containers have made it. The kubelet goes by the same marker.
func (m *Manager) ensureEmptyDir(dir, readyMarker string, pod *v1.Pod, source *v1.EmptyDirVolumeSource) error {
	memory, err := m.memoryFor(pod, source)
	if err != nil {
		return err
	}
	mounted, err := mounts.IsPoint(dir)
	if err != nil {
		return err
	}
	onDisk := memory == nil && exists(dir)
	if exists(readyMarker) && (mounted || onDisk) {
		return nil
	}
	// After a reboot the marker is there, but not what it vouches for.
	if err := os.Remove(readyMarker); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := makeDirs(dir); err != nil {
		return err
	}

	mode := fs.ModePerm
	if memory != nil {
		mode |= fs.ModeSticky
		if !mounted {
			if err := m.mountMemory(dir, *memory); err != nil {
				return err
			}
		}
	}
	if source.Mode != nil {
		const sticky = 0o1000
		if mode = fs.FileMode(*source.Mode).Perm(); *source.Mode&sticky != 0 {
			mode |= fs.ModeSticky
		}
	}
	if group := fsgroup.Of(pod); group != noID && m.setsOwners() {
		mode |= fsgroup.DirMode
		if err := os.Chown(dir, noID, group); err != nil {
			return err
		}
	}
	if err := os.Chmod(dir, mode); err != nil {
		return err
	}

	if err := makeDirs(filepath.Dir(readyMarker)); err != nil {
		return err
	}
	return os.WriteFile(readyMarker, nil, 0o644)
}

// memoryFor returns the file system for a medium, or nil for the disk.
func (m *Manager) memoryFor(pod *v1.Pod, source *v1.EmptyDirVolumeSource) (*memoryFS, error) {
	switch medium := string(source.Medium); {
	case source.Medium == v1.StorageMediumDefault:
		return nil, nil
	case source.Medium == v1.StorageMediumMemory:
		allocatable := m.opts.Node().Status.Allocatable
		limits := []int64{allocatable.Memory().Value(), podMemoryLimit(pod), new(ptr.Deref(source.SizeLimit, resource.Quantity{})).Value()}
		return &memoryFS{size: smallestPositive(limits)}, nil
	case source.Medium == v1.StorageMediumHugePages, strings.HasPrefix(medium, string(v1.StorageMediumHugePagesPrefix)):
		size, err := hugePageSize(pod, medium)
		return &memoryFS{hugePageSize: size}, err
	default:
		return nil, fmt.Errorf("emptyDir.medium %q is not supported", medium)
	}
}

func smallestPositive(values []int64) (smallest int64) {
	for _, value := range values {
		if value > 0 && (smallest == 0 || value < smallest) {
			smallest = value
		}
	}
	return smallest
}

// podMemoryLimit is the limit of the pod's cgroup, or zero if it has none.
func podMemoryLimit(pod *v1.Pod) int64 {
	if pod.Spec.Resources == nil || pod.Spec.Resources.Limits.Memory().IsZero() {
		for c := range podspec.All(pod) {
			if c.Kind != podspec.Ephemeral && c.Resources.Limits.Memory().IsZero() {
				return 0
			}
		}
	}
	limits := podspec.PodLimits(pod)
	return limits.Memory().Value()
}

// hugePageSize finds the one size, of those that the pod requests, that fits the medium.
func hugePageSize(pod *v1.Pod, medium string) (int64, error) {
	sizes := sets.New[int64]()
	for name := range podspec.PodRequests(pod) {
		if text, ok := strings.CutPrefix(string(name), v1.ResourceHugePagesPrefix); ok {
			if size, err := resource.ParseQuantity(text); err == nil {
				sizes.Insert(size.Value())
			}
		}
	}
	if text, ok := strings.CutPrefix(medium, string(v1.StorageMediumHugePagesPrefix)); ok {
		size, err := resource.ParseQuantity(text)
		if err != nil {
			return 0, fmt.Errorf("emptyDir.medium %q: %w", medium, err)
		}
		sizes = sizes.Intersection(sets.New(size.Value()))
	}
	if sizes.Len() != 1 {
		return 0, fmt.Errorf("emptyDir.medium %q must match exactly one size of huge page that the pod requests", medium)
	}
	return sizes.UnsortedList()[0], nil
}

// makeDirs makes directories within a pod's directory.
func makeDirs(path string) error { return exactmode.MkdirAll(path, poddir.Mode) }

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
