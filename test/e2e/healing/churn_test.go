//go:build e2e

package healing

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestChangingSourceIsWrittenOnceASecond(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	maps := node.Cluster.Client.CoreV1().ConfigMaps(node.Cluster.Namespace(t))
	busy := testbed.Create(t, maps, &v1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "busy"}})
	spec := testbed.NewPod("reader", testbed.Idle("main"))
	spec.Spec.Volumes = []v1.Volume{{Name: "config", VolumeSource: v1.VolumeSource{
		ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: busy.Name}},
	}}}
	spec.Spec.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: "config", MountPath: "/config"}}
	pod := node.CreatePod(t, spec)
	pod.WaitReady(t)

	began, versions := time.Now(), map[string]bool{}
	for i := range 100 {
		busy.ResourceVersion, busy.Data = "", map[string]string{"n": fmt.Sprint(i)}
		_, err := maps.Update(t.Context(), busy, metav1.UpdateOptions{})
		check.Must(t, err)
		time.Sleep(30 * time.Millisecond)
		version, _ := os.Readlink(filepath.Join(node.RootDir, "pods", string(pod.UID), "volumes/kubernetes.io~configmap/config/..data"))
		versions[version] = true
	}
	if took := time.Since(began); len(versions) > int(took.Seconds())+3 {
		t.Errorf("the volume had %d versions in %v", len(versions), took)
	}
	pod.WaitOutputs(t, "main", testbed.Outputs{"cat /config/n": "99"})
}

func TestStaticPodsOutlastTheirDirectory(t *testing.T) {
	t.Parallel()
	marks, releases := testbed.HostDir(t), testbed.HostDir(t)
	current := filepath.Join(releases, "current")
	write := func(release, name string) {
		spec := job(name, marks)
		spec.APIVersion, spec.Kind = "v1", "Pod"
		manifest, err := yaml.Marshal(spec)
		check.Must(t, err)
		testbed.WriteFile(t, filepath.Join(releases, release, name+".yaml"), string(manifest))
	}
	link := func(release string) {
		check.Must(t, os.Symlink(release, current+".new"))
		check.Must(t, os.Rename(current+".new", current))
	}
	write("1", "etcd")
	link("1")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Config: func(c *kubeletconfig.KubeletConfiguration) { c.StaticPodPath = current }})
	// A pod that starts later shows that the agent has read the directory and acted.
	expectOneRun := func(after, marker string) {
		t.Helper()
		write("current", marker)
		node.MirrorPod(t, job(marker, marks)).WaitReady(t)
		node.MirrorPod(t, job("etcd", marks)).WaitReady(t)
		check.Equal(t, "runs after "+after, runs(marks, "etcd"), 1)
	}
	expectOneRun("the start", "first")

	write("2", "etcd")
	link("2")
	check.Must(t, os.RemoveAll(filepath.Join(releases, "1")))
	expectOneRun("a new release", "second")

	check.Must(t, os.Rename(releases+"/2", releases+"/aside"))
	time.Sleep(time.Second)
	check.Must(t, os.Rename(releases+"/aside", releases+"/2"))
	expectOneRun("a move", "third")

	check.Must(t, os.RemoveAll(releases+"/2"))
	time.Sleep(time.Second)
	write("2", "etcd")
	expectOneRun("a removal and a new copy", "fourth")
}
