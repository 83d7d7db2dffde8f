//go:build e2e

package devices

import (
	"os"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
	"github.com/nodekit/nodekit/test/zeroplugin"
)

var threeDevices = zeroplugin.Options{IDs: []string{"n0-a", "zero-b", "zero-c"}}

func startWithKubelet(t *testing.T, options zeroplugin.Options) *world {
	testbed.DiffersFromKubelet(t, "the test runs both agents itself")
	w := newWorld(t, testbed.NodeOptions{Stopped: true})
	w.node.StartKubelet(t)
	w.startPlugin(options)
	return w
}

func TestAgentsChangeUnderPodsWithDevices(t *testing.T) {
	w := startWithKubelet(t, threeDevices)
	first := w.run(podWith("first", 1))

	w.node.StopAgent(t)
	w.node.StartAgent(t)
	w.waitRegistered(3)
	second := w.run(podWith("second", 2))
	w.wantDevices(second, "zero-b n0-a")
	check.Equal(t, "restarts", testbed.ContainerStatus(first.Get(t), "main").RestartCount, 0)
	w.restartMain(first)
	w.wantDevices(first, "zero-c")
	if _, err := os.Stat(zeroplugin.Checkpoint + ".damaged"); err == nil {
		t.Error("the kubelet's checkpoint was taken for damaged")
	}

	w.node.StopAgent(t)
	w.node.StartKubelet(t)
	w.waitRegistered(3)
	w.wantRefusal(podWith("third", 1), string(zeroplugin.Resource))
	check.Equal(t, "restarts", testbed.ContainerStatus(second.WaitReady(t), "main").RestartCount, 0)
	w.restartMain(second)
	w.wantDevices(second, "zero-b n0-a")
	check.Equal(t, "the calls", w.plugin.Calls(), []string{"Allocate zero-c", "Allocate n0-a,zero-b"})
}

func (w *world) restartWithCheckpoint(damage func(string) string) {
	w.Helper()
	w.node.KillAgent(w)
	content, err := os.ReadFile(zeroplugin.Checkpoint)
	check.Must(w, err)
	testbed.WriteFile(w, zeroplugin.Checkpoint, damage(string(content)))
	w.node.StartAgent(w)
	w.waitRegistered(len(w.plugin.IDs))
}

func halve(content string) string { return content[:len(content)/2] }

func TestDamagedCheckpointIsRebuilt(t *testing.T) {
	w := startWithKubelet(t, threeDevices)
	kubelets := w.run(podWith("kubelets", 1))
	w.restartWithCheckpoint(func(content string) string { return strings.ReplaceAll(content, "zero-c", "zero-x") })
	own := w.run(podWith("own", 1))
	w.wantDevices(own, "zero-b")

	w.restartWithCheckpoint(halve)
	w.wantDevices(w.run(podWith("last", 1)), "n0-a")
	w.wantRefusal(podWith("one-too-many", 1), "0 are free")
	for pod, want := range map[*testbed.Pod]string{kubelets: "zero-c", own: "zero-b"} {
		w.restartMain(pod)
		w.wantDevices(pod, want)
	}
}

func TestDevicesThatCannotBeTracedAreHeldBack(t *testing.T) {
	options := threeDevices
	options.Amend = func(answer *pluginapi.ContainerAllocateResponse) { answer.Envs = nil }
	w := startWithKubelet(t, options)
	unknown := w.run(podWith("unknown", 1))
	w.restartWithCheckpoint(halve)
	// By now the checkpoint is whole again, and must not hide the doubt.
	w.restartWithCheckpoint(func(content string) string { return content })

	next := w.node.CreatePod(t, podWith("next", 1))
	next.WaitWarning(t, "container main of pod "+unknown.Namespace+"/unknown")
	w.remove(unknown)
	next.WaitReady(t)
	w.wantDevices(next, "zero-c")
}

func TestPodWaitsForItsPluginAfterReboot(t *testing.T) {
	testbed.DiffersFromKubelet(t, "the kubelet fails such a pod for good")
	w := newWorld(t, testbed.NodeOptions{})
	w.startPlugin(threeDevices)
	spec := podWith("user", 1)
	spec.Spec.InitContainers = []v1.Container{zeroplugin.Ask(testbed.Shell("setup", "test -c /dev/$ZERO_DEVICES"), 1)}
	kept, moved := w.run(spec), w.run(podWith("moved", 1))
	before := []v1.ContainerStatus{testbed.ContainerStatus(kept.Get(t), "main"), testbed.ContainerStatus(moved.Get(t), "main")}

	w.plugin.Stop()
	w.node.Reboot(t)
	w.node.StartAgent(t)
	late := w.node.CreatePod(t, podWith("late", 1))
	for _, pod := range []*testbed.Pod{kept, moved, late} {
		pod.WaitWarning(t, "waiting for the device plugin")
	}
	w.startPlugin(zeroplugin.Options{IDs: []string{"zero-c", "zero-y", "zero-z"}})
	w.waitSuccessor(kept, before[0])
	w.waitSuccessor(moved, before[1])
	late.WaitReady(t)
	w.wantDevices(kept, "zero-c")
	if both := w.devicesOf(moved, "main") + " " + w.devicesOf(late, "main"); both != "zero-y zero-z" && both != "zero-z zero-y" {
		t.Errorf("the other pods have %s", both)
	}
}
