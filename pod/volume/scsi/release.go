package scsi

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/go-logr/logr"
	"github.com/moby/sys/mountinfo"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/backoff"
	"github.com/nodekit/nodekit/internal/dirlist"
	"github.com/nodekit/nodekit/internal/event"
	"github.com/nodekit/nodekit/internal/exactmode"
	"github.com/nodekit/nodekit/internal/mounts"
)

var releaseRetries = backoff.Policy{Initial: 500 * time.Millisecond, Max: 30 * time.Second}

// errKept says that a pod has the disk. That pod's teardown asks for the release again.
var errKept = errors.New("a pod has the disk")

// release is the goroutine that releases a disk.
type release struct {
	// asked has a signal if a pod has gone since the last attempt began.
	asked chan struct{}
	done  chan struct{}
}

// releaseUnclaimed has each disk released that no pod turns out to use. It does not wait.
func (m *Manager) releaseUnclaimed() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, d := range m.disks {
		switch {
		case len(d.claims) > 0:
		case d.release != nil:
			background.Notify(d.release.asked)
		default:
			r := &release{asked: make(chan struct{}, 1), done: make(chan struct{})}
			d.release = r
			m.releases.Go(func(ctx context.Context) { m.keepReleasing(ctx, d, r) })
		}
	}
}

// AwaitReleased waits until each disk that no pod uses has been released, or ctx ends. It is
// for a node that is about to go down.
func (m *Manager) AwaitReleased(ctx context.Context) error {
	pending := map[string]*release{}
	m.change(func() {
		for dir, d := range m.disks {
			if d.release != nil {
				pending[dir] = d.release
			}
		}
	})
	for dir, r := range pending {
		select {
		case <-r.done:
		case <-ctx.Done():
			return fmt.Errorf("disk %s has not been released: %w", filepath.Base(dir), ctx.Err())
		}
	}
	return nil
}

func (m *Manager) keepReleasing(ctx context.Context, d *disk, r *release) {
	defer close(r.done)
	var delay time.Duration
	var reported string
	for ctx.Err() == nil {
		err := m.tryRelease(ctx, d)
		if err == nil || errors.Is(err, errKept) {
			if m.endRelease(d, err == nil) {
				m.wakeNode()
				return
			}
			continue
		}
		// A device is often busy for a moment, while udev looks at it.
		if delay > 0 && err.Error() != reported && ctx.Err() == nil {
			reported = err.Error()
			m.reportStuck(ctx, d, err)
		}
		delay = releaseRetries.Next(delay)
		select {
		case <-time.After(backoff.Jitter(delay)):
		case <-r.asked:
		case <-ctx.Done():
		}
	}
}

// endRelease reports false if a pod has gone meanwhile, so that the attempt must be repeated.
func (m *Manager) endRelease(d *disk, released bool) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	select {
	case <-d.release.asked:
		return false
	default:
	}
	d.release = nil
	if released && len(d.claims) == 0 {
		delete(m.disks, d.dir)
	}
	return true
}

func (m *Manager) reportStuck(ctx context.Context, d *disk, err error) {
	logr.FromContextOrDiscard(ctx).Error(err, "Can't release a disk; still trying", "dir", d.dir)
	if m.opts.Node != nil {
		event.Node(m.opts.Recorder, m.opts.Node.Node().Name).Warningf("FailedUnmountDevice",
			"UnmountVolume.UnmountDevice failed for volume %q : %v", filepath.Base(d.dir), err)
	}
}

func (m *Manager) tryRelease(ctx context.Context, d *disk) error {
	unlock, err := m.working.LockContext(ctx, d.dir)
	if err != nil {
		return err
	}
	defer unlock()
	var claimed bool
	m.change(func() { claimed = len(d.claims) > 0 })
	if claimed {
		return errKept
	}
	if _, err := os.Lstat(d.dir); errors.Is(err, fs.ErrNotExist) {
		return nil // It was never connected.
	}
	vacate := d.unmount
	if d.mode == v1.PersistentVolumeBlock {
		vacate = d.dropStaleHolds
	}
	if err := vacate(); err != nil {
		return err
	}
	if err := d.transport.disconnect(ctx, d.dir); err != nil {
		return err
	}
	return m.removeDiskDir(d)
}

// unmount returns errKept if a pod has the file system.
func (d *disk) unmount() error {
	own, table, err := findMount(d.dir)
	if err != nil {
		return err
	}
	inPods := "/volumes/" + strings.ReplaceAll(d.transport.pluginName(), "/", "~") + "/"
	if own != nil && slices.ContainsFunc(table, func(other *mountinfo.Info) bool {
		return other.Major == own.Major && other.Minor == own.Minor && strings.Contains(other.Mountpoint, inPods)
	}) {
		return errKept
	}
	if err := mounts.UnmountAll(d.dir); err != nil {
		return err
	}
	return replaceDir(d.dir)
}

// replaceDir has the kernel drop the mounts that other namespaces have on a directory. A
// container that mounts the host's root has a copy of each, which would keep its disk in use.
//
// Removing the directory would do that too, but it is the disk's record. So another takes its
// files and then its place. A second call finishes what a crash has cut short.
func replaceDir(dir string) error {
	spare := spareFor(dir)
	if err := exactmode.MkdirAll(spare, 0o750); err != nil {
		return err
	}
	files, err := dirlist.AtDepth(dir, 1)
	if err != nil {
		return err
	}
	for _, file := range files {
		if err := os.Rename(file, filepath.Join(spare, filepath.Base(file))); err != nil {
			return err
		}
	}
	// os.Rename replaces no directory.
	if err := syscall.Rename(spare, dir); err != nil {
		return &os.LinkError{Op: "rename", Old: spare, New: dir, Err: err}
	}
	return nil
}

// spareFor returns the path with a dot before its name. No disk's name begins with one.
func spareFor(dir string) string { return filepath.Join(filepath.Dir(dir), "."+filepath.Base(dir)) }

func isSpare(dir string) bool { return strings.HasPrefix(filepath.Base(dir), ".") }

// dropStaleHolds removes what a reboot has left of [heldFor]. It returns errKept if a pod
// has the device.
func (d *disk) dropStaleHolds() error {
	paths, err := dirlist.AtDepth(d.dir, 1)
	if err != nil {
		return err
	}
	for _, path := range paths {
		held, err := mounts.IsPoint(path)
		switch {
		case err != nil:
			return err
		case held:
			return errKept
		case filepath.Base(path) == recordName:
			continue
		}
		if err := mounts.ReleaseDevice(path); err != nil {
			return err
		}
	}
	return nil
}

// makeDiskDir and removeDiskDir take the lock, because disks share an interface's directory.
func (m *Manager) makeDiskDir(d *disk) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	return exactmode.MkdirAll(d.dir, 0o750)
}

func (m *Manager) removeDiskDir(d *disk) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := os.Remove(d.dir); err != nil {
		return err
	}
	if parent := filepath.Dir(d.dir); parent != m.parentDir(d.transport, d.mode) {
		_ = os.Remove(parent) // It may have other disks.
	}
	return nil
}
