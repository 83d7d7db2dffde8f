package volume_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/objects"
	"github.com/nodekit/nodekit/pod/volume"
)

// These are the calls that package pod/lifecycle makes for a pod with a configMap volume.
func Example() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	root, err := os.MkdirTemp("", "example")
	check(err)
	defer os.RemoveAll(root)
	client := fake.NewClientset(&v1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "settings"},
		Data:       map[string]string{"colour": "green"},
	})
	cache, err := objects.New(client.CoreV1(), objects.Options{})
	check(err)
	volumes, err := volume.New(volume.Options{RootDir: root, Objects: cache})
	check(err)

	ctx := context.Background()
	pod := &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web", UID: "1"},
		Spec: v1.PodSpec{
			Volumes: []v1.Volume{{Name: "config", VolumeSource: v1.VolumeSource{
				ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: "settings"}},
			}}},
			Containers: []v1.Container{{Name: "main", VolumeMounts: []v1.VolumeMount{{Name: "config", MountPath: "/etc/web"}}}},
		},
	}
	check(volumes.PreparePod(ctx, nodekit.PodArgs{Pod: pod}))

	var options nodekit.ContainerOptions
	check(volumes.ConfigureContainer(ctx, nodekit.ContainerArgs{Pod: pod, Container: &pod.Spec.Containers[0], Options: &options}))
	mount := options.Mounts[0]
	colour, err := os.ReadFile(filepath.Join(mount.HostPath, "colour"))
	check(err)
	fmt.Printf("%s (read-only: %t) is <root>%s\ncolour: %s\n", mount.ContainerPath, mount.ReadOnly, mount.HostPath[len(root):], colour)

	check(volumes.CleanUpPod(ctx, nodekit.EndArgs{UID: pod.UID}))
	// Output:
	// /etc/web (read-only: true) is <root>/pods/1/volumes/kubernetes.io~configmap/config
	// colour: green
}

// datasets serves the volumes of a made-up CSI driver from directories of the host.
type datasets struct{ dir string }

func (datasets) Provides(spec volume.Spec) bool {
	return spec.Volume.CSI != nil && spec.Volume.CSI.Driver == "datasets.example.com"
}

func (d datasets) SetUp(_ context.Context, args volume.SetUpArgs) (volume.Source, error) {
	name := args.Volume.CSI.VolumeAttributes["name"]
	if !filepath.IsLocal(name) {
		return volume.Source{}, fmt.Errorf("%q is not the name of a data set", name)
	}
	return volume.Source{Path: filepath.Join(d.dir, name), ReadOnly: true}, nil
}

func (datasets) TearDown(context.Context, volume.TearDownArgs) error { return nil }

// A plugin adds a kind of volume, which would otherwise be refused.
func ExamplePlugin() {
	root, err := os.MkdirTemp("", "example")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(root)
	pod := &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "lab", Name: "train", UID: "1"},
		Spec: v1.PodSpec{
			Volumes: []v1.Volume{{Name: "data", VolumeSource: v1.VolumeSource{
				CSI: &v1.CSIVolumeSource{Driver: "datasets.example.com", VolumeAttributes: map[string]string{"name": "digits"}},
			}}},
			Containers: []v1.Container{{Name: "main", VolumeMounts: []v1.VolumeMount{{Name: "data", MountPath: "/data"}}}},
		},
	}

	ctx := context.Background()
	for _, plugins := range []map[string]volume.Plugin{nil, {"example.com/datasets": datasets{"/srv/datasets"}}} {
		volumes, err := volume.New(volume.Options{RootDir: root, Plugins: plugins})
		if err != nil {
			log.Fatal(err)
		}
		if err := volumes.AdmitPod(ctx, nodekit.AdmitArgs{Pod: pod}); err != nil {
			fmt.Println(err)
			continue
		}
		var options nodekit.ContainerOptions
		if err := volumes.ConfigureContainer(ctx, nodekit.ContainerArgs{Pod: pod, Container: &pod.Spec.Containers[0], Options: &options}); err != nil {
			log.Fatal(err)
		}
		fmt.Println(options.Mounts[0].ContainerPath, "is", options.Mounts[0].HostPath)
	}
	// Output:
	// spec.volumes[0].csi is not supported on this node
	// /data is /srv/datasets/digits
}
