//go:build e2e

// Package server tests what a node serves: kubectl's logs and streams, health, usage figures, and
// the checks and certificates in front of them.
package server

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func failsWith(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got error %v, want one with %q", err, want)
	}
}

func onEachRuntime(t *testing.T, test func(*testing.T, testbed.Containerd)) {
	t.Parallel()
	for _, version := range []testbed.Containerd{testbed.Containerd2, testbed.Containerd16} {
		t.Run("containerd "+string(version), func(t *testing.T) {
			t.Parallel()
			test(t, version)
		})
	}
}

// tool returns a command for one of the programs in .tools. It is killed when the test ends.
func tool(t *testing.T, name string, args ...string) *exec.Cmd {
	t.Helper()
	path, err := filepath.Abs(filepath.Join("../../../.tools/bin", name))
	check.Must(t, err)
	if _, err := os.Stat(path); err != nil {
		t.Fatalf("run 'make tools': %v", err)
	}
	cmd := exec.CommandContext(t.Context(), path, args...)
	t.Cleanup(func() { _ = cmd.Wait() }) // It may have been waited for, or killed.
	return cmd
}

// kubectl is for what Cluster.Kubectl can't do: choose the protocol, and read output as it comes.
func kubectl(t *testing.T, pod *testbed.Pod, cluster *testbed.Cluster, webSocket bool, args ...string) *exec.Cmd {
	t.Helper()
	dir := t.TempDir()
	cmd := tool(t, "kubectl", append([]string{"--namespace=" + pod.Namespace}, args...)...)
	cmd.Env = []string{
		"KUBECONFIG=" + cluster.Kubeconfig, "KUBECACHEDIR=" + dir, "KUBERC=off", "PATH=" + os.Getenv("PATH"),
		fmt.Sprint("KUBECTL_REMOTE_COMMAND_WEBSOCKETS=", webSocket), fmt.Sprint("KUBECTL_PORT_FORWARD_WEBSOCKETS=", webSocket),
	}
	return cmd
}

func send(client *http.Client, request *http.Request) (code int, body string, err error) {
	response, err := client.Do(request)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	content, err := io.ReadAll(response.Body)
	return response.StatusCode, string(content), err
}

// get returns the body of a successful response.
func get(ctx context.Context, client *http.Client, url string) (string, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return "", err
	}
	code, body, err := send(client, request)
	if err == nil && code != http.StatusOK {
		err = fmt.Errorf("%s answered %d: %s", url, code, body)
	}
	return body, err
}

func admin(t *testing.T, node *testbed.Node) *http.Client {
	t.Helper()
	return node.HTTPClient(t, "admin", "system:masters")
}
