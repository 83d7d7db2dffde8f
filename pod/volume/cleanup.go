package volume

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/dirlist"
	"github.com/nodekit/nodekit/internal/mounts"
	"github.com/nodekit/nodekit/internal/poddir"
)

// ListLeftovers names the pods that have a directory.
func (m *Manager) ListLeftovers(context.Context) ([]types.UID, error) {
	entries, err := os.ReadDir(poddir.Parent(m.opts.RootDir))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var uids []types.UID
	for _, entry := range entries {
		if entry.IsDir() && entry.Name() != "lost+found" && poddir.CheckName(entry.Name()) == nil {
			uids = append(uids, types.UID(entry.Name()))
		}
	}
	return uids, nil
}

// CleanUpPod unmounts a pod's volumes and removes its directory, with whatever
// else is kept there. It fails while the directory holds a mount that neither
// the manager nor a plugin made, such as a FlexVolume that a kubelet left.
func (m *Manager) CleanUpPod(ctx context.Context, args nodekit.EndArgs) error {
	m.forget(args.UID)
	if m.opts.Certificates != nil {
		m.opts.Certificates.Forget(args.UID)
	}
	if m.opts.Tokens != nil {
		// A CSI driver may be given tokens until its volume is unpublished.
		defer m.opts.Tokens.Forget(args.UID)
	}
	path, err := poddir.Path(m.opts.RootDir, args.UID)
	if err != nil {
		return nil // Such a pod was never given a directory.
	}
	dir := podDir(path)

	// SubPaths come first, because they hold their volumes busy.
	if err := eachDescendant(dir.subPaths(), 3, mounts.UnmountAll); err != nil {
		return err
	}
	failures := []error{
		tearDownEach(ctx, localPlugin, dir.volumes(localPlugin), func(_ context.Context, volume string) error { return m.tearDownLocal(volume) }),
		tearDownEach(ctx, localPlugin, dir.devices(localPlugin), func(_ context.Context, link string) error { return m.releaseLocalDevice(dir, link) }),
	}
	if m.isBuiltIn(nfsPlugin) {
		failures = append(failures, tearDownEach(ctx, nfsPlugin, dir.volumes(nfsPlugin), func(_ context.Context, volume string) error { return unmountNFS(volume) }))
	}
	if m.opts.CSI != nil {
		failures = append(failures, m.opts.CSI.UnpublishPod(ctx, args.UID))
	}
	for _, name := range memoryPlugins {
		failures = append(failures, eachDescendant(dir.volumes(name), 1, unmountMemory))
	}
	for name, plugin := range m.opts.Plugins {
		failures = append(failures, tearDownEach(ctx, name, dir.volumes(name), func(ctx context.Context, volume string) error {
			return plugin.TearDown(ctx, TearDownArgs{UID: args.UID, Dir: volume})
		}))
		if block, ok := plugin.(BlockPlugin); ok && exists(dir.devices(name)) {
			failures = append(failures, block.TearDownDevices(ctx, TearDownArgs{UID: args.UID, Dir: dir.devices(name)}))
		}
	}
	if err := errors.Join(failures...); err != nil {
		return err
	}
	if err := m.checkUnmounted(dir); err != nil {
		return err
	}
	// The tear-down of these kinds is the removal of their files.
	for _, name := range append([]string{configMapPlugin}, memoryPlugins...) {
		if err := tearDownEach(ctx, name, dir.volumes(name), removeTree); err != nil {
			return err
		}
	}
	return removeTree(ctx, path)
}

// forget ends the work on a pod's files, and waits for what is under way.
func (m *Manager) forget(uid types.UID) {
	m.mu.Lock()
	p := m.pods[uid]
	delete(m.pods, uid)
	m.mu.Unlock()
	if p != nil {
		p.end()
		for _, v := range p.volumes {
			v.mu.Lock()
			v.retry.stop()
			v.mu.Unlock()
		}
	}
}

// checkUnmounted looks where the kubelet's plugins mount. removeTree would stop
// there too, but only after deleting the records that a kubelet needs in order
// to release those volumes.
func (m *Manager) checkUnmounted(dir podDir) error {
	check := func(path string) error {
		mounted, err := mounts.IsPoint(path)
		if mounted {
			return foreignMountError(path)
		}
		return err
	}
	return errors.Join(
		eachDescendant(dir.join("volumes"), 2, func(volume string) error {
			if err := check(volume); err != nil {
				return err
			}
			return check(filepath.Join(volume, "mount"))
		}),
		// A raw block volume is only a link. Its device is mounted where that leads,
		// or in the plugin's own directory.
		eachDescendant(dir.join("volumeDevices"), 2, func(link string) error {
			if device, err := os.Readlink(link); err == nil {
				if err := check(device); err != nil {
					return err
				}
			}
			plugin, name := filepath.Base(filepath.Dir(link)), filepath.Base(link)
			return check(filepath.Join(m.opts.RootDir, "plugins", plugin, "volumeDevices", name, filepath.Base(string(dir))))
		}),
	)
}

// eachDescendant visits all paths at a depth below dir, even if some fail.
func eachDescendant(dir string, depth int, visit func(path string) error) error {
	paths, err := dirlist.AtDepth(dir, depth)
	for _, path := range paths {
		err = errors.Join(err, visit(path))
	}
	return err
}

func foreignMountError(path string) error {
	return fmt.Errorf("%q is still mounted, and not by this agent", path)
}
