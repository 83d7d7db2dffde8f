package cgroup

import (
	"fmt"
	"io/fs"
	"path"
	"strings"

	"github.com/opencontainers/cgroups/systemd"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

const sliceSuffix = ".slice"

var classes = []v1.PodQOSClass{v1.PodQOSGuaranteed, v1.PodQOSBurstable, v1.PodQOSBestEffort}

// names spells the paths of cgroups as the driver has them.
type names struct {
	systemd bool
	root    string
}

func newNames(root string, systemd bool) (n names, err error) {
	n.systemd = systemd
	n.root, err = n.resolve(root)
	return n, err
}

// resolve turns a configured cgroup into its path. With systemd, the last element
// may be the name of a slice, which says where the slice is.
func (n names) resolve(configured string) (string, error) {
	cleaned := path.Join("/", configured)
	switch base := path.Base(cleaned); {
	case !n.systemd || cleaned == "/":
		return cleaned, nil
	case strings.HasSuffix(base, sliceSuffix):
		return systemd.ExpandSlice(base)
	case strings.HasSuffix(base, ".service"), strings.HasSuffix(base, ".scope"):
		return "", fmt.Errorf("with systemd, %q must be a slice", configured)
	}
	resolved := "/"
	for name := range strings.SplitSeq(cleaned[1:], "/") {
		resolved = n.child(resolved, name)
	}
	return resolved, nil
}

func (n names) child(parent, name string) string {
	if !n.systemd {
		return path.Join(parent, name)
	}
	// A slice's name repeats its ancestors', with dashes between them.
	name = strings.ReplaceAll(name, "-", "_")
	if parent != "/" {
		name = strings.TrimSuffix(path.Base(parent), sliceSuffix) + "-" + name
	}
	return path.Join(parent, name+sliceSuffix)
}

func (n names) class(class v1.PodQOSClass) string {
	node := n.child(n.root, "kubepods")
	if class == v1.PodQOSGuaranteed {
		return node
	}
	return n.child(node, strings.ToLower(string(class)))
}

func (n names) pod(class v1.PodQOSClass, uid types.UID) string {
	// No real UID has a slash, and none may lead out of the class.
	return n.child(n.class(class), "pod"+strings.ReplaceAll(string(uid), "/", "_"))
}

// podUID undoes pod, given the name of a cgroup within the class.
func (n names) podUID(class v1.PodQOSClass, name string) (types.UID, bool) {
	text := name
	if n.systemd {
		text = strings.TrimSuffix(text[strings.LastIndexByte(text, '-')+1:], sliceSuffix)
		text = strings.ReplaceAll(text, "_", "-")
	}
	uid := types.UID(strings.TrimPrefix(text, "pod"))
	return uid, uid != "" && path.Base(n.pod(class, uid)) == name
}

// NodePath returns the path of the cgroup that holds every pod, such as "/kubepods".
// Like all paths here, it is relative to the mount of a hierarchy, has slices spelt
// out, and is empty with [Options.ContainersOnly].
func (m *Manager) NodePath() string { return m.QOSPath(v1.PodQOSGuaranteed) }

// QOSPath returns the path of the cgroup that holds the pods of a class. For
// Guaranteed pods that is [Manager.NodePath].
func (m *Manager) QOSPath(class v1.PodQOSClass) string {
	if m.opts.ContainersOnly {
		return ""
	}
	return m.names.class(class)
}

// PodPath returns the path of a pod's cgroup, whether or not it exists.
func (m *Manager) PodPath(pod *v1.Pod) string {
	if m.opts.ContainersOnly {
		return ""
	}
	return m.names.pod(nodekit.QOSClass(pod), pod.UID)
}

// ContainerPath finds the cgroup that containerd or CRI-O made for a container of
// the pod. If there is none, the error wraps [fs.ErrNotExist].
func (m *Manager) ContainerPath(pod *v1.Pod, id nodekit.ContainerID) (string, error) {
	parent := m.PodPath(pod)
	if parent != "" {
		children, err := m.kernel.children(parent)
		if err != nil {
			return "", err
		}
		for _, name := range children {
			switch strings.TrimSuffix(name, ".scope") {
			case id.ID, "cri-containerd-" + id.ID, "crio-" + id.ID:
				return path.Join(parent, name), nil
			}
		}
	}
	return "", fmt.Errorf("the cgroup of container %s: %w", id.ID, fs.ErrNotExist)
}
