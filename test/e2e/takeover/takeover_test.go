//go:build e2e

// Package takeover tests changing agents under running pods: from the stock kubelet and back,
// and from the last release.
package takeover

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func kubeletNode(t *testing.T) *testbed.Node {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the test runs both agents itself")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true})
	installFlexDriver(t, node)
	node.StartKubelet(t)
	node.WaitReady(t)
	return node
}

// workload has crashed once, and then keeps a line in its emptyDir.
func workload(name string) *v1.Pod {
	main := testbed.Sized(testbed.Shell("main", "[ -e /data/kept ] || { echo kept > /data/kept; exit 1; }; echo hello; "+testbed.IdleScript), "cpu=50m", "memory=64Mi")
	main.ReadinessProbe = &v1.Probe{PeriodSeconds: 1, TimeoutSeconds: 60, ProbeHandler: v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"true"}}}}
	main.VolumeMounts = []v1.VolumeMount{{Name: "data", MountPath: "/data"}, {Name: "labels", MountPath: "/labels"}, {Name: "data", MountPath: "/sub", SubPath: "sub"}}
	main.ResizePolicy = []v1.ContainerResizePolicy{{ResourceName: v1.ResourceMemory, RestartPolicy: v1.RestartContainer}}
	pod := testbed.NewPod(name, main)
	pod.Spec.InitContainers = []v1.Container{testbed.Shell("init", "true"), testbed.Sidecar(testbed.Idle("sidecar"))}
	pod.Spec.Volumes = []v1.Volume{
		{Name: "data", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory}}},
		{Name: "labels", VolumeSource: v1.VolumeSource{DownwardAPI: &v1.DownwardAPIVolumeSource{Items: []v1.DownwardAPIVolumeFile{
			{Path: "all", FieldRef: &v1.ObjectFieldSelector{FieldPath: "metadata.labels"}},
		}}}},
	}
	return pod
}

func waitSteady(t *testing.T, pod *testbed.Pod) *v1.Pod {
	t.Helper()
	return pod.Wait(t, "ready after its crash", func(pod *v1.Pod) bool {
		return testbed.IsReady(pod) && testbed.ContainerStatus(pod, "main").RestartCount > 0
	})
}

func identity(pod *v1.Pod) []string {
	all := []string{pod.Status.PodIP}
	for _, s := range append(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses...) {
		all = append(all, fmt.Sprint(s.Name, s.ContainerID, s.RestartCount))
	}
	return all
}

// checkAdopted requires that the running agent look after the pod, which is as it was.
func checkAdopted(t *testing.T, pod *testbed.Pod, before *v1.Pod, agent string) {
	t.Helper()
	pod.Update(t, func(pod *v1.Pod) { metav1.SetMetaDataLabel(&pod.ObjectMeta, "agent", agent) })
	testbed.Eventually(t, agent+" to update the volume", func(context.Context) error {
		const script = "cat /data/kept /labels/all; test -s /var/run/secrets/kubernetes.io/serviceaccount/token"
		got, err := testbed.SharedCluster(t).TryKubectl(t, "", "exec", pod.Name, "-c", "main", "--", "sh", "-ec", script)
		if want := "kept\nagent=\"" + agent + `"`; err == nil && got != want {
			err = fmt.Errorf("the pod shows %q", got)
		}
		return err
	})
	if got := pod.Logs(t, "main"); got != "hello\n" {
		t.Errorf("under %s, the log is %q", agent, got)
	}
	if diff := cmp.Diff(identity(before), identity(pod.WaitReady(t))); diff != "" {
		t.Errorf("%s changed %s:\n%s", agent, pod.Name, diff)
	}
}

func checkCleanedUp(t *testing.T, node *testbed.Node, pod *testbed.Pod) {
	t.Helper()
	cgroup := node.PodCgroup(pod.Get(t))
	pod.Delete(t)
	pod.WaitGone(t)
	testbed.Eventually(t, pod.Name+" to be cleaned up", func(context.Context) error {
		if _, err := os.Stat(filepath.Join(node.RootDir, "pods", string(pod.UID))); err == nil || cgroup.Exists() {
			return fmt.Errorf("its directory (%v) or cgroup (%v) is left", err == nil, cgroup.Exists())
		}
		return nil
	})
}

