//go:build e2e

package volume

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// kubernetes#126112
func TestNoUpdateEmptiesASubPath(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet's update removes the directory that is mounted")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
	publish(t, node, "app", map[string]string{"k": "1"})
	item := v1.KeyToPath{Key: "k", Path: "d/k"}
	all := volumes{"config": configMap("app", item), "secret": secret("app", item)}
	all["config"].ConfigMap.Optional, all["secret"].Secret.Optional = new(true), new(true)
	spec := podWith("reader", all,
		v1.VolumeMount{Name: "config", MountPath: "/sub/config", SubPath: "d"},
		v1.VolumeMount{Name: "secret", MountPath: "/sub/secret", SubPath: "d"},
		v1.VolumeMount{Name: "config", MountPath: "/sub/file", SubPath: "d/k"})
	pod := node.CreatePod(t, spec)
	pod.WaitReady(t)
	const whole, parts = "cat /v/config/d/k /v/secret/d/k 2>/dev/null; true", "cat /sub/config/k /sub/secret/k /sub/file"
	restart := func(count int32) {
		pod.Exec(t, "main", "(sleep 0.5; kill 1) >/dev/null 2>&1 &")
		pod.WaitContainer(t, "main", "restarted", func(s v1.ContainerStatus) bool { return s.RestartCount == count && s.Ready })
	}

	publish(t, node, "app", map[string]string{"k": "2"})
	pod.WaitOutputs(t, "main", testbed.Outputs{whole: "22"})
	pod.Expect(t, "main", testbed.Outputs{parts: "111"})
	restart(1)
	pod.Expect(t, "main", testbed.Outputs{parts: "222"})

	publish(t, node, "app", nil)
	pod.WaitOutputs(t, "main", testbed.Outputs{whole: ""})
	node.KillAgent(t)
	node.StartAgent(t)
	restart(2)
	pod.Expect(t, "main", testbed.Outputs{parts: "222"})

	publish(t, node, "app", map[string]string{"k": "3"})
	pod.WaitOutputs(t, "main", testbed.Outputs{whole: "33"})
	pod.Delete(t)
	waitForRemoval(t, node, pod)
}

// kubernetes#127602
func TestNoUpdateFailsAStart(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	publish(t, node, "busy", map[string]string{"k": "0"})
	maps := node.Cluster.Client.CoreV1().ConfigMaps(node.Cluster.Namespace(t))
	go func() {
		for i := 0; t.Context().Err() == nil; i++ {
			_, _ = maps.Update(t.Context(), &v1.ConfigMap{ObjectMeta: named("busy"), Data: map[string]string{"k": fmt.Sprint(i)}}, metav1.UpdateOptions{})
			time.Sleep(50 * time.Millisecond)
		}
	}()
	var jobs []*testbed.Pod
	for i := range 8 {
		spec := podWith(fmt.Sprint("job-", i), volumes{"config": configMap("busy")}, v1.VolumeMount{Name: "config", MountPath: "/k", SubPath: "k"})
		spec.Spec.RestartPolicy, spec.Spec.Containers[0].Command = v1.RestartPolicyNever, []string{"grep", "[0-9]", "/k"}
		jobs = append(jobs, node.CreatePod(t, spec))
	}
	for _, job := range jobs {
		end := job.WaitContainer(t, "main", "over", func(s v1.ContainerStatus) bool { return s.State.Terminated != nil }).State.Terminated
		check.Equal(t, "the end of "+job.Name, end.Reason+end.Message, "Completed")
	}
}

// kubernetes#116481
func TestFilesAreRefreshedDuringTheGracePeriod(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet stops refreshing when a pod is deleted")
	node, board := testbed.SharedNode(t), testbed.HostDir(t)
	publish(t, node, "app", map[string]string{"k": "1"})
	spec := podWith("leaving", volumes{"config": configMap("app"), "downward": downwardAPI(field("labels", "metadata.labels"))})
	spec.Spec.Containers[0].Command = []string{"sh", "-c", "trap 'touch /board/signalled' TERM; while :; do sleep 3600 & wait; done"}
	spec.Spec.TerminationGracePeriodSeconds = new(int64(600))
	testbed.MountHostDir(spec, "board", board)
	pod := node.CreatePod(t, spec)
	pod.WaitReady(t)
	pod.Delete(t)
	testbed.Eventually(t, "the signal", func(context.Context) error {
		_, err := os.Stat(filepath.Join(board, "signalled"))
		return err
	})

	pod.Update(t, func(pod *v1.Pod) { pod.Labels = map[string]string{"state": "draining"} })
	publish(t, node, "app", map[string]string{"k": "2"})
	pod.WaitOutputs(t, "main", testbed.Outputs{"cat /v/downward/labels": `state="draining"`, "cat /v/config/k": "2"})
}

// kubernetes#96342
func TestNoModeDependsOnTheUmask(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet's umask narrows the modes of what it creates")
	node, host := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Umask: 0o077}), testbed.HostDir(t)
	publish(t, node, "app", map[string]string{"k": "1"})
	pod := node.CreatePod(t, podWith("modes", volumes{
		"dir":     hostPath(host+"/new/dir", v1.HostPathDirectoryOrCreate),
		"file":    hostPath(host+"/file", v1.HostPathFileOrCreate),
		"scratch": emptyDir(""),
		"config":  configMap("app", v1.KeyToPath{Key: "k", Path: "d/k"}),
	},
		v1.VolumeMount{Name: "scratch", MountPath: "/sub/scratch", SubPath: "a/b"},
		v1.VolumeMount{Name: "config", MountPath: "/sub/config", SubPath: "d"}))
	pod.WaitReady(t)
	const modes = "stat -L -c %a "
	pod.Expect(t, "main", testbed.Outputs{
		modes + "/v/dir /v/file":                             "755 644",
		modes + "/v/scratch /v/scratch/a /sub/scratch":       "777 777 777",
		modes + "/v/config/..data /v/config/d /v/config/d/k": "755 755 644",
		modes + "/sub/config /sub/config/k":                  "755 644",
		modes + "/etc/hosts /dev/termination-log":            "644 666",
	})
}
