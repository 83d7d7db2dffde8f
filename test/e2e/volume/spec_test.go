//go:build e2e

package volume

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// volumes are a pod's, by name.
type volumes map[string]v1.VolumeSource

// podWith returns a pod whose container "main" has each volume at /v/<name>, and further mounts.
func podWith(name string, all volumes, more ...v1.VolumeMount) *v1.Pod {
	pod := testbed.NewPod(name, testbed.Idle("main"))
	main := &pod.Spec.Containers[0]
	for name, source := range all {
		pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: name, VolumeSource: source})
		main.VolumeMounts = append(main.VolumeMounts, v1.VolumeMount{Name: name, MountPath: "/v/" + name})
	}
	main.VolumeMounts = append(main.VolumeMounts, more...)
	return pod
}

// withInit adds an init container that has the same volumes at /v.
func withInit(pod *v1.Pod, script string) *v1.Pod {
	c := testbed.Shell("init", script)
	for _, volume := range pod.Spec.Volumes {
		c.VolumeMounts = append(c.VolumeMounts, v1.VolumeMount{Name: volume.Name, MountPath: "/v/" + volume.Name})
	}
	pod.Spec.InitContainers = append(pod.Spec.InitContainers, c)
	return pod
}

func named(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name} }

func ref(name string) v1.LocalObjectReference { return v1.LocalObjectReference{Name: name} }

func emptyDir(medium v1.StorageMedium) v1.VolumeSource {
	return v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: medium}}
}

func hostPath(path string, kind v1.HostPathType) v1.VolumeSource {
	return v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: path, Type: &kind}}
}

func configMap(name string, items ...v1.KeyToPath) v1.VolumeSource {
	return v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: ref(name), Items: items}}
}

func secret(name string, items ...v1.KeyToPath) v1.VolumeSource {
	return v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: name, Items: items}}
}

func downwardAPI(items ...v1.DownwardAPIVolumeFile) v1.VolumeSource {
	return v1.VolumeSource{DownwardAPI: &v1.DownwardAPIVolumeSource{Items: items}}
}

func field(file, path string) v1.DownwardAPIVolumeFile {
	return v1.DownwardAPIVolumeFile{Path: file, FieldRef: &v1.ObjectFieldSelector{FieldPath: path}}
}

func projected(sources ...v1.VolumeProjection) v1.VolumeSource {
	return v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: sources}}
}

// publish creates or replaces a ConfigMap and a Secret with the same name and data.
func publish(t *testing.T, node *testbed.Node, name string, data map[string]string) {
	t.Helper()
	api, namespace := node.Cluster.Client.CoreV1(), node.Cluster.Namespace(t)
	asConfigMap, asSecret := &v1.ConfigMap{ObjectMeta: named(name), Data: data}, &v1.Secret{ObjectMeta: named(name), StringData: data}
	if _, err := api.ConfigMaps(namespace).Update(t.Context(), asConfigMap, metav1.UpdateOptions{}); err != nil {
		testbed.Create(t, api.ConfigMaps(namespace), asConfigMap)
		testbed.Create(t, api.Secrets(namespace), asSecret)
		return
	}
	_, err := api.Secrets(namespace).Update(t.Context(), asSecret, metav1.UpdateOptions{})
	check.Must(t, err)
}

func podDir(node *testbed.Node, pod *testbed.Pod, below ...string) string {
	return filepath.Join(node.RootDir, "pods", string(pod.UID), filepath.Join(below...))
}

func wantFile(t *testing.T, path, want string) {
	t.Helper()
	if got, err := os.ReadFile(path); err != nil || string(got) != want {
		t.Errorf("%s holds %q (%v), want %q", path, got, err, want)
	}
}

// mountTmpfs mounts one on dir, with a file "mark" in it, until the test ends.
func mountTmpfs(t *testing.T, dir string) {
	t.Helper()
	check.Must(t, os.MkdirAll(dir, 0o755))
	check.Must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, ""))
	t.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) })
	testbed.WriteFile(t, filepath.Join(dir, "mark"), "mounted")
}

// waitForRemoval waits until a deleted pod and its directory, and so its mounts, are gone.
func waitForRemoval(t *testing.T, node *testbed.Node, pod *testbed.Pod) {
	t.Helper()
	pod.WaitGone(t)
	testbed.Eventually(t, "the removal of the pod's directory", func(context.Context) error {
		if entries, err := os.ReadDir(podDir(node, pod)); !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("it holds %v", entries)
		}
		return nil
	})
}
