//go:build e2e

package server

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	tracingapi "k8s.io/component-base/tracing/api/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/otlptest"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func traceTo(endpoint string, rate int32) func(*kubeletconfig.KubeletConfiguration) {
	return func(c *kubeletconfig.KubeletConfiguration) {
		c.Tracing = &tracingapi.TracingConfiguration{Endpoint: &endpoint, SamplingRatePerMillion: &rate}
	}
}

// awaitLineage waits for a span of a service whose first ancestor is as wanted, and
// returns the spans from that one down.
func awaitLineage(t *testing.T, collector *otlptest.Collector, service, name string, isRoot func(otlptest.Span) bool) (lineage []otlptest.Span) {
	t.Helper()
	testbed.Eventually(t, "the span "+name+" of "+service, func(context.Context) error {
		var roots []string
		for _, span := range collector.Spans() {
			if span.Resource["service.name"] != service || span.Name != name {
				continue
			}
			if lineage = collector.Lineage(span); isRoot(lineage[0]) {
				return nil
			}
			roots = append(roots, lineage[0].Name)
		}
		return fmt.Errorf("there are such spans only under %q", roots)
	})
	return lineage
}

func TestTracesReachTheRuntime(t *testing.T) {
	t.Parallel()
	const (
		secret            = "hunter2-hunter2"
		traceID, parentID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
	)
	listener := testbed.Listen(t)
	collector := otlptest.Start(t, listener)
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{
		Containerd: testbed.Containerd2, Stopped: true, Config: traceTo(listener.Addr().String(), 1_000_000),
	})
	node.Runtime.Stop(t)
	node.Runtime.Env = []string{"OTEL_EXPORTER_OTLP_PROTOCOL=grpc", "OTEL_EXPORTER_OTLP_ENDPOINT=http://" + listener.Addr().String()}
	node.Runtime.Start(t)
	node.StartAgent(t)
	node.WaitReady(t)

	spec := testbed.NewPod("traced", testbed.Idle("main"))
	spec.Spec.Containers[0].Env = []v1.EnvVar{{Name: "PASSWORD", Value: secret}}
	pod := node.CreatePod(t, spec)
	pod.WaitReady(t)
	isPods := func(root otlptest.Span) bool {
		return root.Name == "syncPod" && root.Attributes["k8s.pod.uid"] == string(pod.UID)
	}
	// containerd's own spans show that it was given a parent.
	start := awaitLineage(t, collector, "containerd", "runtime.v1.RuntimeService/StartContainer", isPods)
	call := start[len(start)-2]
	check.Equal(t, "the caller", []string{call.Name, call.Resource["service.name"], call.Resource["host.name"]},
		[]string{"runtime.v1.RuntimeService/StartContainer", "kubelet", node.Name})
	awaitLineage(t, collector, "containerd", "runtime.v1.RuntimeService/RunPodSandbox", isPods)
	if !testbed.IsKubelet() { // which has no steps or hooks
		check.Equal(t, "the step", start[1].Name, "StartContainer")
		awaitLineage(t, collector, "kubelet", "allocation/AdmitPod", isPods)
	}

	testbed.DiffersFromKubelet(t, "the kubelet does not trace a command for a caller whose span is sampled")
	// With a rate of zero, only a sampled parent makes a trace.
	node.StopAgent(t)
	node.Configure(t, traceTo(listener.Addr().String(), 0))
	node.StartAgent(t)
	testbed.Eventually(t, "a command to run", func(context.Context) error {
		route := fmt.Sprintf("POST /run/%s/%s/main?cmd=echo+%s", pod.Namespace, pod.Name, secret)
		if code, answer := ask(t, node, route, http.Header{"Traceparent": {"00-" + traceID + "-" + parentID + "-01"}}); code != http.StatusOK {
			return fmt.Errorf("%d: %s", code, answer)
		}
		return nil
	})
	awaitLineage(t, collector, "containerd", "runtime.v1.RuntimeService/ExecSync", func(root otlptest.Span) bool {
		return root.TraceID == traceID && root.ParentID == parentID && strings.HasPrefix(root.Name, "/run/")
	})
	// Streams pass through the request's span.
	check.Equal(t, "the output of an exec", pod.Exec(t, "main", "echo hello"), "hello\n")

	leaks := func(span otlptest.Span) bool {
		return span.Resource["service.name"] == "kubelet" && strings.Contains(span.Text, secret)
	}
	check.Equal(t, "a secret is in a span", slices.ContainsFunc(collector.Spans(), leaks), false)
}

func TestSilentCollectorHoldsUpNothing(t *testing.T) {
	t.Parallel()
	silent := testbed.Listen(t) // It takes connections, and never answers.
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Config: traceTo(silent.Addr().String(), 1_000_000)})
	pod := node.CreatePod(t, testbed.NewPod("traced", testbed.Idle("main")))
	pod.WaitReady(t)
	pod.Delete(t)
	pod.WaitGone(t)
	node.StopAgent(t)
	check.Equal(t, "a part was left behind", strings.Contains(node.AgentLog(t), "did not stop"), false)
}
