//go:build e2e

package eviction

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// mountDisk puts an empty filesystem of 64 MiB in a node's directory, which the bed unmounts.
func mountDisk(t *testing.T, dir string) {
	check.Must(t, os.MkdirAll(dir, 0o755))
	check.Must(t, syscall.Mount("tmpfs", dir, "tmpfs", 0, "size=64m"))
}

// setBallast takes up space that no eviction can free.
func setBallast(t *testing.T, node *testbed.Node, mebibytes int) {
	check.Must(t, os.WriteFile(filepath.Join(node.RootDir, "ballast"), make([]byte, mebibytes<<20), 0o600))
}

func TestStorageLimits(t *testing.T) {
	t.Parallel()
	node := newNode(t, func(*kubeletconfig.KubeletConfiguration) {})
	start(t, node)
	limited := func(name, script, volumeLimit string, containerLimits ...string) *testbed.Pod {
		pod := scratchPod(name, script, v1.EmptyDirVolumeSource{SizeLimit: new(resource.MustParse(volumeLimit))})
		for i, limit := range containerLimits {
			if i > 0 {
				pod.Spec.Containers = append(pod.Spec.Containers, testbed.Idle("other"))
			}
			pod.Spec.Containers[i].Resources.Limits = amount(v1.ResourceEphemeralStorage, limit)
		}
		return node.CreatePod(t, pod)
	}
	within := limited("within", fill("/scratch/f", "2")+"; "+fill("/f", "2"), "3Mi", "5Mi")
	within.WaitReady(t)
	volume := limited("volume", fill("/scratch/f", "2"), "1Mi")
	total := limited("total", fill("/scratch/f", "2")+"; "+fill("/f", "2"), "3Mi", "3Mi")
	logs := limited("logs", "head -c 2000000 /dev/zero | tr '\\0' x", "3Mi", "1Mi", "9Mi")

	waitEvicted(t, volume, `Usage of EmptyDir volume "scratch" exceeds the limit "1Mi".`, false)
	waitEvicted(t, total, "Pod ephemeral local storage usage exceeds the total limit of containers 3Mi.", false)
	waitEvicted(t, logs, `Container main exceeded its local ephemeral storage limit "1Mi".`, false)
	wantUnharmed(t, within)
}

func TestDiskPressure(t *testing.T) {
	t.Parallel()
	node := newNode(t, func(c *kubeletconfig.KubeletConfiguration) {
		c.EvictionHard = map[string]string{"nodefs.available": "25%"}
	})
	mountDisk(t, node.RootDir)
	start(t, node)
	const low = "The node was low on resource: ephemeral-storage."

	// The larger pod is within its request.
	spec := scratchPod("large", fill("/scratch/f", "30"), v1.EmptyDirVolumeSource{})
	spec.Spec.Containers[0].Resources.Requests = amount(v1.ResourceEphemeralStorage, "40Mi")
	large := node.CreatePod(t, spec)
	large.WaitReady(t)
	waitEvicted(t, node.CreatePod(t, scratchPod("greedy", fill("/scratch/f", "20"), v1.EmptyDirVolumeSource{})), low, true)
	waitCondition(t, node, v1.NodeDiskPressure, v1.ConditionFalse)
	wantUnharmed(t, large)

	large.Exec(t, "main", "rm /scratch/f")
	setBallast(t, node, 50)
	waitEvicted(t, large, low, true)
	waitCondition(t, node, v1.NodeDiskPressure, v1.ConditionTrue)
	waitEvicted(t, node.CreatePod(t, testbed.NewPod("refused", testbed.Idle("main"))), "The node had condition: [DiskPressure].", false)
	spec = testbed.NewPod("critical", testbed.Idle("main"))
	spec.Spec.PriorityClassName = "system-cluster-critical"
	critical := node.CreatePod(t, spec)
	critical.WaitReady(t)

	setBallast(t, node, 0)
	waitCondition(t, node, v1.NodeDiskPressure, v1.ConditionFalse)
	node.CreatePod(t, testbed.NewPod("welcome", testbed.Idle("main"))).WaitReady(t)
	wantUnharmed(t, critical)
}

func TestEvictionGoesOnWithoutTheAPIServer(t *testing.T) {
	t.Parallel()
	cluster := testbed.NewCluster(t, testbed.ClusterOptions{})
	node := cluster.AddNode(t, testbed.NodeOptions{Stopped: true, Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.EvictionHard = map[string]string{"nodefs.available": "16Mi"}
	}})
	mountDisk(t, node.RootDir)
	start(t, node)
	// Each is ready once it has written.
	writer := func(name, mebibytes string) *testbed.Pod {
		spec := scratchPod(name, fill("/scratch/f", mebibytes)+"; touch /tmp/done", v1.EmptyDirVolumeSource{})
		spec.Spec.Containers[0].ReadinessProbe = &v1.Probe{PeriodSeconds: 1, TimeoutSeconds: 60, ProbeHandler: v1.ProbeHandler{
			Exec: &v1.ExecAction{Command: []string{"ls", "/tmp/done"}},
		}}
		return node.CreatePod(t, spec)
	}
	first, second, bystander := writer("first", "10"), writer("second", "8"), writer("bystander", "1")
	for _, pod := range []*testbed.Pod{first, second, bystander} {
		pod.WaitReady(t)
	}

	cluster.StopAPIServer(t)
	setBallast(t, node, 43) // One eviction is not enough, so the second can't wait for the first's status.
	for _, pod := range []*testbed.Pod{first, second} {
		testbed.Eventually(t, "the volume of "+pod.String()+" to go", func(context.Context) error {
			if left, _ := filepath.Glob(filepath.Join(node.RootDir, "pods", string(pod.UID), "volumes/*/scratch")); len(left) > 0 {
				return fmt.Errorf("left: %v", left)
			}
			return nil
		})
	}

	cluster.StartAPIServer(t)
	for _, pod := range []*testbed.Pod{first, second} {
		if status := pod.WaitPhase(t, v1.PodFailed).Status; status.Reason != "Evicted" {
			t.Errorf("%s failed with %s: %s", pod, status.Reason, status.Message)
		}
	}
	waitCondition(t, node, v1.NodeDiskPressure, v1.ConditionTrue)
	wantUnharmed(t, bystander)
}

