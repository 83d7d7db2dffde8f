//go:build e2e

package server

import (
	"context"
	"errors"
	"path/filepath"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
)

func TestLogIsRotatedWhateverTheAPIServerKnows(t *testing.T) {
	t.Parallel()
	cluster := testbed.NewCluster(t, testbed.ClusterOptions{})
	node := cluster.AddNode(t, testbed.NodeOptions{Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.ContainerLogMaxSize, c.ContainerLogMaxFiles = "1Ki", new(int32(100))
		c.ContainerLogMonitorInterval = &metav1.Duration{Duration: 3 * time.Second}
	}})
	main := testbed.Shell("main", "while sleep 0.5; do seq 300; done")
	main.Lifecycle = &v1.Lifecycle{PostStart: &v1.LifecycleHandler{Exec: &v1.ExecAction{Command: []string{"sleep", "3600"}}}}
	node.CreatePod(t, testbed.NewPod("chatty", main))
	waitForRotation := func(when string) {
		t.Helper()
		rotated := func() int {
			paths, _ := filepath.Glob(filepath.Join(node.PodLogsDir, "*/main/0.log.*"))
			return len(paths)
		}
		before := rotated()
		testbed.Eventually(t, "rotations "+when, func(context.Context) error {
			if rotated() < before+2 {
				return errors.New("there were too few")
			}
			return nil
		})
	}
	waitForRotation("during the postStart handler")

	cluster.StopAPIServer(t)
	node.KillAgent(t)
	node.StartAgent(t)
	waitForRotation("by an agent that has never seen the pod's spec")
}
