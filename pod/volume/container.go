package volume

import (
	"context"
	"errors"
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/bindoption"
	"github.com/nodekit/nodekit/internal/event"
	"github.com/nodekit/nodekit/internal/expand"
	"github.com/nodekit/nodekit/internal/observe"
	"github.com/nodekit/nodekit/internal/poddir"
	"github.com/nodekit/nodekit/internal/podspec"
)

var errNoSuchVolume = errors.New("the pod has no such volume")

// errNoSuchKey says that a projected volume lacks the file that a subPath names.
var errNoSuchKey = errors.New("the volume has no such file")

// ConfigureContainer adds the container's mounts and devices. It pulls the images of image
// volumes, and sets up a volume that only a new ephemeral container uses.
func (m *Manager) ConfigureContainer(ctx context.Context, args nodekit.ContainerArgs) error {
	err := m.configureContainer(ctx, args)
	if _, decided := errors.AsType[*nodekit.WaitError](err); err != nil && !decided {
		return &nodekit.WaitError{Reason: "CreateContainerConfigError", Err: err}
	}
	return err
}

func (m *Manager) configureContainer(ctx context.Context, args nodekit.ContainerArgs) error {
	// Ephemeral containers and adopted pods have not been through AdmitPod.
	if err := m.checkContainer(args.Container); err != nil {
		return err
	}
	p, err := m.track(args.Pod)
	if err != nil {
		return err
	}
	if args.Sandbox == nil {
		args.Sandbox = &nodekit.SandboxOptions{}
	}
	for i, spec := range args.Container.VolumeMounts {
		mount, err := m.mountFor(ctx, p, args, i)
		if errors.Is(err, errNoSuchKey) {
			event.Container(m.opts.Recorder, args.Pod, args.Container.Name).Warningf(reasonFailedMount,
				"Nothing is mounted at %s: volume %q has no file at the subPath", spec.MountPath, spec.Name)
			continue
		}
		if err != nil {
			return fmt.Errorf("volumeMount %q: %w", spec.Name, err)
		}
		args.Options.Mounts = append(args.Options.Mounts, mount)
	}
	for _, spec := range args.Container.VolumeDevices {
		device, err := m.deviceFor(ctx, p, spec)
		if err != nil {
			return fmt.Errorf("volumeDevice %q: %w", spec.Name, err)
		}
		args.Options.Devices = append(args.Options.Devices, device)
	}
	return nil
}

func (m *Manager) deviceFor(ctx context.Context, p *podVolumes, spec v1.VolumeDevice) (nodekit.Device, error) {
	v := p.volumes[spec.Name]
	if v == nil {
		return nodekit.Device{}, errNoSuchVolume
	}
	if err := m.ensure(ctx, p, v); err != nil {
		return nodekit.Device{}, err
	}
	if !v.isBlock() {
		return nodekit.Device{}, errFileSystemAsDevice
	}
	device := nodekit.Device{ContainerPath: spec.DevicePath, HostPath: v.source.Path, Permissions: "mrw"}
	if v.source.ReadOnly {
		device.Permissions = "r"
	}
	return device, nil
}

func (m *Manager) mountFor(ctx context.Context, p *podVolumes, args nodekit.ContainerArgs, index int) (nodekit.Mount, error) {
	spec := &args.Container.VolumeMounts[index]
	v := p.volumes[spec.Name]
	if v == nil {
		return nodekit.Mount{}, errNoSuchVolume
	}
	subPath, err := subPathOf(spec, args.Options.Env)
	if err != nil {
		return nodekit.Mount{}, err
	}
	if err := m.ensure(ctx, p, v); err != nil {
		return nodekit.Mount{}, err
	}
	if v.isBlock() {
		return nodekit.Mount{}, errBlockAsMount
	}

	mount := nodekit.Mount{
		ContainerPath:  path.Join("/", spec.MountPath),
		HostPath:       v.source.Path,
		ReadOnly:       spec.ReadOnly || v.source.ReadOnly,
		Propagation:    ptr.Deref(spec.MountPropagation, ""),
		SELinuxRelabel: v.source.SELinuxRelabel,
	}
	bindoption.Set(&mount, spec.BindMountOptions) // Admission has refused any other.
	if mount.RecursiveReadOnly, err = m.recursiveReadOnly(spec, args.Sandbox.RuntimeHandler); err != nil {
		return nodekit.Mount{}, err
	}
	if image := v.spec.Image; image != nil && mount.HostPath == "" {
		err := observe.Nested(ctx, operation("EnsureImage", spec.Name, imagePlugin), func(ctx context.Context) error {
			pulled, err := m.opts.Images.EnsureImage(ctx, args.Pod, *image, args.Sandbox)
			mount.Image = pulled.Ref
			return err
		})
		mount.ImageName = image.Reference
		mount.ImageSubPath = subPath
		return mount, err
	}
	if subPath == "" {
		return mount, m.makeLateMountPoints(args, v)
	}

	if err := poddir.CheckName(args.Container.Name); err != nil {
		return nodekit.Mount{}, err
	}
	mount.HostPath = filepath.Join(p.dir.subPaths(), v.dirName, args.Container.Name, strconv.Itoa(index))
	err = m.mountSubPath(args.Pod, v, path.Clean(subPath), &mount)
	return mount, err
}

