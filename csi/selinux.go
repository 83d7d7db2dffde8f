package csi

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/opencontainers/selinux/go-selinux"
	"github.com/opencontainers/selinux/go-selinux/label"
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/internal/podspec"
)

// selinuxHost is what depends on the host's SELinux policy.
type selinuxHost interface {
	// fileLabel returns the label for the files of a container, or "" if SELinux is off.
	fileLabel(options *v1.SELinuxOptions) (string, error)
	// canRelabel reports whether the file system that is mounted at the path stores labels.
	canRelabel(path string) bool
}

// mountLabel returns the context with which to mount a pod's volume, or "" if its files are
// to be relabelled one by one. Only a pod that names its level can have one, because
// otherwise the runtime chooses that later.
func (m *Manager) mountLabel(s *source, volume string) (string, error) {
	shared := cmp.Or(s.pod.Spec.SecurityContext, &v1.PodSecurityContext{})
	optsOut := ptr.Deref(shared.SELinuxChangePolicy, "") == v1.SELinuxChangePolicyRecursive
	if optsOut || s.inline || s.isBlock() {
		return "", nil
	}
	if !s.exclusive && !m.opts.SELinuxMountAll {
		return "", nil
	}

	var labels []string
	for c := range podspec.All(s.pod) {
		if c.Kind == podspec.Ephemeral || !mountsVolume(c, volume) {
			continue
		}
		options := cmp.Or(cmp.Or(c.SecurityContext, &v1.SecurityContext{}).SELinuxOptions, shared.SELinuxOptions)
		if options == nil || options.Level == "" {
			return "", nil
		}
		own, err := m.selinux.fileLabel(options)
		if err != nil {
			return "", fmt.Errorf("seLinuxOptions of container %q: %w", c.Name, err)
		}
		labels = append(labels, own)
	}
	switch labels = slices.Compact(labels); len(labels) {
	case 0:
		return "", nil
	case 1:
		return labels[0], nil
	default:
		return "", fmt.Errorf("the pod's containers need the volume with different SELinux contexts: %q", labels)
	}
}

type systemSELinux struct{}

func (systemSELinux) fileLabel(options *v1.SELinuxOptions) (string, error) {
	parts := []string{"level:" + options.Level}
	if options.User != "" {
		parts = append(parts, "user:"+options.User)
	}
	process, file, err := label.InitLabels(parts)
	selinux.ReleaseLabel(process) // The runtime hands out levels, not the agent.
	return file, err
}

func (systemSELinux) canRelabel(path string) bool {
	if !selinux.GetEnabled() {
		return false
	}
	table, _ := readMountTable()
	mount := table.at(path)
	return mount != nil && slices.Contains(strings.Split(mount.VFSOptions, ","), "seclabel")
}
