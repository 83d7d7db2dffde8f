package volume

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/mount-utils"

	"github.com/nodekit/nodekit/internal/mounts"
)

// forceUnmountAfter is how long a file server that has gone may hold up a pod's deletion.
const forceUnmountAfter = time.Minute

// hostMounter runs mount(8) and its helpers. Making it tries out the host's programs, which
// a node without such volumes is spared.
var hostMounter = sync.OnceValue(func() mount.Interface { return mount.New("") })

// nfs returns the volume's NFS source, or nil.
func (s Spec) nfs() *v1.NFSVolumeSource {
	if s.PersistentVolume != nil {
		return s.PersistentVolume.Spec.NFS
	}
	return s.Volume.NFS
}

func (m *Manager) setUpNFS(ctx context.Context, dir podDir, spec Spec) (Source, error) {
	source := Source{Path: dir.volume(nfsPlugin, spec), ReadOnly: spec.nfs().ReadOnly, External: true}
	// Nothing interrupts the helper, which waits minutes for a server. The pod may end meanwhile.
	result := make(chan error, 1)
	go func() {
		defer m.persistent.Lock(source.Path)()
		result <- mountNFS(m.nfsMounter(), source.Path, spec)
	}()
	select {
	case err := <-result:
		return source, err
	case <-ctx.Done():
		return Source{}, ctx.Err()
	}
}

func (m *Manager) nfsMounter() mount.Interface {
	if m.opts.NFSMounter == "" {
		return hostMounter()
	}
	return mount.New(m.opts.NFSMounter)
}

func mountNFS(mounter mount.Interface, target string, spec Spec) error {
	if mounted, err := mounts.IsPoint(target); mounted || err != nil {
		return err
	}
	remote, options, err := nfsArguments(spec)
	if err != nil {
		return err
	}
	if err := makeDirs(target); err != nil {
		return err
	}
	return mounter.MountSensitiveWithoutSystemd(remote, target, "nfs", options, nil)
}

func nfsArguments(spec Spec) (remote string, options []string, err error) {
	nfs := spec.nfs()
	server := nfs.Server
	if server == "" || server[0] == '-' {
		return "", nil, errors.New("nfs.server must be a host name or an address")
	}
	if address, err := netip.ParseAddr(server); err == nil && address.Is6() {
		server = "[" + server + "]"
	}
	if spec.PersistentVolume != nil {
		options = slices.Clone(spec.PersistentVolume.Spec.MountOptions)
	}
	// A read-only claim is not mounted so, since another volume of the pod may share the mount.
	if nfs.ReadOnly {
		options = append(options, "ro")
	}
	return server + ":" + nfs.Path, options, nil
}

func unmountNFS(target string) error {
	for {
		if mounted, err := mounts.IsPoint(target); !mounted {
			return err
		}
		if err := hostMounter().(mount.MounterForceUnmounter).UnmountWithForce(target, forceUnmountAfter); err != nil {
			return err
		}
	}
}
