//go:build e2e

package env

import (
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// kubernetes#139132
func TestVariableIsNeverSilentlyChanged(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet's error does not name the variable")
	node := testbed.SharedNode(t)
	testbed.Create(t, node.Cluster.Client.CoreV1().Secrets(node.Cluster.Namespace(t)),
		&v1.Secret{ObjectMeta: named("binary"), Data: map[string][]byte{"invalid": []byte("a\xff\xfez"), "nul": []byte("a\x00z")}})
	for _, key := range []string{"invalid", "nul"} {
		main := testbed.Idle("main")
		main.Env = []v1.EnvVar{{Name: "PASSWORD", ValueFrom: fromSecret("binary", key, false)}}
		status := node.CreatePod(t, testbed.NewPod(key, main)).WaitContainer(t, "main", "run or refused", func(s v1.ContainerStatus) bool {
			return s.ContainerID != "" || s.State.Waiting != nil && s.State.Waiting.Message != ""
		})
		if status.ContainerID != "" {
			t.Fatalf("a container was made with the value %q", key)
		}
		check.Contains(t, "the message", status.State.Waiting.Message, "PASSWORD")
	}
}
