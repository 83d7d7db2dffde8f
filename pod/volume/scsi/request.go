package scsi

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/pod/volume"
)

// validFSType has no slash, because it is part of a program's name, and no dot, because
// mount(8) would run the program that follows "fuse.".
var validFSType = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_-]{0,31}$`)

// maxFileName is Linux's NAME_MAX.
const maxFileName = 255

// A request is what a pod asks of a disk. Its fields are safe in paths and commands.
type request struct {
	// id is the disk's name in the Node's status, after the plugin's.
	id string
	// dir is the disk's directory, relative to [Manager.parentDir].
	dir string
	// initiator is the name under which the target is to know the node, if not its own.
	initiator string
	fsType    string
	readOnly  bool
	// connect makes the disk known to the kernel, and returns at least one path to it. It
	// can be repeated. It is given the disk's directory, which is not mounted.
	connect func(ctx context.Context, dir string) ([]device, error)
	// peers returns the devices that may be the same disk.
	peers func() []device

	// The rest does not depend on the transport.

	pod          types.UID
	mode         v1.PersistentVolumeMode
	mountOptions []string
	// exclusive means that no other pod may have the disk.
	exclusive bool
}

func newRequest(t transport, spec volume.Spec) (*request, error) {
	r, err := t.parse(spec)
	if err != nil {
		return nil, err
	}
	if name := filepath.Base(r.dir); len(spareFor(name)) > maxFileName {
		return nil, fmt.Errorf("the disk's address %.256q is too long to name a directory", name)
	}
	r.pod, r.mode = spec.Pod.UID, v1.PersistentVolumeFilesystem
	if r.fsType = cmp.Or(r.fsType, "ext4"); !validFSType.MatchString(r.fsType) {
		return nil, invalid("fsType", r.fsType, "the name of a file system")
	}
	bound := spec.PersistentVolume
	if bound == nil {
		return r, nil
	}
	r.mode = ptr.Deref(bound.Spec.VolumeMode, r.mode)
	r.mountOptions = bound.Spec.MountOptions
	r.exclusive = slices.Contains(bound.Spec.AccessModes, v1.ReadWriteOncePod)
	r.readOnly = r.readOnly || hasOption(strings.Join(r.mountOptions, ","), "ro") || onlyReads(spec)
	return r, nil
}

// onlyReads reports whether the volume's claim is read-only in all of the pod's volumes,
// which share one mount of it.
func onlyReads(spec volume.Spec) bool {
	claim := spec.Volume.PersistentVolumeClaim
	if claim == nil {
		return false
	}
	writer := v1.PersistentVolumeClaimVolumeSource{ClaimName: claim.ClaimName, ReadOnly: false}
	return !slices.ContainsFunc(spec.Pod.Spec.Volumes, func(v v1.Volume) bool {
		return ptr.Equal(v.PersistentVolumeClaim, &writer)
	})
}

func hasOption(options, option string) bool {
	return slices.Contains(strings.Split(options, ","), option)
}

func invalid(field, value, want string) error {
	return fmt.Errorf("%s %.256q is not %s", field, value, want)
}