// mountSubPath mounts a part of a volume on mount.HostPath or, without mounts,
// points that at it.
func (m *Manager) mountSubPath(pod *v1.Pod, v *volume, subPath string, mount *nodekit.Mount) error {
	// The lock keeps an update from removing the version that the path leads to.
	v.mu.Lock()
	defer v.mu.Unlock()
	var err error
	if m.isProjection(Spec{Pod: pod, Volume: v.spec}) && subPath != "." {
		var mounted bool
		if mounted, err = m.mountSnapshot(v, subPath, mount.HostPath); err == nil && !mounted {
			return errNoSuchKey
		}
	} else if m.opts.NoMounts {
		mount.HostPath, err = plainSubPath(v.source.Path, subPath)
	} else {
		propagates := mount.Propagation != "" && mount.Propagation != v1.MountPropagationNone
		err = bindSubPath(v.source.Path, subPath, mount.HostPath, propagates)
	}
	if err != nil {
		return fmt.Errorf("failed to prepare subPath: %w", withoutPath(err))
	}
	return nil
}

// makeLateMountPoints serves an ephemeral container, which the volume's set-up
// may not have known of.
func (m *Manager) makeLateMountPoints(args nodekit.ContainerArgs, v *volume) error {
	spec := Spec{Pod: args.Pod, Volume: v.spec}
	if c, ok := podspec.Find(args.Pod, args.Container.Name); !ok || c.Kind != podspec.Ephemeral {
		return nil
	}
	if !m.isProjection(spec) {
		return nil
	}
	return makeNestedMountPoints(v.source.Path, spec)
}

// subPathOf returns a mount's subPath, or its expanded subPathExpr. Errors don't
// quote the latter, since a variable may hold a secret.
func subPathOf(spec *v1.VolumeMount, env []nodekit.EnvVar) (string, error) {
	subPath, field := spec.SubPath, fmt.Sprintf("subPath %q", spec.SubPath)
	if spec.SubPathExpr != "" {
		field = fmt.Sprintf("subPathExpr %q", spec.SubPathExpr)
		values := make(map[string]string, len(env))
		for _, variable := range env {
			values[variable.Name] = variable.Value
		}
		var missing []string
		var err error
		subPath, err = expand.String(spec.SubPathExpr, func(name string) (string, bool) {
			if values[name] == "" {
				missing = append(missing, name)
			}
			return values[name], true
		})
		if err != nil {
			return "", fmt.Errorf("%s %w", field, err)
		}
		if len(missing) > 0 {
			return "", fmt.Errorf("%s: missing value for %s", field, strings.Join(missing, ", "))
		}
	}
	if path.IsAbs(subPath) || hasBackstep(subPath) {
		return "", fmt.Errorf("%s must be a relative path and must not contain '..'", field)
	}
	return subPath, nil
}

func (m *Manager) recursiveReadOnly(spec *v1.VolumeMount, handler string) (bool, error) {
	mode := ptr.Deref(spec.RecursiveReadOnly, v1.RecursiveReadOnlyDisabled)
	if mode == v1.RecursiveReadOnlyDisabled || !spec.ReadOnly {
		return false, nil
	}
	possible := slices.ContainsFunc(m.opts.Node().Status.RuntimeHandlers, func(h v1.NodeRuntimeHandler) bool {
		return h.Name == handler && h.Features != nil && ptr.Deref(h.Features.RecursiveReadOnlyMounts, false)
	})
	if !possible && mode != v1.RecursiveReadOnlyIfPossible {
		return false, errors.New("recursiveReadOnly is not supported by the runtime")
	}
	return possible, nil
}
