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
	"github.com/nodekit/nodekit/internal/memorycgroup"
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

// Inspector is [Cgroups] that can also be read, as both of those can. With one, a
// manager writes only what differs, and undoes only what a manager has set. Without,
// it takes all three files of every cgroup for its own.
type Inspector interface {
	Cgroups
	// ContainerPath names a running container's cgroup.
	ContainerPath(pod *v1.Pod, id nodekit.ContainerID) (string, error)
	// MemoryQoS reads the values of a cgroup.
	MemoryQoS(path string) (nodekit.MemoryQoS, error)
	// MemoryQoSMark returns the text that was last set, or "". It must last as long
	// as the cgroup of all pods does.
	MemoryQoSMark() (string, error)
	SetMemoryQoSMark(mark string) error
}

// Files writes straight to cgroup v2 files, in the kubelet's cgroupfs layout:
// kubepods/pod<uid>, kubepods/burstable/pod<uid> and kubepods/besteffort/pod<uid>.
// It makes no cgroups. Don't use it on cgroups that systemd owns, which would undo
// the values.
type Files struct {
	// Root is the directory that holds kubepods. Empty means /sys/fs/cgroup.
	Root string
}

var _ Inspector = Files{}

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

// ContainerPath implements [Inspector]. The cgroup is named after the container's ID.
func (f Files) ContainerPath(pod *v1.Pod, id nodekit.ContainerID) (string, error) {
	return path.Join(f.PodPath(pod), path.Base(id.ID)), nil
}

// MemoryQoS implements [Inspector].
func (f Files) MemoryQoS(cgroup string) (nodekit.MemoryQoS, error) {
	return memorycgroup.Read(f.file(cgroup, ""))
}

// MemoryQoSMark implements [Inspector], with an extended attribute of kubepods.
func (f Files) MemoryQoSMark() (string, error) {
	return memorycgroup.Mark(f.file(f.QOSPath(v1.PodQOSGuaranteed), ""))
}

// SetMemoryQoSMark implements [Inspector].
func (f Files) SetMemoryQoSMark(mark string) error {
	return memorycgroup.SetMark(f.file(f.QOSPath(v1.PodQOSGuaranteed), ""), mark)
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
