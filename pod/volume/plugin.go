package volume

import (
	"context"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
)

// Plugin provides a further kind of volume as a file system; see also [BlockPlugin]. The
// [Manager] does the rest: claims, fsGroup, subPath, and the removal of directories.
// Calls for different volumes are concurrent.
type Plugin interface {
	// Provides reports whether the volume is of the plugin's kind. It must be quick.
	Provides(spec Spec) bool
	// SetUp makes the volume available. It is called again after a failure, and
	// after an agent restart, when it must adopt what it finds without disturbing it.
	SetUp(ctx context.Context, args SetUpArgs) (Source, error)
	// TearDown undoes all that SetUp did, or began, with args.Dir. It may be called
	// more than once, and by an agent that never called SetUp. It must leave no
	// mount in the directory, but may leave files.
	TearDown(ctx context.Context, args TearDownArgs) error
}

// BlockPlugin is a [Plugin] that also provides PersistentVolumes with volumeMode Block.
type BlockPlugin interface {
	Plugin
	// SetUpDevice is SetUp for such a volume. All of a pod's devices share args.Dir. The
	// Source's Path should be a link in it, named after the PersistentVolume.
	SetUpDevice(ctx context.Context, args SetUpArgs) (Source, error)
	// TearDownDevices is TearDown for all that SetUpDevice did, or began, with args.Dir.
	TearDownDevices(ctx context.Context, args TearDownArgs) error
}

// Spec is one volume of a pod.
type Spec struct {
	Pod    *v1.Pod
	Volume *v1.Volume
	// PersistentVolume is what the volume's claim is bound to, or nil if the
	// volume is not a claim.
	PersistentVolume *v1.PersistentVolume
}

// SetUpArgs are the arguments of [Plugin.SetUp].
type SetUpArgs struct {
	Spec
	// Dir is for the plugin's use, and exists.
	Dir string
}

// TearDownArgs are the arguments of [Plugin.TearDown]. They have no spec, because a
// pod that was deleted while the agent was down has none.
type TearDownArgs struct {
	// UID is the pod's.
	UID types.UID
	// Dir is the one that SetUp was given.
	Dir string
}

// Source is a volume that containers can mount.
type Source struct {
	// Path is the volume's place on the host.
	Path string
	// ReadOnly makes every mount of the volume read-only.
	ReadOnly bool
	// SELinuxRelabel has the runtime give the files the container's label.
	SELinuxRelabel bool
	// ApplyFSGroup has the Manager give the files to the pod's fsGroup, if it has
	// one. A plugin should leave it false for a volume that it adopted.
	ApplyFSGroup bool
	// External means that the volume is a file system or a device of its own. The Manager
	// then measures it, and sets it up again before each container starts, in case it has gone.
	External bool
}

// dirName is the volume's name in paths.
func (s Spec) dirName() string {
	if s.PersistentVolume != nil {
		return s.PersistentVolume.Name
	}
	return s.Volume.Name
}

func (s Spec) readOnly() bool {
	return s.Volume.PersistentVolumeClaim != nil && s.Volume.PersistentVolumeClaim.ReadOnly
}

// isBlock reports whether the volume is a raw device.
func (s Spec) isBlock() bool {
	return s.PersistentVolume != nil && ptr.Deref(s.PersistentVolume.Spec.VolumeMode, "") == v1.PersistentVolumeBlock
}

func (s Spec) isLocal() bool {
	return s.PersistentVolume != nil && s.PersistentVolume.Spec.Local != nil
}
