//go:build e2e

package users

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
	"github.com/nodekit/nodekit/test/users/program"
)

func TestEmbeddedAgent(t *testing.T) {
	t.Parallel()
	const binary = "/run/embedded"
	program.Output(t, "go", "build", "-o", binary, "../../examples/embedded")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true})
	kubeconfig := node.Flags[slices.IndexFunc(node.Flags, func(flag string) bool { return strings.HasPrefix(flag, "--kubeconfig=") })]
	node.Flags = []string{
		kubeconfig, "-name=" + node.Name, "-dir=" + node.RootDir, "-listen=" + node.IP + ":8080",
		"-runtime=" + node.Runtime.Endpoint, "-cgroup-root=" + node.Runtime.CgroupRoot,
	}
	node.StartAgentBinary(t, binary)
	check.Equal(t, "the program's label", node.WaitReady(t).Labels["example.com/distribution"], "embedded")

	// The program has the default thresholds, which the host's disk may be past.
	spec := testbed.NewPod("web", testbed.WebServer("main"))
	spec.Spec.PriorityClassName = "system-node-critical"
	pod := node.CreatePod(t, spec)
	pod.WaitReady(t)
	testbed.Eventually(t, "the program's own server to list the pod", func(context.Context) error {
		response, err := http.Get("http://" + node.IP + ":8080/")
		if err != nil {
			return err
		}
		defer response.Body.Close()
		list, err := io.ReadAll(response.Body)
		if err == nil && string(list) != pod.String()+" Running\n" {
			return fmt.Errorf("it lists %q", list)
		}
		return err
	})
	node.StopAgent(t)
}
