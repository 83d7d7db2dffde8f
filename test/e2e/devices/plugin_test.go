//go:build e2e

package devices

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
	"github.com/nodekit/nodekit/test/zeroplugin"
)

func TestGenericDevicePlugin(t *testing.T) {
	const name = "nodekit.test/noise"
	w := newWorld(t, testbed.NodeOptions{})
	w.node.StartDaemon(t, "generic-device-plugin", testbed.Program(t, "generic-device-plugin"), "--domain=nodekit.test", "--listen=127.0.0.1:0",
		`--device={"name": "noise", "groups": [{"count": 2, "paths": [{"path": "/dev/zero", "mountPath": "/dev/zero-noise"}]}]}`)
	w.node.Wait(t, "with the plugin's devices", func(n *v1.Node) bool { return n.Status.Allocatable.Name(name, "").Value() == 2 })
	asking := func(pod string) *v1.Pod {
		return testbed.NewPod(pod, testbed.Sized(testbed.Idle("main"), "", name+"=1"))
	}
	first := w.run(asking("first"))
	check.Equal(t, "what the device gives", first.Exec(t, "main", "head -c3 /dev/zero-noise | od -An -tx1 | tr -d ' \n'"), "000000")

	t.Log("it registers with the next agent, which knows what is taken")
	w.node.StopAgent(t)
	w.node.StartAgent(t)
	zeroplugin.WaitRegistered(t, w.node, 2)
	w.node.Wait(t, "with the plugin's devices", func(n *v1.Node) bool { return n.Status.Allocatable.Name(name, "").Value() == 2 })
	w.wantDevices(w.run(asking("second")), "zero-noise")
	w.wantRefusal(asking("third"), name)
}

func TestWholeAnswerAtEveryStart(t *testing.T) {
	w := newWorld(t, testbed.NodeOptions{})
	dir := testbed.HostDir(t)
	testbed.WriteFile(t, filepath.Join(dir, "library"), "driver")
	testbed.WriteFile(t, filepath.Join(w.node.Runtime.CDIDir, "zero.json"),
		`{"cdiVersion": "0.5.0", "kind": "nodekit.test/zero", "devices": [{"name": "all", "containerEdits": {"env": ["FROM_CDI=yes"]}}]}`)
	w.startPlugin(zeroplugin.Options{IDs: []string{"zero-a", "zero-b", "zero-c"}, PreStart: true, Amend: func(answer *pluginapi.ContainerAllocateResponse) {
		answer.Envs["OWN"] = "the plugin's"
		answer.Mounts = []*pluginapi.Mount{{HostPath: dir, ContainerPath: "/driver", ReadOnly: true}}
		answer.Annotations = map[string]string{"nodekit.test/mode": "fast"}
		answer.CdiDevices = []*pluginapi.CDIDevice{{Name: "nodekit.test/zero=all"}}
	}})
	spec := podWith("user", 2)
	spec.Spec.Containers[0].Env = []v1.EnvVar{{Name: "OWN", Value: "the pod's"}}
	pod := w.run(spec)
	hasAll := func() {
		t.Helper()
		w.wantDevices(pod, "zero-b zero-c")
		got := pod.Exec(t, "main", `echo -n $ZERO_DEVICES $OWN $FROM_CDI $(cat /driver/library) $(touch /driver/new 2>/dev/null || echo read-only)`)
		check.Equal(t, "what the container has", got, "zero-b,zero-c the pod's yes driver read-only")
		for _, c := range w.node.Runtime.Containers(t, pod.UID) {
			check.Equal(t, "the annotation", c.Annotations["nodekit.test/mode"], "fast")
		}
	}
	hasAll()
	w.restartMain(pod)
	hasAll()
	check.Equal(t, "the calls", w.plugin.Calls(), []string{"Allocate zero-b,zero-c", "PreStartContainer zero-b,zero-c", "PreStartContainer zero-b,zero-c"})
}

