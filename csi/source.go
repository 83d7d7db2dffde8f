package csi

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	translation "k8s.io/csi-translation-lib"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/internal/poddir"
)

// source is what a pod asks of a volume, in one form for all the ways of asking. It is immutable.
type source struct {
	volumeKey
	pod *v1.Pod
	// name is the PersistentVolume's or, if the volume is inline, its own.
	name string
	// version is the PersistentVolume's resource version.
	version string
	// claim is zero unless the volume is one's.
	claim types.NamespacedName

	// inline volumes last as long as their pod, and are neither attached nor staged.
	inline bool
	// migrated volumes are in-tree ones, which have been translated.
	migrated bool
	// exclusive volumes are for one pod at a time.
	exclusive bool
	readOnly  bool

	accessModes  []v1.PersistentVolumeAccessMode // at least one
	fsType       string
	mountOptions []string
	attributes   map[string]string
	// label is the SELinux context to mount it with, if its driver can.
	label string
	// labelErr says why there can be none. That matters only if its driver can.
	labelErr error

	stageSecret, publishSecret *v1.SecretReference
}

func (s *source) isExpandable() bool { return s.claim.Name != "" && !s.readOnly }

// Provides reports whether a volume is a driver's. Bound is the PersistentVolume of its claim,
// or nil if it has none. The in-tree sources of the clouds and of Portworx count too.
func (*Manager) Provides(volume *v1.Volume, bound *v1.PersistentVolume) bool {
	if bound != nil {
		return bound.Spec.CSI != nil || translation.New().IsPVMigratable(bound)
	}
	return volume.CSI != nil || translation.New().IsInlineMigratable(volume)
}

func (m *Manager) newSource(ctx context.Context, pod *v1.Pod, volume *v1.Volume, bound *v1.PersistentVolume) (s *source, err error) {
	if bound == nil && volume.CSI != nil {
		s = inlineSource(pod, volume)
	} else if s, err = persistentSource(ctx, pod, volume, bound); err != nil {
		return nil, err
	}
	if err := errors.Join(checkDriverName(s.driver), poddir.CheckName(s.name), poddir.CheckName(string(pod.UID))); err != nil {
		return nil, err
	}
	if s.handle == "" {
		return nil, errors.New("csi.volumeHandle is empty")
	}
	s.label, s.labelErr = m.mountLabel(s, volume.Name)
	return s, nil
}

func inlineSource(pod *v1.Pod, volume *v1.Volume) *source {
	csi := volume.CSI
	s := &source{
		pod:         pod,
		name:        volume.Name,
		inline:      true,
		readOnly:    ptr.Deref(csi.ReadOnly, false),
		accessModes: []v1.PersistentVolumeAccessMode{v1.ReadWriteOnce},
		fsType:      ptr.Deref(csi.FSType, ""),
		attributes:  csi.VolumeAttributes,
	}
	s.volumeID = volumeID{csi.Driver, inlineHandle(pod.UID, volume.Name)}
	if secret := csi.NodePublishSecretRef; secret != nil {
		s.publishSecret = &v1.SecretReference{Namespace: pod.Namespace, Name: secret.Name}
	}
	return s
}

func inlineHandle(pod types.UID, name string) string { return "csi-" + hash(string(pod)+name) }

func persistentSource(ctx context.Context, pod *v1.Pod, volume *v1.Volume, bound *v1.PersistentVolume) (*source, error) {
	pv, err := asCSI(ctx, pod.Namespace, volume, bound)
	if err != nil {
		return nil, err
	}
	csi := pv.Spec.CSI
	s := &source{
		volumeKey:     keyOf(pv),
		pod:           pod,
		name:          pv.Name,
		version:       pv.ResourceVersion,
		migrated:      bound == nil || bound.Spec.CSI == nil,
		exclusive:     slices.Contains(pv.Spec.AccessModes, v1.ReadWriteOncePod),
		accessModes:   pv.Spec.AccessModes,
		fsType:        csi.FSType,
		mountOptions:  pv.Spec.MountOptions,
		attributes:    csi.VolumeAttributes,
		stageSecret:   csi.NodeStageSecretRef,
		publishSecret: csi.NodePublishSecretRef,
	}
	if len(s.accessModes) == 0 {
		s.accessModes = []v1.PersistentVolumeAccessMode{v1.ReadWriteOnce}
	}
	if bound == nil {
		s.readOnly = csi.ReadOnly
		return s, nil
	}
	s.readOnly = onlyReads(pod, volume)
	if claim := bound.Spec.ClaimRef; claim != nil {
		s.claim = types.NamespacedName{Namespace: claim.Namespace, Name: claim.Name}
	}
	return s, nil
}

// asCSI returns a PersistentVolume with a CSI source. It translates an in-tree one, which
// may be in the pod's own volume.
func asCSI(ctx context.Context, namespace string, volume *v1.Volume, bound *v1.PersistentVolume) (*v1.PersistentVolume, error) {
	log := logr.FromContextOrDiscard(ctx)
	switch {
	case bound == nil && volume.VsphereVolume != nil && volume.VsphereVolume.StoragePolicyName != "":
		// The translator panics on an inline volume that has this field.
		without := volume.DeepCopy()
		without.VsphereVolume.StoragePolicyName = ""
		pv, err := asCSI(ctx, namespace, without, nil)
		if err == nil {
			pv.Spec.CSI.VolumeAttributes["storagepolicyname"] = volume.VsphereVolume.StoragePolicyName
		}
		return pv, err
	case bound == nil:
		return translation.New().TranslateInTreeInlineVolumeToCSI(log, volume, namespace)
	case bound.Spec.CSI == nil:
		return translation.New().TranslateInTreePVToCSI(log, bound)
	default:
		return bound, nil
	}
}

func keyOf(pv *v1.PersistentVolume) volumeKey {
	key := volumeKey{volumeID: volumeID{pv.Spec.CSI.Driver, pv.Spec.CSI.VolumeHandle}}
	if ptr.Deref(pv.Spec.VolumeMode, "") == v1.PersistentVolumeBlock {
		key.blockName = pv.Name
	}
	return key
}

// onlyReads reports whether all the pod's volumes that name this one's claim are read-only.
// They share one publication.
func onlyReads(pod *v1.Pod, volume *v1.Volume) bool {
	own := volume.PersistentVolumeClaim
	if own == nil || !own.ReadOnly {
		return false
	}
	return !slices.ContainsFunc(pod.Spec.Volumes, func(other v1.Volume) bool {
		claim := other.PersistentVolumeClaim
		return claim != nil && claim.ClaimName == own.ClaimName && !claim.ReadOnly
	})
}

// checkDriverName also makes sure that the name is safe in a path.
func checkDriverName(name string) error {
	const maxLength = 63
	if len(name) > maxLength || len(validation.IsDNS1123Subdomain(strings.ToLower(name))) > 0 {
		return fmt.Errorf("the driver's name %.100q must be a DNS name of at most %d bytes", name, maxLength)
	}
	return nil
}
