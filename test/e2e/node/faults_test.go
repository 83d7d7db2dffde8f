//go:build e2e

package node

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestStateFiles(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "a damaged state file stops the kubelet")
	const own = `{"version":99,"state":"another shape"}`
	newer := map[string]string{
		"nodekit/manifests.json":   own,
		"nodekit/allocations.json": own,
		"cpu_manager_state":        `{"policyName":"none","podEntries":{"p":{}},"checksum":1234}`,
		"dra_manager_state":        `{"Data":"{\"kind\":\"DRACheckpoint\",\"apiVersion\":\"checkpoint.dra.kubelet.k8s.io/v9\"}","Checksum":3468048431}`,
	}
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
	pod := node.CreatePod(t, testbed.NewPod("steady", testbed.Idle("main")))
	before := pod.WaitReady(t)
	node.StopAgent(t)

	for name, content := range newer {
		path := filepath.Join(node.RootDir, name)
		writeFile(t, path, content)
		if output := node.FailToStartAgent(t); !strings.Contains(output, path) || !strings.Contains(output, "later release") {
			t.Errorf("given a newer %s, the agent says:\n%s", name, output)
		}
		kept, _ := os.ReadFile(path)
		check.Equal(t, "the newer "+name, string(kept), content)
		check.Must(t, os.Remove(path))
	}

	const damage = `{"ver`
	for name := range newer {
		writeFile(t, filepath.Join(node.RootDir, name), damage)
	}
	node.StartAgent(t)
	node.CreatePod(t, testbed.NewPod("new", testbed.Idle("main"))).WaitReady(t)
	for name := range newer {
		aside := filepath.Join(node.RootDir, name) + ".damaged"
		kept, _ := os.ReadFile(aside)
		if string(kept) != damage || !strings.Contains(node.AgentLog(t), aside) {
			t.Errorf("%s holds %q, or there was no warning", aside, kept)
		}
	}
	check.Equal(t, "the running pod's status", pod.Get(t).Status, before.Status)
}

func TestRebootThatTheRuntimeForgets(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
	static, job := testbed.NewPod("static", testbed.Idle("main")), testbed.NewPod("job", testbed.Shell("main", "true"))
	job.Spec.RestartPolicy = v1.RestartPolicyOnFailure
	node.WriteManifest(t, static)
	finished, servers := node.CreatePod(t, job), []*testbed.Pod{node.CreatePod(t, testbed.NewPod("server", testbed.Idle("main"))), node.MirrorPod(t, static)}
	finished.WaitPhase(t, v1.PodSucceeded)
	for _, pod := range servers {
		pod.WaitReady(t)
	}

	node.Reboot(t)
	for _, sandbox := range node.Runtime.Sandboxes(t, "") {
		_, err := node.Runtime.CRI.RemovePodSandbox(t.Context(), &runtimeapi.RemovePodSandboxRequest{PodSandboxId: sandbox.GetId()})
		check.Must(t, err)
	}
	node.StartAgent(t)
	for _, pod := range servers {
		pod.WaitContainer(t, "main", "running again", func(s v1.ContainerStatus) bool { return s.Ready && s.RestartCount == 1 })
	}
	check.Equal(t, "the finished pod's sandboxes", len(node.Runtime.Sandboxes(t, finished.UID)), 0)
	check.Equal(t, "its phase", finished.Get(t).Status.Phase, v1.PodSucceeded)
}

func TestEvictionWhileTheAPIServerIsAway(t *testing.T) {
	t.Parallel()
	cluster := testbed.NewCluster(t, testbed.ClusterOptions{})
	node := cluster.AddNode(t, testbed.NodeOptions{})
	spec := testbed.NewPod("greedy", testbed.Shell("main", "trap 'exit 1' TERM; sleep 3600 & wait"))
	spec.Spec.Volumes = []v1.Volume{{Name: "scratch", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{SizeLimit: new(resource.MustParse("1Mi"))}}}}
	spec.Spec.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: "scratch", MountPath: "/scratch"}}
	pod := node.CreatePod(t, spec)
	pod.WaitReady(t)

	cluster.StopAPIServer(t)
	writeFile(t, filepath.Join(node.RootDir, "pods", string(pod.UID), "volumes/kubernetes.io~empty-dir/scratch/file"), strings.Repeat("x", 2<<20))
	testbed.Eventually(t, "the pod to be stopped", func(context.Context) error {
		for _, c := range node.Runtime.Containers(t, pod.UID) {
			if c.GetState() == runtimeapi.ContainerState_CONTAINER_RUNNING {
				return fmt.Errorf("%s runs", c.GetId())
			}
		}
		return nil
	})
	cluster.StartAPIServer(t)
	check.Equal(t, "reason", pod.WaitPhase(t, v1.PodFailed).Status.Reason, "Evicted")
}