func TestInitContainersLendTheirDevices(t *testing.T) {
	w := newWorld(t, testbed.NodeOptions{})
	w.startPlugin(zeroplugin.Options{IDs: []string{"n0-a", "n0-b", "n0-c", "zero-d"}, RegistryOf: w.node})
	spec := testbed.NewPod("lender", zeroplugin.Ask(testbed.Idle("main"), 2))
	spec.Spec.InitContainers = []v1.Container{zeroplugin.Ask(testbed.Sidecar(testbed.Idle("sidecar")), 1), zeroplugin.Ask(testbed.Shell("setup", "test -c /dev/n0-c"), 1)}
	pod := w.run(spec)
	check.Equal(t, "the sidecar's devices", w.devicesOf(pod, "sidecar"), "zero-d")
	w.wantDevices(pod, "n0-b n0-c")
	w.wantDevices(w.run(podWith("last", 1)), "n0-a")

	client := w.node.PodResources(t)
	held, err := client.Get(t.Context(), &podresourcesapi.GetPodResourcesRequest{PodNamespace: pod.Namespace, PodName: pod.Name})
	check.Must(t, err)
	var listed []string
	for _, c := range held.PodResources.Containers {
		listed = append(listed, c.Name+" "+strings.Join(describe(c.Devices), " "))
	}
	check.Equal(t, "the pod's resources", listed, []string{"sidecar zero-d", "main n0-b@0 n0-c@0"})
	offered, err := client.GetAllocatableResources(t.Context(), &podresourcesapi.AllocatableResourcesRequest{})
	check.Must(t, err)
	check.Equal(t, "the node's resources", describe(offered.Devices), []string{"n0-a@0", "n0-b@0", "n0-c@0", "zero-d"})
}

func TestHealth(t *testing.T) {
	// The API server drops a device's health from a status unless it has the gate.
	cluster := testbed.NewCluster(t, testbed.ClusterOptions{APIServerFlags: []string{"--feature-gates=ResourceHealthStatus=true"}})
	w := newWorldIn(t, cluster, testbed.NodeOptions{Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.FeatureGates = map[string]bool{"ResourceHealthStatus": true}
	}})
	w.startPlugin(zeroplugin.Options{IDs: []string{"zero-a", "zero-b", "zero-c"}})
	pod := w.run(podWith("user", 1))
	waitHealth := func(want v1.ResourceHealthStatus) {
		t.Helper()
		pod.WaitContainer(t, "main", "to show "+string(want), func(s v1.ContainerStatus) bool {
			all := s.AllocatedResourcesStatus
			return len(all) == 1 && all[0].Name == zeroplugin.Resource && slices.Equal(all[0].Resources, []v1.ResourceHealth{{ResourceID: "zero-c", Health: want}})
		})
	}
	waitHealth(v1.ResourceHealthStatusHealthy)

	w.plugin.SetUnhealthy("zero-b", "zero-c")
	zeroplugin.WaitOffered(t, w.node, 3, 1)
	waitHealth(v1.ResourceHealthStatusUnhealthy)
	w.wantRefusal(podWith("greedy", 2), string(zeroplugin.Resource))
	w.wantDevices(w.run(podWith("modest", 1)), "zero-a")

	w.plugin.Stop()
	zeroplugin.WaitOffered(t, w.node, 3, 0)
	w.wantDevices(pod, "zero-c")
	check.Equal(t, "restarts", testbed.ContainerStatus(pod.Get(t), "main").RestartCount, 0)
}

func TestFailedAllocation(t *testing.T) {
	w := newWorld(t, testbed.NodeOptions{})
	w.startPlugin(zeroplugin.Options{IDs: []string{"zero-a", "zero-b"}})
	w.plugin.Intercept(func(context.Context, string, []string) error { return errors.New("the firmware is too old") })
	w.wantRefusal(podWith("rejected", 2), "the firmware is too old")

	testbed.DiffersFromKubelet(t, "a hung Allocate stops the kubelet from starting any pod")
	proceed := make(chan struct{})
	w.plugin.Intercept(func(ctx context.Context, _ string, ids []string) error {
		if ids[0] == "zero-b" {
			select {
			case <-proceed:
			case <-ctx.Done():
			}
		}
		return nil
	})
	stuck := w.node.CreatePod(t, podWith("stuck", 1))
	w.waitCalls(2)
	w.wantDevices(w.run(podWith("next", 1)), "zero-a")
	check.Equal(t, "the stuck pod's sandboxes", len(w.node.Runtime.Sandboxes(t, stuck.UID)), 0)
	close(proceed)
	stuck.WaitReady(t)
	w.wantDevices(stuck, "zero-b")
}
