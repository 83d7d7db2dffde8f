//go:build e2e

package volume

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// mountsOf identifies the mounts in a pod's directory, so that one made anew differs.
func mountsOf(t *testing.T, node *testbed.Node, pod *testbed.Pod) []string {
	t.Helper()
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(podDir(node, pod)))
	check.Must(t, err)
	var ids []string
	for _, mount := range mounts {
		ids = append(ids, mount.Mountpoint+" "+strconv.Itoa(mount.ID))
	}
	slices.Sort(ids)
	return ids
}

// stoppedNode returns a node with no agent yet. A kubelet there does not leave volumes stale for a minute.
func stoppedNode(t *testing.T) *testbed.Node {
	t.Helper()
	return testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true, Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.SyncFrequency.Duration = time.Second
	}})
}

func TestVolumesOutliveTheirAgent(t *testing.T) {
	t.Parallel()
	agent, kubelet := (*testbed.Node).StartAgent, (*testbed.Node).StartKubelet
	for name, start := range map[string][2]func(*testbed.Node, testbed.TB){
		"restart": {agent, agent}, "from the kubelet": {kubelet, agent}, "to the kubelet": {agent, kubelet},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			node, dir := stoppedNode(t), t.TempDir()
			start[0](node, t)
			node.WaitReady(t)
			publish(t, node, "changes", map[string]string{"key": "old"})
			publish(t, node, "stays", map[string]string{"key": "same"})
			all := volumes{
				"disk": emptyDir(""), "memory": emptyDir(v1.StorageMediumMemory), "local": bind(t, node, named("local"), local(dir, node.Name)),
				"config": configMap("changes"), "secret": secret("changes"), "stays": secret("stays"),
			}
			part := v1.VolumeMount{Name: "memory", MountPath: "/part", SubPath: "part"}
			pod, deleted := node.CreatePod(t, podWith("adopted", all, part)), node.CreatePod(t, podWith("deleted", all, part))
			pod.WaitReady(t)
			deleted.WaitReady(t)
			pod.Exec(t, "main", "for dir in /v/disk /v/memory /v/local /part; do printf x >$dir/file; done; chmod 700 /v/disk")
			version, mounts := pod.Exec(t, "main", "printf %s $(readlink /v/stays/..data)"), mountsOf(t, node, pod)

			node.KillAgent(t)
			publish(t, node, "changes", map[string]string{"key": "new"})
			deleted.DeleteWithGrace(t, 0)
			start[1](node, t)

			waitForFile(t, podDir(node, pod, "volumes/kubernetes.io~secret/secret/key"), "new")
			want := testbed.Outputs{
				"cat /v/disk/file /v/memory/file /v/local/file /part/file": "xxxx", "stat -c %a /v/disk": "700",
				"cat /v/config/key /v/secret/key": "newnew", "readlink /v/stays/..data": version,
			}
			pod.WaitOutputs(t, "main", want)
			if diff := cmp.Diff(mounts, mountsOf(t, node, pod)); diff != "" {
				t.Errorf("the pod's mounts changed (-before +after):\n%s", diff)
			}
			if count := testbed.ContainerStatus(pod.Get(t), "main").RestartCount; count != 0 {
				t.Errorf("the container was restarted %d times", count)
			}

			pod.Update(t, func(p *v1.Pod) { p.Spec.Containers[0].Image = testbed.OtherBusyboxImage })
			pod.WaitContainer(t, "main", "replaced", func(s v1.ContainerStatus) bool { return s.RestartCount == 1 && s.State.Running != nil })
			pod.Expect(t, "main", want)

			pod.Delete(t)
			waitForRemoval(t, node, pod)
			waitForRemoval(t, node, deleted)
			wantFile(t, filepath.Join(dir, "file"), "x")
		})
	}
}

// bindDriver is a FlexVolume driver. It stands for all that only the kubelet mounts.
const bindDriver = `#!/bin/sh
case $1 in
init) echo '{"status": "Success", "capabilities": {"attach": false}}' ;;
mount) mount --bind "$(dirname "$0")/../../disk" "$2" && echo '{"status": "Success"}' ;;
unmount) umount "$2" && echo '{"status": "Success"}' ;;
*) echo '{"status": "Not supported"}'; exit 1 ;;
esac
`

func TestForeignVolumeIsLeftAlone(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "no volume is foreign to the kubelet")
	node := stoppedNode(t)
	driver, data := filepath.Join(node.RootDir, "../volume-plugins/nodekit.test~bind/bind"), filepath.Join(node.RootDir, "../disk/file")
	testbed.WriteFile(t, driver, bindDriver)
	check.Must(t, os.Chmod(driver, 0o755))
	testbed.WriteFile(t, data, "kept")
	node.StartKubelet(t)
	node.WaitReady(t)
	publish(t, node, "app", map[string]string{"key": "old"})
	pod := node.CreatePod(t, podWith("foreign", volumes{"config": configMap("app"), "data": {FlexVolume: &v1.FlexVolumeSource{Driver: "nodekit.test/bind"}}}))
	pod.WaitReady(t)
	mounts, mounted := mountsOf(t, node, pod), podDir(node, pod, "volumes/nodekit.test~bind/data")

	node.StopAgent(t)
	node.StartAgent(t)
	pod.WaitWarning(t, "flexVolume is not supported")
	publish(t, node, "app", map[string]string{"key": "new"})
	pod.WaitOutputs(t, "main", testbed.Outputs{"cat /v/config/key": "new", "cat /v/data/file": "kept"})
	if now := pod.Get(t); !testbed.IsReady(now) || testbed.ContainerStatus(now, "main").RestartCount != 0 {
		t.Errorf("the adopted pod is %s", testbed.Summary(now))
	}
	if diff := cmp.Diff(mounts, mountsOf(t, node, pod)); diff != "" {
		t.Errorf("the pod's mounts changed (-before +after):\n%s", diff)
	}

	pod.Delete(t)
	pod.WaitWarning(t, strconv.Quote(mounted)+" is still mounted")
	pod.Get(t)
	wantFile(t, filepath.Join(mounted, "file"), "kept")

	node.StopAgent(t)
	node.StartKubelet(t)
	waitForRemoval(t, node, pod)
	wantFile(t, data, "kept")
}

func TestTeardownNeverDeletesThroughAMount(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet empties whatever is mounted within an emptyDir")
	node := testbed.SharedNode(t)
	pod := node.CreatePod(t, podWith("beside", volumes{"scratch": emptyDir("")}))
	pod.WaitReady(t)
	inner := podDir(node, pod, "volumes/kubernetes.io~empty-dir/scratch/deep/inner")
	mountTmpfs(t, inner)

	pod.Delete(t)
	pod.WaitWarning(t, strconv.Quote(inner)+" is still mounted")
	pod.Get(t)
	wantFile(t, filepath.Join(inner, "mark"), "mounted")

	check.Must(t, unix.Unmount(inner, 0))
	waitForRemoval(t, node, pod)
}

func waitForFile(t *testing.T, path, want string) {
	t.Helper()
	testbed.Eventually(t, path+" to hold "+want, func(context.Context) error {
		got, err := os.ReadFile(path)
		if err == nil && string(got) != want {
			return fmt.Errorf("it holds %q", got)
		}
		return err
	})
}
