package volume

import (
	"context"
	"errors"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/internal/exactmode"
	"github.com/nodekit/nodekit/internal/fsgroup"
	"github.com/nodekit/nodekit/internal/podspec"
)

// projection is a configMap, secret, downwardAPI or projected volume. The first
// three are projected volumes with one source.
type projection struct {
	v1.ProjectedVolumeSource
	plugin string
	medium v1.StorageMedium
}

func projectionOf(source *v1.Volume) (projection, bool) {
	single := func(only v1.VolumeProjection, mode *int32, user *int64) v1.ProjectedVolumeSource {
		return v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{only}, DefaultMode: mode, DefaultUser: user}
	}
	switch {
	case source.ConfigMap != nil:
		s := source.ConfigMap
		only := v1.VolumeProjection{ConfigMap: &v1.ConfigMapProjection{LocalObjectReference: s.LocalObjectReference, Items: s.Items, Optional: s.Optional}}
		return projection{single(only, s.DefaultMode, s.DefaultUser), configMapPlugin, v1.StorageMediumDefault}, true
	case source.Secret != nil:
		s := source.Secret
		only := v1.VolumeProjection{Secret: &v1.SecretProjection{LocalObjectReference: v1.LocalObjectReference{Name: s.SecretName}, Items: s.Items, Optional: s.Optional}}
		return projection{single(only, s.DefaultMode, s.DefaultUser), secretPlugin, v1.StorageMediumMemory}, true
	case source.DownwardAPI != nil:
		s := source.DownwardAPI
		only := v1.VolumeProjection{DownwardAPI: &v1.DownwardAPIProjection{Items: s.Items}}
		return projection{single(only, s.DefaultMode, s.DefaultUser), downwardAPIPlugin, v1.StorageMediumMemory}, true
	case source.Projected != nil:
		return projection{*source.Projected, projectedPlugin, v1.StorageMediumMemory}, true
	default:
		return projection{}, false
	}
}

// isProjection reports whether the manager itself writes a volume's files.
func (m *Manager) isProjection(spec Spec) bool {
	_, projected := projectionOf(spec.Volume)
	_, byPlugin := m.pluginFor(spec)
	return projected && !byPlugin
}

// showsPodChanges reports whether a volume has a file that an update of the pod
// can change. The volume that nearly every pod gets has only its namespace.
func showsPodChanges(source *v1.Volume) bool {
	p, _ := projectionOf(source)
	return slices.ContainsFunc(p.Sources, func(s v1.VolumeProjection) bool {
		return s.DownwardAPI != nil && slices.ContainsFunc(s.DownwardAPI.Items, func(item v1.DownwardAPIVolumeFile) bool {
			return item.FieldRef == nil || item.FieldRef.FieldPath != "metadata.namespace"
		})
	})
}

// staleError says that a volume can be used, but with the files that it had.
type staleError struct{ cause error }

func (e staleError) Error() string { return e.cause.Error() }

func (m *Manager) setUpProjection(ctx context.Context, dir podDir, spec Spec) (Source, error) {
	p, _ := projectionOf(spec.Volume)
	source := Source{Path: dir.volume(p.plugin, spec), ReadOnly: true, SELinuxRelabel: true}
	if m.opts.NoMounts {
		p.medium = v1.StorageMediumDefault
	}
	marker := dir.readyMarker("wrapped_" + spec.Volume.Name)
	if err := m.ensureEmptyDir(source.Path, marker, spec.Pod, &v1.EmptyDirVolumeSource{Medium: p.medium}); err != nil {
		return Source{}, err
	}
	adopted := exists(filepath.Join(source.Path, dataLink))
	if !adopted {
		if err := makeNestedMountPoints(source.Path, spec); err != nil {
			return Source{}, err
		}
	}
	// No container uses files from before a reboot, and a crash may have emptied them.
	fromEarlierBoot := adopted && !touchedSinceBoot(marker)
	switch err := m.project(ctx, dir, spec); {
	case err == nil && fromEarlierBoot:
		return source, os.Chtimes(marker, time.Now(), time.Now())
	case err != nil && adopted && !fromEarlierBoot:
		// A container that restarts is no worse off than one that kept running.
		return source, staleError{err}
	default:
		return source, err
	}
}

// makeNestedMountPoints makes the directories on which containers mount other
// volumes within this one. The runtime can't, because this one is read-only.
func makeNestedMountPoints(dir string, spec Spec) error {
	for _, point := range nestedMountPoints(spec) {
		if err := exactmode.MkdirAll(filepath.Join(dir, point), 0o755); err != nil {
			return err
		}
	}
	return nil
}

// nestedMountPoints returns their paths within the volume.
func nestedMountPoints(spec Spec) []string {
	var points []string
	for c := range podspec.All(spec.Pod) {
		for _, outer := range c.VolumeMounts {
			if outer.Name != spec.Volume.Name || outer.SubPath != "" || outer.SubPathExpr != "" {
				continue
			}
			for _, inner := range c.VolumeMounts {
				nested, ok := strings.CutPrefix(path.Join("/", inner.MountPath), path.Join("/", outer.MountPath)+"/")
				if ok && !strings.HasPrefix(nested, reservedPrefix) {
					points = append(points, nested)
				}
			}
		}
	}
	return points
}

// project makes a volume's files what its sources say now. If a source fails, its
// files stay as they are, and the others' still change, so that no token expires for it.
func (m *Manager) project(ctx context.Context, dir podDir, spec Spec) error {
	p, _ := projectionOf(spec.Volume)
	parts := make([]files, len(p.Sources))
	failures := make([]error, len(p.Sources))
	var all sync.WaitGroup
	for i := range p.Sources {
		all.Go(func() {
			r := renderer{opts: &m.opts, pod: spec.Pod, volume: spec.Volume, defaults: &p.ProjectedVolumeSource, files: files{}}
			parts[i], failures[i] = r.files, r.render(ctx, i)
		})
	}
	all.Wait()
	volume := dir.volume(p.plugin, spec)
	merged := files{}
	failure := errors.Join(failures...)
	if failure != nil {
		var err error
		if merged, err = currentFiles(volume); err != nil {
			return failure // A volume's first version must be whole.
		}
	}
	for i, part := range parts {
		if failures[i] == nil {
			maps.Copy(merged, part)
		}
	}
	inUse := func(entry string) bool {
		holdsMountPoint := func(point string) bool { return strings.HasPrefix(point+"/", entry+"/") }
		if slices.ContainsFunc(nestedMountPoints(spec), holdsMountPoint) {
			return true
		}
		isVersion := strings.HasPrefix(entry, reservedPrefix)
		return isVersion && boundAsSubPath(filepath.Join(volume, entry), filepath.Join(dir.subPaths(), spec.dirName()))
	}
	group := fsgroup.Of(spec.Pod)
	if !m.setsOwners() {
		group = noID
		for name, f := range merged {
			f.user = noID
			merged[name] = f
		}
	}
	return errors.Join(failure, writeAtomically(volume, merged, group, inUse))
}
