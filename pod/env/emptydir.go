package env

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	securejoin "github.com/cyphar/filepath-securejoin"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/internal/poddir"
	"github.com/nodekit/nodekit/internal/podspec"
)

var errNotRegular = errors.New("it is not a regular file")

// checkFileKeyRefs returns an error for the first one that names anything but an emptyDir.
func checkFileKeyRefs(pod *v1.Pod) error {
	for c := range podspec.All(pod) {
		for i, spec := range c.Env {
			if spec.ValueFrom == nil || spec.ValueFrom.FileKeyRef == nil {
				continue
			}
			if err := checkEmptyDir(pod, spec.ValueFrom.FileKeyRef.VolumeName); err != nil {
				return fmt.Errorf("spec.%s[%d].env[%d].valueFrom.fileKeyRef.volumeName: %w", c.Kind.Field(), c.Index, i, err)
			}
		}
	}
	return nil
}

func checkEmptyDir(pod *v1.Pod, name string) error {
	if !slices.ContainsFunc(pod.Spec.Volumes, func(v v1.Volume) bool { return v.Name == name && v.EmptyDir != nil }) {
		return fmt.Errorf("the pod has no emptyDir named %q", name)
	}
	return poddir.CheckName(name)
}

// openInEmptyDir opens a file that the pod's containers have written. Links are followed as
// if the volume were the root.
func (h *Hook) openInEmptyDir(pod *v1.Pod, volume, path string) (io.ReadCloser, error) {
	if err := checkEmptyDir(pod, volume); err != nil {
		return nil, err
	}
	dir, err := poddir.Path(h.opts.RootDir, pod.UID)
	if err != nil {
		return nil, err
	}
	dir = filepath.Join(dir, "volumes", "kubernetes.io~empty-dir", volume)
	resolved, err := securejoin.SecureJoin(dir, path)
	if err != nil {
		return nil, err
	}
	// A container may swap a link in after that. The root keeps it from leading out.
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	return openRegular(root, "."+resolved[len(dir):])
}
