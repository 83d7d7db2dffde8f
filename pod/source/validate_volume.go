package source

import (
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"
)

func (v *validator) volume(at *field.Path, volume *v1.Volume) {
	v.format(at.Child("name"), volume.Name, validation.IsDNS1123Label(volume.Name))
	unique(v, at.Child("name"), volume.Name, v.volumes)
	kind := v.union(at, volume.VolumeSource)
	at = at.Child(kind)
	switch kind {
	case "hostPath":
		hostPath := volume.HostPath.Path
		v.check(hostPath != "" && !hasDotDot(hostPath), at.Child("path"), hostPath, "must be a path without '..'")
		oneOf(v, at.Child("type"), *volume.HostPath.Type, v1.HostPathUnset, v1.HostPathDirectoryOrCreate, v1.HostPathDirectory,
			v1.HostPathFileOrCreate, v1.HostPathFile, v1.HostPathSocket, v1.HostPathCharDev, v1.HostPathBlockDev)
	case "emptyDir":
		if limit := volume.EmptyDir.SizeLimit; limit != nil {
			v.quantity(at.Child("sizeLimit"), *limit)
		}
	case "image":
		v.require(volume.Image.Reference != "", at.Child("reference"))
		v.pullPolicy(at.Child("pullPolicy"), volume.Image.PullPolicy)
	case "downwardAPI":
		v.fileMode(at.Child("defaultMode"), volume.DownwardAPI.DefaultMode)
		v.downwardFiles(at.Child("items"), volume.DownwardAPI.Items)
	case "projected":
		v.fileMode(at.Child("defaultMode"), volume.Projected.DefaultMode)
		for i, source := range volume.Projected.Sources {
			at := at.Child("sources").Index(i)
			v.noAPIObject(source != v1.VolumeProjection{DownwardAPI: source.DownwardAPI}, at)
			if source.DownwardAPI != nil {
				v.downwardFiles(at.Child("downwardAPI", "items"), source.DownwardAPI.Items)
			}
		}
	case "secret", "configMap", "persistentVolumeClaim", "ephemeral", "csi", "glusterfs", "azureFile", "scaleIO":
		v.noAPIObject(true, at)
	default:
		v.noAPIObject(hasSecretRef(volume), at.Child("secretRef"))
	}
}

func hasSecretRef(volume *v1.Volume) bool {
	return volume.ISCSI != nil && volume.ISCSI.SecretRef != nil ||
		volume.RBD != nil && volume.RBD.SecretRef != nil ||
		volume.CephFS != nil && volume.CephFS.SecretRef != nil ||
		volume.Cinder != nil && volume.Cinder.SecretRef != nil ||
		volume.FlexVolume != nil && volume.FlexVolume.SecretRef != nil ||
		volume.StorageOS != nil && volume.StorageOS.SecretRef != nil
}

func (v *validator) downwardFiles(at *field.Path, files []v1.DownwardAPIVolumeFile) {
	for i, file := range files {
		at := at.Index(i)
		v.localPath(at.Child("path"), file.Path)
		v.check(file.Path != "" && !strings.HasPrefix(file.Path, ".."), at.Child("path"), file.Path, "must not be empty or begin with '..'")
		v.fileMode(at.Child("mode"), file.Mode)
		v.union(at, v1.DownwardAPIVolumeFile{FieldRef: file.FieldRef, ResourceFieldRef: file.ResourceFieldRef})
		v.fieldRef(at.Child("fieldRef"), file.FieldRef, "metadata.labels", "metadata.annotations")
		v.resourceRef(at.Child("resourceFieldRef"), file.ResourceFieldRef)
		v.require(file.ResourceFieldRef == nil || file.ResourceFieldRef.ContainerName != "", at.Child("resourceFieldRef", "containerName"))
	}
}

func (v *validator) fileMode(at *field.Path, mode *int32) {
	if mode != nil {
		v.check(*mode >= 0 && *mode <= 0o777, at, *mode, "must be between 0 and 0777 in octal")
	}
}

func (v *validator) volumeName(at *field.Path, name string) {
	if !v.volumes.Has(name) {
		v.add(field.NotFound(at, name))
	}
}

func (v *validator) mounts(at *field.Path, c *v1.Container) {
	v.noAPIObject(len(c.VolumeDevices) > 0, at.Child("volumeDevices")) // only a claim can be a block device
	paths := sets.New[string]()
	for i, mount := range c.VolumeMounts {
		at := at.Child("volumeMounts").Index(i)
		v.volumeName(at.Child("name"), mount.Name)
		v.require(mount.MountPath != "", at.Child("mountPath"))
		unique(v, at.Child("mountPath"), mount.MountPath, paths)
		v.localPath(at.Child("subPath"), mount.SubPath)
		v.localPath(at.Child("subPathExpr"), mount.SubPathExpr)
		v.forbid(mount.SubPath != "" && mount.SubPathExpr != "", at.Child("subPathExpr"), "can't be set together with subPath")

		propagation := ptr.Deref(mount.MountPropagation, v1.MountPropagationNone)
		oneOf(v, at.Child("mountPropagation"), propagation, v1.MountPropagationNone, v1.MountPropagationHostToContainer, v1.MountPropagationBidirectional)
		v.forbid(propagation == v1.MountPropagationBidirectional && !isPrivileged(c.SecurityContext),
			at.Child("mountPropagation"), "Bidirectional needs a privileged container")

		recursive := ptr.Deref(mount.RecursiveReadOnly, v1.RecursiveReadOnlyDisabled)
		on := []v1.RecursiveReadOnlyMode{v1.RecursiveReadOnlyIfPossible, v1.RecursiveReadOnlyEnabled}
		oneOf(v, at.Child("recursiveReadOnly"), recursive, append(on, v1.RecursiveReadOnlyDisabled)...)
		v.forbid(slices.Contains(on, recursive) && (!mount.ReadOnly || propagation != v1.MountPropagationNone),
			at.Child("recursiveReadOnly"), "needs readOnly, and no mountPropagation")
	}
}
