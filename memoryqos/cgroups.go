package memoryqos

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
)

// Cgroups is whoever owns the cgroups of pods and those above them. A
// *cgroup.Manager is one, and so is [Files]. A path is opaque to the caller, but an
// empty one means that there is no such cgroup.
type Cgroups interface {
	// IsV2 reports whether memory is controlled by cgroup v2.
	IsV2() bool
	// QOSPath names the parent of a class's pods. Guaranteed gives that of all pods.
	QOSPath(class v1.PodQOSClass) string
	// PodPath names a pod's cgroup.
	PodPath(pod *v1.Pod) string
	// SetMemoryQoS writes all three values. Calls for different paths may overlap.
	SetMemoryQoS(ctx context.Context, path string, values nodekit.MemoryQoS) error
}

// Files writes straight to cgroup v2 files, in the kubelet's cgroupfs layout:
// kubepods/pod<uid>, kubepods/burstable/pod<uid> and kubepods/besteffort/pod<uid>.
// It makes no cgroups. Don't use it on cgroups that systemd owns, which would undo
// the values.
type Files struct {
	// Root is the directory that holds kubepods. Empty means /sys/fs/cgroup.
	Root string
}

var _ Cgroups = Files{}

func (f Files) file(cgroup, name string) string {
	return filepath.Join(cmp.Or(f.Root, "/sys/fs/cgroup"), cgroup, name)
}

// IsV2 reports whether Root is a v2 cgroup with the memory controller.
func (f Files) IsV2() bool {
	controllers, _ := os.ReadFile(f.file("", "cgroup.controllers"))
	return slices.Contains(strings.Fields(string(controllers)), "memory")
}

// QOSPath implements [Cgroups].
func (Files) QOSPath(class v1.PodQOSClass) string {
	if class == v1.PodQOSGuaranteed {
		return "/kubepods"
	}
	return "/kubepods/" + strings.ToLower(string(class))
}

// PodPath implements [Cgroups]. It is empty for a UID that can't be part of a file name.
func (f Files) PodPath(pod *v1.Pod) string {
	if strings.ContainsAny(string(pod.UID), "/\\\x00") {
		return ""
	}
	return path.Join(f.QOSPath(nodekit.QOSClass(pod)), "pod"+string(pod.UID))
}

// SetMemoryQoS writes the files of the cgroup at that path below Root. The error
// wraps [fs.ErrNotExist] if there is none.
func (f Files) SetMemoryQoS(_ context.Context, cgroup string, values nodekit.MemoryQoS) error {
	if cgroup = strings.TrimPrefix(cgroup, "/"); !fs.ValidPath(cgroup) {
		return &fs.PathError{Op: "open", Path: cgroup, Err: fs.ErrInvalid}
	}
	for name, content := range filesOf(values) {
		file, err := os.OpenFile(f.file(cgroup, name), os.O_WRONLY|os.O_TRUNC, 0)
		if err != nil {
			return err
		}
		_, err = file.WriteString(content)
		if err := errors.Join(err, file.Close()); err != nil {
			return err
		}
	}
	return nil
}