// kubernetes#123872
func TestHardThresholdCutsASoftEvictionShort(t *testing.T) {
	t.Parallel()
	node := newNode(t, func(c *kubeletconfig.KubeletConfiguration) {
		c.EvictionHard = map[string]string{"nodefs.available": "16Mi"}
		c.EvictionSoft = map[string]string{"nodefs.available": "48Mi"}
		c.EvictionSoftGracePeriod = map[string]string{"nodefs.available": "1ms"}
		c.EvictionMaxPodGracePeriod = 3600
	})
	mountDisk(t, node.RootDir)
	start(t, node)
	spec := testbed.NewPod("slow", testbed.Shell("main", "trap 'echo stopping' TERM; while :; do sleep 3600 & wait; done"))
	spec.Spec.TerminationGracePeriodSeconds = new(int64(3600))
	pod := node.CreatePod(t, spec)
	pod.WaitReady(t)

	setBallast(t, node, 20)
	testbed.Eventually(t, "the soft eviction", func(context.Context) error {
		if logs := pod.Logs(t, "main"); logs == "" {
			return fmt.Errorf("%s has had no SIGTERM", pod)
		}
		return nil
	})
	testbed.DiffersFromKubelet(t, "the kubelet evicts nothing until a soft eviction's grace is over")
	setBallast(t, node, 50)
	waitEvicted(t, pod, "Threshold quantity: 48Mi", true)
}

func TestRuntimeDiskIsReclaimedFirst(t *testing.T) {
	t.Parallel()
	node := newNode(t, func(c *kubeletconfig.KubeletConfiguration) {
		c.EvictionHard = map[string]string{"imagefs.available": "24Mi"}
		c.ImageMinimumGCAge.Duration = 1
	})
	root := filepath.Join(filepath.Dir(strings.TrimPrefix(node.Runtime.Endpoint, "unix://")), "root")
	node.Runtime.Stop(t)
	check.Must(t, os.Rename(root, root+".old"))
	mountDisk(t, root)
	check.Must(t, exec.Command("cp", "-a", root+".old/.", root).Run())
	node.Runtime.Start(t)
	start(t, node)

	spec := testbed.NewPod("bystander", testbed.Idle("main"))
	spec.Spec.Containers[0].Resources.Requests = amount(v1.ResourceEphemeralStorage, "10Mi")
	bystander := node.CreatePod(t, spec)
	bystander.WaitReady(t)
	spec = testbed.NewPod("job", testbed.Shell("main", fill("/f", "42")))
	spec.Spec.RestartPolicy = v1.RestartPolicyNever
	job := node.CreatePod(t, spec)
	// Unless it is caught while it runs, the job ends well and leaves the disk full.
	ended := job.Wait(t, "over", func(p *v1.Pod) bool { return p.Status.Phase == v1.PodSucceeded || p.Status.Phase == v1.PodFailed })
	waitReclaimed := func(pod *testbed.Pod) {
		testbed.Eventually(t, "the containers of "+pod.String()+" to go", func(context.Context) error {
			if left := node.Runtime.Containers(t, pod.UID); len(left) > 0 {
				return fmt.Errorf("left: %v", left)
			}
			return nil
		})
		waitCondition(t, node, v1.NodeDiskPressure, v1.ConditionFalse)
	}
	// The condition may last only a second.
	testbed.Eventually(t, "the event of disk pressure", func(ctx context.Context) error {
		selector := "reason=NodeHasDiskPressure,involvedObject.name=" + node.Name
		events, err := node.Cluster.Client.CoreV1().Events("").List(ctx, metav1.ListOptions{FieldSelector: selector})
		if err == nil && len(events.Items) == 0 {
			return errors.New("there is none")
		}
		return err
	})
	waitReclaimed(job)

	testbed.DiffersFromKubelet(t, "the kubelet may evict more pods while the runtime is still freeing space")
	wantUnharmed(t, bystander)
	hog := node.CreatePod(t, testbed.NewPod("hog", testbed.Shell("main", fill("/f", "42")+"; "+testbed.IdleScript)))
	waitEvicted(t, hog, "The node was low on resource: ephemeral-storage.", true)
	waitReclaimed(hog)
	wantUnharmed(t, bystander)
	image, err := node.Runtime.CRI.ImageStatus(t.Context(), &runtimeapi.ImageStatusRequest{Image: &runtimeapi.ImageSpec{Image: testbed.OtherBusyboxImage}})
	if err != nil || image.GetImage() != nil {
		t.Errorf("a pod was evicted, and an unused image is left: %v, %v", image, err)
	}
	if diff := cmp.Diff(ended.Status.ContainerStatuses, job.Get(t).Status.ContainerStatuses); diff != "" {
		t.Errorf("without its container, the job's status changed:\n%s", diff)
	}
}
