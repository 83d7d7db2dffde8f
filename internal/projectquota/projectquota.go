// Package projectquota has the file system count what a directory holds. That takes no walk,
// and includes the files that are deleted but still open.
//
// It needs Linux 5.14, and ext4 or XFS mounted with prjquota. No limit is set, and the kernel
// is the only record: a project's ID is free again when its last file has gone.
package projectquota

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// firstID is the kubelet's. Administrators' projects have lower ones.
const firstID = 1<<20 + 1

// Usage is what a project holds.
type Usage struct{ Bytes, Inodes uint64 }

// Suits reports whether a project can count a volume of the pod. Outside a user namespace,
// a file's owner may move it to another project, and so hide it.
func Suits(pod *v1.Pod, volume *v1.EmptyDirVolumeSource) bool {
	if volume == nil || volume.Medium != v1.StorageMediumDefault {
		return false
	}
	return !ptr.Deref(pod.Spec.HostUsers, true)
}
