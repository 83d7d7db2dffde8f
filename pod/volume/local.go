package volume

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"k8s.io/mount-utils"
	"k8s.io/utils/exec"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/internal/dirlist"
	"github.com/nodekit/nodekit/internal/fsgroup"
	"github.com/nodekit/nodekit/internal/mounts"
	"github.com/nodekit/nodekit/internal/poddir"
)

// setUpLocal gives a pod a local volume: a directory, a device's file system, or the device itself.
func (m *Manager) setUpLocal(ctx context.Context, dir podDir, spec Spec) (Source, error) {
	if path := spec.PersistentVolume.Spec.Local.Path; hasBackstep(path) {
		return Source{}, fmt.Errorf("local.path %q must not contain '..'", path)
	}
	// A pod may name one claim in two volumes, and pods may share one.
	defer m.persistent.Lock(spec.dirName())()
	if spec.isBlock() {
		return m.linkLocalDevice(dir, spec)
	}

	options := spec.PersistentVolume.Spec.MountOptions
	source := Source{Path: dir.volume(localPlugin, spec), SELinuxRelabel: !hasReadOnlyOption(options), External: true}
	mounted, err := mounts.IsPoint(source.Path)
	if err == nil && !mounted {
		err = m.bindLocal(ctx, source.Path, spec)
	}
	if err != nil {
		return Source{}, err
	}
	// An adopted mount needs this too: its maker may have died between the two steps.
	// A read-only claim is not bound read-only, since another volume may share the mount.
	return source, applyMountOptions(source.Path, options)
}

func (m *Manager) bindLocal(ctx context.Context, target string, spec Spec) error {
	// Cleanup goes by this directory, so it comes before any mount.
	if err := makeDirs(target); err != nil {
		return err
	}
	path := spec.PersistentVolume.Spec.Local.Path
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return fmt.Errorf("local.path: %w", err)
	case info.Mode().Type() == fs.ModeDevice:
		path = m.localFileSystem(spec.dirName())
		if err := mountLocalDevice(path, spec); err != nil {
			return err
		}
	case !info.IsDir():
		return fmt.Errorf("local.path %q is not a directory or a block device", path)
	}
	// The mount comes last, because it is taken to mean that the group was applied.
	if fsgroup.Of(spec.Pod) != noID && !spec.readOnly() && !m.localInUse(spec.dirName()) {
		if err := fsgroup.Apply(ctx, path, spec.Pod); err != nil {
			return err
		}
	}
	return mounts.Bind(path, target)
}

// localFileSystem is where a local volume's device is mounted for all pods.
func (m *Manager) localFileSystem(name string) string {
	return filepath.Join(m.opts.RootDir, "plugins", localPlugin, "mounts", name)
}

// mountLocalDevice formats the device first if it is blank.
func mountLocalDevice(target string, spec Spec) error {
	if mounted, err := mounts.IsPoint(target); mounted || err != nil {
		return err
	}
	if err := makeDirs(target); err != nil {
		return err
	}
	local, options := spec.PersistentVolume.Spec.Local, slices.Clone(spec.PersistentVolume.Spec.MountOptions)
	return mount.NewSafeFormatAndMount(hostMounter(), exec.New()).FormatAndMount(local.Path, target, ptr.Deref(local.FSType, ""), options)
}

// localInUse reports whether some pod has the volume's file system.
func (m *Manager) localInUse(name string) bool {
	pods, _ := dirlist.AtDepth(poddir.Parent(m.opts.RootDir), 1)
	return slices.ContainsFunc(pods, func(dir string) bool {
		mounted, _ := mounts.IsPoint(filepath.Join(podDir(dir).volumes(localPlugin), name))
		return mounted
	})
}

// tearDownLocal unmounts a pod's local volume and, after the last pod, its device.
func (m *Manager) tearDownLocal(path string) error {
	name := filepath.Base(path)
	defer m.persistent.Lock(name)()
	if err := mounts.UnmountAll(path); err != nil {
		return err
	}
	shared := m.localFileSystem(name)
	if !exists(shared) || m.localInUse(name) {
		return nil
	}
	if err := mounts.UnmountAll(shared); err != nil {
		return err
	}
	return os.Remove(shared)
}

// heldLocalDevice is where a raw local volume is kept open for a pod. Unlike in
// localFileSystem, the kubelet escapes the plugin's name here.
func (m *Manager) heldLocalDevice(dir podDir, name string) string {
	return filepath.Join(m.opts.RootDir, "plugins", escape(localPlugin), "volumeDevices", name, filepath.Base(string(dir)))
}

// linkLocalDevice makes the link first, because that is what cleanup looks for.
func (m *Manager) linkLocalDevice(dir podDir, spec Spec) (Source, error) {
	device, link := spec.PersistentVolume.Spec.Local.Path, filepath.Join(dir.devices(localPlugin), spec.dirName())
	if err := makeDirs(filepath.Dir(link)); err != nil {
		return Source{}, err
	}
	if err := os.Symlink(device, link); err != nil && !errors.Is(err, fs.ErrExist) {
		return Source{}, err
	}
	if err := mounts.HoldDevice(device, m.heldLocalDevice(dir, spec.dirName())); err != nil {
		return Source{}, fmt.Errorf("local.path: %w", err)
	}
	return Source{Path: link, External: true}, nil
}

func (m *Manager) releaseLocalDevice(dir podDir, link string) error {
	name := filepath.Base(link)
	defer m.persistent.Lock(name)()
	held := m.heldLocalDevice(dir, name)
	if err := mounts.ReleaseDevice(held); err != nil {
		return err
	}
	_ = os.Remove(filepath.Dir(held)) // Other pods may still have the device.
	return os.Remove(link)
}
