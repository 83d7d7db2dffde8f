//go:build e2e

// Package powercut kills the guest, so it has one of its own.
package powercut

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestMain(m *testing.M) { testbed.MainWithPowerCut(m) }

const namespace = metav1.NamespaceDefault

// marksDir has a file for each pod, with a line for each run. It is the host's, so no line is lost.
func marksDir(node *testbed.Node) string { return filepath.Dir(node.AgentLogFile) }

func marks(node *testbed.Node, pod string) []string {
	content, _ := os.ReadFile(filepath.Join(marksDir(node), pod+".runs"))
	return strings.Fields(string(content))
}

func newPod(node *testbed.Node, name, then string, policy v1.RestartPolicy) *v1.Pod {
	const token = "/var/run/secrets/kubernetes.io/serviceaccount/token"
	main := testbed.Shell("main", fmt.Sprintf("test -s %s && echo $password >>/marks/%s.runs; %s", token, name, then))
	main.EnvFrom = []v1.EnvFromSource{{SecretRef: &v1.SecretEnvSource{LocalObjectReference: v1.LocalObjectReference{Name: "login"}}}}
	pod := testbed.NewPod(name, main)
	pod.Namespace, pod.Spec.RestartPolicy, pod.Spec.HostNetwork = namespace, policy, true // CNI is slow here.
	testbed.MountHostDir(pod, "marks", marksDir(node))
	return pod
}

func TestPodsComeBackWithoutTheAPIServer(t *testing.T) {
	testbed.DiffersFromKubelet(t, "the kubelet has no offline recovery")
	var link testbed.Link
	cluster := testbed.SharedCluster(t)
	node := cluster.AddNode(t, testbed.NodeOptions{Stopped: true, Proxy: link.Proxy, Flags: []string{"--offline-recovery"}})

	if !testbed.AfterPowerCut() {
		syscall.Sync() // The images are on the disk. From here on, only the programs' own syncs count.
		node.StartAgent(t)
		login := &v1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "login"}, StringData: map[string]string{"password": "sesame"}}
		testbed.Create(t, cluster.Client.CoreV1().Secrets(namespace), login)
		job := node.CreatePod(t, newPod(node, "job", "true", v1.RestartPolicyOnFailure))
		node.CreatePod(t, newPod(node, "web", testbed.IdleScript, v1.RestartPolicyAlways)).WaitReady(t)
		job.WaitPhase(t, v1.PodSucceeded)
		waitForRuns(t, node, "web", 1)
		testbed.CutPower(t)
	}

	link.Cut()
	node.StartAgent(t)
	waitForRuns(t, node, "web", 2)
	link.Mend()
	web := cluster.FollowPod(t, namespace, "web")
	web.WaitContainer(t, "main", "restarted and ready", func(s v1.ContainerStatus) bool { return s.RestartCount == 1 && s.Ready })
	check.Equal(t, "the runs of web", marks(node, "web"), []string{"sesame", "sesame"})
	check.Equal(t, "the runs of the job", marks(node, "job"), []string{"sesame"})
}

func waitForRuns(t *testing.T, node *testbed.Node, pod string, count int) {
	t.Helper()
	testbed.Eventually(t, fmt.Sprintf("run %d of %s", count, pod), func(context.Context) error {
		if runs := marks(node, pod); len(runs) < count {
			return fmt.Errorf("it has had %q", runs)
		}
		return node.AgentErr()
	})
}