func TestThereAndBack(t *testing.T) {
	node := kubeletNode(t)
	kept, dropped := node.CreatePod(t, workload("kept")), node.CreatePod(t, workload("dropped"))
	static := testbed.NewPod("static", testbed.Idle("main"))
	node.WriteManifest(t, static)
	node.MirrorPod(t, static).WaitReady(t)
	waitSteady(t, dropped)
	waitSteady(t, kept)
	if output := runAgent(t, node); !strings.Contains(output, "a kubelet is running on it") {
		t.Errorf("beside the kubelet, the agent says: %s", output)
	}

	check.Contains(t, "--check", runAgent(t, node, "--check", "--kubeconfig="), "there is no --kubeconfig\n    It is stopped.")
	check.Contains(t, "--check", runAgent(t, node, "--check", "--hostname-override=other", "--kubeconfig="+node.Cluster.Kubeconfig),
		"/kept: the API server does not have it for the Node other\n    It is stopped.")
	if output := runAgent(t, node, "--check"); output != "All that this node uses is supported.\n<nil>" {
		t.Errorf("beside the kubelet, --check says: %s", output)
	}

	const showToken = "cat /var/run/secrets/kubernetes.io/serviceaccount/token"
	token := kept.Exec(t, "main", showToken)
	node.StopAgent(t)
	before, seen := kept.Get(t), len(kept.History(t))
	node.StartAgent(t)
	checkAdopted(t, kept, before, "nodekit")
	testbed.Eventually(t, "the agent to take over the token", func(context.Context) error {
		if kept.Exec(t, "main", showToken) == token {
			return errors.New("it is still the kubelet's")
		}
		return nil
	})
	for _, version := range kept.History(t)[seen:] {
		if diff := cmp.Diff(before.Status, version.Status); diff != "" {
			t.Fatalf("the takeover changed the status:\n%s", diff)
		}
	}
	if output := runAgent(t, node); !strings.Contains(output, "another agent is running on it") {
		t.Errorf("a second agent says: %s", output)
	}
	checkCleanedUp(t, node, dropped)

	// The kubelet's record of this pod's resources must not bring the old ones back.
	kept.Update(t, func(pod *v1.Pod) {
		pod.Spec.Containers[0] = testbed.Sized(pod.Spec.Containers[0], "cpu=50m,memory=64Mi", "memory=96Mi")
	}, "resize")
	kept.WaitContainer(t, "main", "resized", func(s v1.ContainerStatus) bool { return s.Ready && s.RestartCount == 2 })
	own := node.CreatePod(t, workload("own"))
	ownBefore, before := waitSteady(t, own), kept.Get(t)
	node.StopAgent(t)
	node.StartKubelet(t)
	checkAdopted(t, kept, before, "kubelet")
	checkAdopted(t, own, ownBefore, "kubelet")
	checkCleanedUp(t, node, own)
}

// runAgent runs the agent to its end, beside whichever is running, and returns what it said.
func runAgent(t *testing.T, node *testbed.Node, flags ...string) string {
	t.Helper()
	output, err := node.Command(append(append([]string{testbed.AgentBinary(t)}, node.Flags...), flags...)...)
	return fmt.Sprint(output, err)
}

// outline lists the node's files, and when each was last written.
func outline(t *testing.T, node *testbed.Node) (files []string) {
	check.Must(t, filepath.Walk(node.RootDir, func(path string, info fs.FileInfo, err error) error {
		if err == nil {
			files = append(files, fmt.Sprint(path, " ", info.Mode(), info.ModTime()))
		}
		return err
	}))
	return files
}

// useFlexVolume has a pod use what the kubelet supports and the agent doesn't.
func useFlexVolume(spec *v1.Pod) {
	spec.Spec.Volumes = []v1.Volume{{Name: "flex", VolumeSource: v1.VolumeSource{FlexVolume: &v1.FlexVolumeSource{Driver: "nodekit/flex"}}}}
	spec.Spec.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: "flex", MountPath: "/flex"}}
}

// installFlexDriver is for the next kubelet. Its volumes have a file named "mounted".
func installFlexDriver(t *testing.T, node *testbed.Node) {
	path := filepath.Join(node.VolumePluginDir, "nodekit~flex", "flex")
	testbed.WriteFile(t, path, `#!/bin/sh
case $1 in
init) ;;
mount) mkdir -p "$2" && touch "$2/mounted" ;;
*) echo '{"status": "Not supported"}'; exit 1 ;;
esac
echo '{"status": "Success", "capabilities": {"attach": false}}'
`)
	check.Must(t, os.Chmod(path, 0o755))
}

