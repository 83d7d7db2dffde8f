package scsi

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/internal/fsgroup"
	"github.com/nodekit/nodekit/internal/mounts"
	"github.com/nodekit/nodekit/pod/volume"
)

// plugin gives pods the disks of one transport.
type plugin struct {
	*Manager
	transport transport
}

var _ volume.BlockPlugin = plugin{}

func (p plugin) Provides(spec volume.Spec) bool { return p.transport.provides(spec) }

func (p plugin) SetUp(ctx context.Context, args volume.SetUpArgs) (volume.Source, error) {
	d, r, err := p.claimFor(args)
	if err != nil {
		return volume.Source{}, err
	}
	source := volume.Source{Path: args.Dir, ReadOnly: r.readOnly, SELinuxRelabel: !r.readOnly, External: true}
	isBound := func() (bool, error) { return mounts.IsPoint(args.Dir) }
	return source, p.provide(ctx, d, r, args.Pod, isBound, func() error {
		if err := p.mount(ctx, d, r); err != nil {
			return err
		}
		// The bind comes last, because it is taken to mean that the group was applied.
		if !r.readOnly {
			if err := fsgroup.Apply(ctx, d.dir, args.Pod); err != nil {
				return err
			}
		}
		return mounts.Bind(d.dir, args.Dir)
	})
}

func (p plugin) TearDown(_ context.Context, args volume.TearDownArgs) error {
	if err := mounts.UnmountAll(args.Dir); err != nil {
		return err
	}
	p.unclaim(args.Dir)
	return nil
}

func (p plugin) SetUpDevice(ctx context.Context, args volume.SetUpArgs) (volume.Source, error) {
	d, r, err := p.claimFor(args)
	if err != nil {
		return volume.Source{}, err
	}
	link, held := filepath.Join(args.Dir, args.PersistentVolume.Name), heldFor(d.dir, r.pod)
	source := volume.Source{Path: link, ReadOnly: r.readOnly, External: true}
	isLinked := func() (bool, error) { return isSameFile(link, held), nil }
	return source, p.provide(ctx, d, r, args.Pod, isLinked, func() error {
		chosen, err := p.connect(ctx, d, r)
		if err != nil {
			return err
		}
		// After a reboot, an old link may lead to another disk.
		if err := os.Remove(link); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		if err := mounts.HoldDevice(p.host.node(chosen), held); err != nil {
			return err
		}
		return os.Symlink(p.host.node(chosen), link)
	})
}

func (p plugin) TearDownDevices(_ context.Context, args volume.TearDownArgs) error {
	dirs, err := p.transport.listDisks(p.parentDir(p.transport, v1.PersistentVolumeBlock))
	for _, dir := range dirs {
		err = errors.Join(err, mounts.ReleaseDevice(heldFor(dir, args.UID)))
	}
	if err != nil {
		return err
	}
	p.unclaim(args.Dir)
	return nil
}

// heldFor is where a raw device is kept open for a pod.
func heldFor(diskDir string, pod types.UID) string { return filepath.Join(diskDir, string(pod)) }

func (p plugin) claimFor(args volume.SetUpArgs) (*disk, *request, error) {
	r, err := newRequest(p.transport, args.Spec)
	if err != nil {
		return nil, nil, err
	}
	d, err := p.claim(p.transport, r, args.Dir)
	return d, r, err
}

// provide calls give once the disk is attached, under its directory's lock. A pod that has
// the disk already waits for neither, so it needs no API server.
func (m *Manager) provide(ctx context.Context, d *disk, r *request, pod *v1.Pod, has func() (bool, error), give func() error) error {
	if done, err := has(); done || err != nil {
		return err
	}
	if err := m.awaitAttachment(ctx, uniqueName(d.transport, r), pod); err != nil {
		return err
	}
	unlock, err := m.working.LockContext(ctx, d.dir)
	if err != nil {
		return err
	}
	defer unlock()
	// A pod may name one claim in two volumes.
	if done, err := has(); done || err != nil {
		return err
	}
	return give()
}

func isSameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}
