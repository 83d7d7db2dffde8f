//go:build e2e

package dra

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// Offline recovery is turned on under the running pod, whose claim the agent then has no other cause to read.
func TestClaimIsPreparedAgainWithoutTheAPIServer(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet has no offline recovery")
	var link testbed.Link
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Proxy: link.Proxy})
	d := startDriver(t, node, pluginConfig{Name: "offline.test"})
	pod, claim := runWithClaim(t, d, "user", "gadget-0")
	pod.WaitReady(t)

	node.StopAgent(t)
	node.Flags = append(node.Flags, "--offline-recovery")
	node.StartAgent(t)
	testbed.Eventually(t, "the claim to be saved", func(context.Context) error {
		saved, err := os.ReadFile(filepath.Join(node.RootDir, "nodekit/offline", string(pod.UID)+".json"))
		if err == nil && !strings.Contains(string(saved), "gadget-0") {
			err = errors.New("the pod's file lacks it")
		}
		return err
	})

	link.Cut()
	d.end(syscall.SIGKILL)
	node.Reboot(t)
	check.Must(t, os.Remove(d.specPath(claim)))
	node.StartAgent(t)
	d.start(t)
	testbed.Eventually(t, "the container to run again", func(context.Context) error {
		runs := func(c *runtimeapi.Container) bool { return c.State == runtimeapi.ContainerState_CONTAINER_RUNNING }
		if !slices.ContainsFunc(node.Runtime.Containers(t, pod.UID), runs) {
			return errors.New("it does not")
		}
		return nil
	})
	link.Mend()
	pod.WaitContainer(t, "main", "restarted once", func(s v1.ContainerStatus) bool { return s.RestartCount == 1 && s.State.Running != nil })
	equal(t, "devices after the reboot", devicesIn(t, pod, "main"), []string{"gadget-0"})
}