func TestUnsupportedPodsAreListedAndLeftRunning(t *testing.T) {
	node := kubeletNode(t)
	spec := testbed.NewPod("unsupported", testbed.Idle("main"), testbed.Idle("other"))
	useFlexVolume(spec)
	unsupported, mounted := node.CreatePod(t, spec), node.CreatePod(t, testbed.NewPod("mounted", testbed.Idle("main")))
	before := unsupported.WaitReady(t)
	mounted.WaitReady(t)
	node.StopAgent(t)

	// This is what the kubelet leaves of a claim that is bound to a FlexVolume.
	mount := filepath.Join(node.RootDir, "pods", string(mounted.UID), "volumes", "nodekit~flex", "disk")
	check.Must(t, os.MkdirAll(mount, 0o750))
	check.Must(t, syscall.Mount("tmpfs", mount, "tmpfs", 0, ""))
	check.Must(t, os.WriteFile(filepath.Join(mount, "data"), nil, 0o600))
	node.Cluster.Kubectl(t, "patch", "node", node.Name, "--subresource=status", "-p", `{"status":{"volumesInUse":["disk"]}}`)

	files, object := outline(t, node), node.Object(t)
	output := runAgent(t, node, "--check", "--volume-plugin-dir=/plugins")
	for _, want := range []string{"volumePluginDir", "/unsupported: spec.volumes[0].flexVolume", "/mounted: ", `plugin "nodekit/flex"`, "exit status 1"} {
		if !strings.Contains(output, want) {
			t.Errorf("--check doesn't say %q:\n%s", want, output)
		}
	}
	if diff := cmp.Diff(files, outline(t, node)); diff != "" {
		t.Errorf("--check changed files:\n%s", diff)
	}
	if diff := cmp.Diff(object, node.Object(t)); diff != "" {
		t.Errorf("--check changed the Node:\n%s", diff)
	}

	node.StartAgent(t)
	if event := unsupported.WaitEvent(t, "Unsupported"); !strings.Contains(event.Message, "left running") {
		t.Errorf("the event says %q", event.Message)
	}
	_, id, _ := strings.Cut(testbed.ContainerStatus(before, "other").ContainerID, "://")
	node.Runtime.Ctr(t, "tasks", "kill", id)
	unsupported.WaitContainer(t, "other", "shown as ended", func(s v1.ContainerStatus) bool { return s.State.Running == nil })
	mounted.Delete(t)
	mounted.WaitEvent(t, "FailedCleanUp")
	if _, err := os.Stat(filepath.Join(mount, "data")); err != nil || mounted.Get(t).DeletionTimestamp == nil || len(node.Object(t).Status.VolumesInUse) != 1 {
		t.Errorf("the volume's data (%v) or the node's claim on it is gone", err)
	}
	check.Must(t, syscall.Unmount(mount, 0))
	mounted.WaitGone(t)
	if after := unsupported.Get(t); !cmp.Equal(identity(before), identity(after)) || testbed.ContainerStatus(after, "main").State.Running == nil {
		t.Errorf("the unsupported pod is now %s", testbed.Summary(after))
	}
}

func TestUnsupportedStaticPodIsListedAndLeftRunning(t *testing.T) {
	node := kubeletNode(t)
	static, gone := testbed.NewPod("static", testbed.Idle("main")), testbed.NewPod("gone", testbed.Idle("main"))
	useFlexVolume(static)
	mirror := node.MirrorPod(t, static)
	node.WriteManifest(t, static)
	node.WriteManifest(t, gone)
	node.MirrorPod(t, gone).WaitReady(t)
	before := mirror.WaitReady(t)
	node.StopAgent(t)

	// A static pod need not have a mirror.
	node.Cluster.Kubectl(t, "delete", "pod", "-n", before.Namespace, "gone-"+node.Name, "--force")
	node.RemoveManifest(t, "gone")
	node.WriteManifest(t, testbed.NewPod("empty"))
	output := runAgent(t, node, "--check")
	check.Contains(t, "--check", output, "/static-"+node.Name+": spec.volumes[0].flexVolume")
	check.Contains(t, "--check", output, "/gone-"+node.Name+": no manifest")
	check.Contains(t, "--check", output, "empty.yaml: spec.containers: Required")

	// The second start finds the agent's own saved manifests.
	for i := range 2 {
		if i > 0 {
			node.StopAgent(t)
		}
		node.StartAgent(t)
		node.CreatePod(t, testbed.NewPod(fmt.Sprint("later-", i), testbed.Idle("main"))).WaitReady(t)
		node.Cluster.Kubectl(t, "exec", "-n", before.Namespace, before.Name, "-c", "main", "--", "sh", "-c", "test -e /flex/mounted")
		after := mirror.WaitReady(t)
		check.Equal(t, "the mirror's UID", after.UID, before.UID)
		check.Equal(t, "the pod", identity(after), identity(before))
	}

	node.WriteManifest(t, testbed.NewPod("static", testbed.Idle("main")))
	mirror.Wait(t, "replaced", func(pod *v1.Pod) bool { return pod.UID != before.UID && testbed.IsReady(pod) })
	for _, c := range node.Runtime.Containers(t, types.UID(before.Annotations[v1.MirrorPodAnnotationKey])) {
		if c.State == runtimeapi.ContainerState_CONTAINER_RUNNING {
			t.Errorf("the old container %s runs beside the new pod", c.Id)
		}
	}
}
