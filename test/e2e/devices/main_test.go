//go:build e2e

// Package devices tests device plugins. No test is parallel, because nodes share the plugins' directory.
package devices

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
	"github.com/nodekit/nodekit/test/zeroplugin"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// world is a test's own node.
type world struct {
	*testing.T
	node *testbed.Node
	// plugin is nil until startPlugin.
	plugin *zeroplugin.Plugin
}

func newWorld(t *testing.T, options testbed.NodeOptions) *world {
	return newWorldIn(t, testbed.SharedCluster(t), options)
}

func newWorldIn(t *testing.T, cluster *testbed.Cluster, options testbed.NodeOptions) *world {
	check.Must(t, os.RemoveAll(pluginapi.DevicePluginPath)) // The bed has a /var/lib of its own.
	return &world{T: t, node: cluster.AddNode(t, options)}
}

func (w *world) startPlugin(options zeroplugin.Options) {
	w.Helper()
	w.plugin = zeroplugin.Start(w, options)
	zeroplugin.WaitOffered(w, w.node, len(options.IDs), len(options.IDs))
}

func podWith(name string, devices int) *v1.Pod {
	return testbed.NewPod(name, zeroplugin.Ask(testbed.Idle("main"), devices))
}

// run creates a pod and waits until it is ready.
func (w *world) run(spec *v1.Pod) *testbed.Pod {
	w.Helper()
	pod := w.node.CreatePod(w, spec)
	pod.WaitReady(w)
	return pod
}

func (w *world) remove(pod *testbed.Pod) {
	w.Helper()
	pod.Delete(w)
	pod.WaitGone(w)
}

// devicesOf returns the device nodes that a container can read.
func (w *world) devicesOf(pod *testbed.Pod, container string) string {
	w.Helper()
	return strings.TrimSpace(pod.Exec(w, container, `cd /dev; echo $(for d in zero-* n0-*; do test -c $d && head -c1 $d >/dev/null && echo $d; done)`))
}

func (w *world) wantDevices(pod *testbed.Pod, want string) {
	w.Helper()
	check.Equal(w, "the devices of "+pod.Name, w.devicesOf(pod, "main"), want)
}

func (w *world) wantRefusal(spec *v1.Pod, words string) {
	w.Helper()
	status := w.node.CreatePod(w, spec).WaitPhase(w, v1.PodFailed).Status
	if status.Reason != "UnexpectedAdmissionError" || !strings.Contains(status.Message, words) {
		w.Errorf("%s has failed with %s: %s; want UnexpectedAdmissionError and %q", spec.Name, status.Reason, status.Message, words)
	}
}

// restartMain kills the main container, and waits for its successor.
func (w *world) restartMain(pod *testbed.Pod) {
	w.Helper()
	before := testbed.ContainerStatus(pod.Get(w), "main")
	w.node.Runtime.Ctr(w, "tasks", "kill", "--signal", "KILL", strings.TrimPrefix(before.ContainerID, "containerd://"))
	w.waitSuccessor(pod, before)
}

func (w *world) waitSuccessor(pod *testbed.Pod, before v1.ContainerStatus) {
	w.Helper()
	pod.WaitContainer(w, "main", "to run again", func(s v1.ContainerStatus) bool { return s.Ready && s.ContainerID != before.ContainerID })
}

func (w *world) waitCalls(count int) {
	w.Helper()
	testbed.Eventually(w, "the plugin to be called", func(context.Context) error {
		if calls := w.plugin.Calls(); len(calls) < count {
			return fmt.Errorf("it has had %q", calls)
		}
		return nil
	})
}

func (w *world) waitRegistered(count int) {
	w.Helper()
	zeroplugin.WaitRegistered(w, w.node, count)
	zeroplugin.WaitOffered(w, w.node, count, count)
}

// describe lists devices as "ID" or "ID@node", in order.
func describe(devices []*podresourcesapi.ContainerDevices) (described []string) {
	for _, d := range devices {
		for _, id := range d.DeviceIds {
			for _, node := range d.GetTopology().GetNodes() {
				id += fmt.Sprint("@", node.ID)
			}
			described = append(described, id)
		}
	}
	slices.Sort(described)
	return described
}
