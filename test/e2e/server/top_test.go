//go:build e2e

package server

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// metricsAPI sends the API server to a metrics-server at the given IP address and port.
const metricsAPI = `
apiVersion: v1
kind: Service
metadata: {name: metrics-server}
spec: {ports: [{name: https, port: 443}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: metrics-server, labels: {kubernetes.io/service-name: metrics-server}}
addressType: IPv4
endpoints: [{addresses: [%[1]s], conditions: {ready: true}}]
ports: [{name: https, port: %[2]s}]
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1beta1.metrics.k8s.io}
spec:
  group: metrics.k8s.io
  version: v1beta1
  service: {namespace: %[3]s, name: metrics-server}
  insecureSkipTLSVerify: true
  groupPriorityMinimum: 100
  versionPriority: 100
`

func startMetricsServer(t *testing.T, cluster *testbed.Cluster) {
	t.Helper()
	listener := testbed.Listen(t)
	ip, port, err := net.SplitHostPort(listener.Addr().String())
	check.Must(t, err)
	check.Must(t, listener.Close())
	dir := t.TempDir()
	check.Must(t, os.WriteFile(filepath.Join(dir, "ca.crt"), cluster.Config.CAData, 0o600))

	var log bytes.Buffer
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("metrics-server:\n%s", log.Bytes()[max(log.Len()-4000, 0):])
		}
	})
	cmd := tool(t, "metrics-server", "--bind-address="+ip, "--secure-port="+port, "--cert-dir="+dir, "--metric-resolution=10s", "--kubelet-request-timeout=9s",
		"--kubeconfig="+cluster.Kubeconfig, "--authentication-kubeconfig="+cluster.Kubeconfig, "--authorization-kubeconfig="+cluster.Kubeconfig,
		"--kubelet-certificate-authority="+filepath.Join(dir, "ca.crt"), "--kubelet-preferred-address-types=InternalIP")
	cmd.Stderr = &log
	check.Must(t, cmd.Start())
	_, err = cluster.TryKubectl(t, fmt.Sprintf(metricsAPI, ip, port, cluster.Namespace(t)), "create", "--validate=false", "--filename=-")
	check.Must(t, err)
}

func TestKubectlTop(t *testing.T) {
	t.Parallel()
	cluster := testbed.NewCluster(t, testbed.ClusterOptions{})
	node := cluster.AddNode(t, testbed.NodeOptions{})
	node.CreatePod(t, busyPod()).WaitReady(t)
	startMetricsServer(t, cluster)

	testbed.Eventually(t, "metrics-server to have the pod", func(ctx context.Context) error {
		return cluster.Client.CoreV1().RESTClient().Get().AbsPath("/apis/metrics.k8s.io/v1beta1/namespaces", cluster.Namespace(t), "pods/usage").Do(ctx).Error()
	})
	top := func(format string, verify func(millicores, mebibytes int) bool, args ...string) {
		t.Helper()
		testbed.Eventually(t, fmt.Sprint("kubectl top ", args), func(context.Context) error {
			output, err := cluster.TryKubectl(t, "", append([]string{"top"}, args...)...)
			for line := range strings.Lines(output) {
				var millicores, mebibytes int
				line = strings.Join(slices.DeleteFunc(strings.Fields(line), func(word string) bool { return strings.HasSuffix(word, "%") }), " ")
				if _, err := fmt.Sscanf(line, format, &millicores, &mebibytes); err == nil && verify(millicores, mebibytes) {
					return nil
				}
			}
			return errors.Join(fmt.Errorf("it shows %q", output), err)
		})
	}
	top("usage busy %dm %dMi", func(cpu, memory int) bool { return cpu >= 5 && cpu <= 30 && memory >= 20 && memory <= 64 }, "pod", "--containers")
	top(node.Name+" %dm %dMi", func(cpu, memory int) bool { return cpu >= 5 && memory >= 20 }, "node")
}
