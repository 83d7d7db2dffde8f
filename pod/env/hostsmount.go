package env

import (
	"bytes"
	"os"
	"path"
	"path/filepath"
	"slices"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/exactmode"
	"github.com/nodekit/nodekit/internal/poddir"
)

func (h *Hook) mountHosts(args nodekit.ContainerArgs) error {
	pod := args.Pod
	bringsOwn := slices.ContainsFunc(args.Container.VolumeMounts, func(mount v1.VolumeMount) bool {
		return path.Join("/", mount.MountPath) == etcHosts
	})
	lacksAddress := len(args.PodIPs) == 0 && !pod.Spec.HostNetwork
	if bringsOwn || lacksAddress {
		return nil
	}
	dir, err := poddir.Path(h.opts.RootDir, pod.UID)
	if err != nil {
		return err
	}
	inputs := HostsInputs{PodIPs: args.PodIPs, ClusterDomain: h.opts.ClusterDomain}
	if pod.Spec.HostNetwork {
		if inputs.NodeHosts, err = os.ReadFile(etcHosts); err != nil && !os.IsNotExist(err) {
			return err
		}
	}
	content, err := HostsFile(pod, inputs)
	if err != nil {
		return err
	}
	file := filepath.Join(dir, "etc-hosts")
	if err := h.writeHosts(file, content); err != nil {
		return err
	}
	args.Options.Mounts = append(args.Options.Mounts, nodekit.Mount{ContainerPath: etcHosts, HostPath: file, SELinuxRelabel: true})
	return nil
}

// writeHosts writes in place, because running containers have this very file
// mounted. For their sake, it leaves a file that is right alone.
func (h *Hook) writeHosts(file string, content []byte) error {
	const mode = 0o644
	h.hostsMu.Lock()
	defer h.hostsMu.Unlock()
	// The size comes first: a container can make the file as large as it likes.
	if info, err := os.Stat(file); err == nil && info.Size() == int64(len(content)) {
		if old, err := os.ReadFile(file); err == nil && bytes.Equal(old, content) {
			return nil
		}
	}
	if err := exactmode.MkdirAll(filepath.Dir(file), poddir.Mode); err != nil {
		return err
	}
	if err := os.WriteFile(file, content, mode); err != nil {
		return err
	}
	return os.Chmod(file, mode) // whatever the umask
}
