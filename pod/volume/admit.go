package volume

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"reflect"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/bindoption"
	"github.com/nodekit/nodekit/internal/poddir"
	"github.com/nodekit/nodekit/internal/podspec"
)

// AdmitPod refuses a pod that needs what the manager can't provide, naming each
// such field, and each volume that a kubelet gave the pod through a plugin that
// the manager lacks. It reads only the pod and its directory, and has no other
// effect, so it can also vet pods that already run.
func (m *Manager) AdmitPod(_ context.Context, args nodekit.AdmitArgs) error {
	var problems []string
	used := usedVolumes(args.Pod)
	for i := range args.Pod.Spec.Volumes {
		if source := &args.Pod.Spec.Volumes[i]; used.Has(source.Name) {
			if err := m.checkKind(Spec{Pod: args.Pod, Volume: source}); err != nil {
				problems = append(problems, fmt.Sprintf("spec.volumes[%d].%v", i, err))
			}
		}
	}
	for c := range podspec.All(args.Pod) {
		if err := m.checkContainer(c.Container); err != nil {
			problems = append(problems, fmt.Sprintf("spec.%s[%d].%v", c.Kind.Field(), c.Index, err))
		}
	}
	foreign, err := m.foreignVolumes(args.Pod.UID)
	if problems = append(problems, foreign...); len(problems) > 0 {
		return &nodekit.RefusalError{Reason: "Unsupported", Message: strings.Join(problems, "; ")}
	}
	return err
}

// foreignVolumes describes the volumes in a pod's directory whose plugins the
// manager lacks. The spec can't show these if they come from claims.
func (m *Manager) foreignVolumes(uid types.UID) ([]string, error) {
	dir, err := poddir.Path(m.opts.RootDir, uid)
	if err != nil {
		return nil, nil // Such a pod was never given a directory.
	}
	var foreign []string
	note := func(volume string) error {
		plugin := unescape(filepath.Base(filepath.Dir(volume)))
		if !m.isBuiltIn(plugin) && m.opts.Plugins[plugin] == nil {
			foreign = append(foreign, unsupported(fmt.Sprintf("volume %q of plugin %q", filepath.Base(volume), plugin)).Error())
		}
		return nil
	}
	err = errors.Join(eachDescendant(filepath.Join(dir, "volumes"), 2, note), eachDescendant(filepath.Join(dir, "volumeDevices"), 2, note))
	return foreign, err
}

// usedVolumes names the volumes that some container mounts.
func usedVolumes(pod *v1.Pod) sets.Set[string] {
	used := sets.New[string]()
	for c := range podspec.All(pod) {
		for _, mount := range c.VolumeMounts {
			used.Insert(mount.Name)
		}
		for _, device := range c.VolumeDevices {
			used.Insert(device.Name)
		}
	}
	return used
}

func (m *Manager) checkContainer(c *v1.Container) error {
	if len(c.VolumeDevices) > 0 && (m.opts.Client == nil || m.opts.NoMounts) {
		return unsupported("volumeDevices")
	}
	for i, mount := range c.VolumeMounts {
		for j, option := range mount.BindMountOptions {
			if !m.opts.BindMountOptions || !bindoption.IsKnown(option) {
				return unsupported(fmt.Sprintf("volumeMounts[%d].bindMountOptions[%d] %q", i, j, option))
			}
		}
	}
	return nil
}

// checkKind returns an error, which begins with a field of the volume, unless
// the volume is of a kind that can be set up.
func (m *Manager) checkKind(spec Spec) error {
	source, bound := spec.Volume, spec.PersistentVolume
	kind := fieldThatIsSet(source.VolumeSource)
	if isClaim(source) && bound == nil {
		someKindWorks := m.opts.CSI != nil || !m.opts.NoMounts
		return needs(kind, m.opts.Client != nil && someKindWorks)
	}
	if bound != nil {
		if err := m.checkBoundKind(spec); err != nil {
			return fmt.Errorf("%s is bound to PersistentVolume %q, whose %w", kind, bound.Name, err)
		}
		return nil
	}
	if _, ok := m.pluginFor(spec); ok || m.isCSI(spec) {
		return nil
	}
	switch {
	case source.NFS != nil:
		return needs(kind, !m.opts.NoMounts)
	case source.EmptyDir != nil && source.EmptyDir.Medium != v1.StorageMediumDefault:
		return needs("emptyDir.medium", !m.opts.NoMounts)
	case source.EmptyDir != nil, source.HostPath != nil, source.DownwardAPI != nil:
		return nil
	case source.ConfigMap != nil, source.Secret != nil:
		return needs(kind, m.opts.Objects != nil)
	case source.Image != nil:
		return needs(kind, m.opts.Images != nil)
	case source.Projected != nil:
		return m.checkProjections(source.Projected.Sources)
	default:
		return unsupported(kind)
	}
}

func (m *Manager) checkBoundKind(spec Spec) error {
	source := spec.PersistentVolume.Spec.PersistentVolumeSource
	name, byPlugin := m.pluginFor(spec)
	_, hasDevices := m.opts.Plugins[name].(BlockPlugin)
	switch {
	case m.isCSI(spec), hasDevices:
		return nil
	case spec.isBlock() && (byPlugin || source.Local == nil):
		return unsupported("spec.volumeMode Block")
	case byPlugin:
		return nil
	default:
		builtIn := source.Local != nil || source.HostPath != nil || source.NFS != nil
		return needs("spec."+fieldThatIsSet(source), builtIn && !m.opts.NoMounts)
	}
}

func (m *Manager) checkProjections(projections []v1.VolumeProjection) error {
	for i, projection := range projections {
		var available bool
		switch {
		case projection.ConfigMap != nil, projection.Secret != nil:
			available = m.opts.Objects != nil
		case projection.ServiceAccountToken != nil:
			available = m.opts.Tokens != nil
		case projection.ClusterTrustBundle != nil, projection.PodCertificate != nil:
			available = m.opts.Certificates != nil
		default:
			// The API server allows a source with nothing in it.
			available = projection.DownwardAPI != nil || projection == v1.VolumeProjection{}
		}
		if !available {
			return unsupported(fmt.Sprintf("projected.sources[%d].%s", i, fieldThatIsSet(projection)))
		}
	}
	return nil
}

func needs(field string, available bool) error {
	if available {
		return nil
	}
	return unsupported(field)
}

func unsupported(field string) error { return errors.New(field + " is not supported on this node") }

// fieldThatIsSet returns the JSON name of a union's member.
func fieldThatIsSet[U v1.VolumeSource | v1.PersistentVolumeSource | v1.VolumeProjection](union U) string {
	for field, value := range reflect.ValueOf(union).Fields() {
		if !value.IsZero() {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			return name
		}
	}
	return "(a kind that is newer than this agent)"
}
