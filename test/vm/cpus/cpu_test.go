//go:build e2e

package cpus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// The guest's cores are {0,1} and {2,3} in one socket, and {4,5} and {6,7} in the other.
// A socket is also a NUMA node and an L3 group.

func askingForCPUs(c v1.Container, cpus string) v1.Container {
	return testbed.Sized(c, "", "memory=64Mi,cpu="+cpus)
}

func podWithCPUs(name, cpus string) *v1.Pod {
	return testbed.NewPod(name, askingForCPUs(testbed.Idle("main"), cpus))
}

// onCPUs is what the kernel shows of a container that is confined to cpus.
func onCPUs(cpus, quota string) map[string]string {
	return map[string]string{"cpuset.cpus": cpus, "cpuset.cpus.effective": cpus, "cpu.max": quota + " 100000"}
}

// mainCgroup belongs to one instance of a container, so a restart fails any later look at it.
func mainCgroup(t *testing.T, node *testbed.Node, pod *testbed.Pod) testbed.Cgroup {
	t.Helper()
	return node.ContainerCgroup(pod.WaitReady(t), "main")
}

func TestStaticCPUPolicy(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Systemd: true, Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.CPUManagerPolicy, c.KubeReserved = "static", map[string]string{"cpu": "500m"}
	}})
	spec := testbed.NewPod("packed", askingForCPUs(testbed.Idle("main"), "2"), askingForCPUs(testbed.Idle("fraction"), "500m"))
	spec.Spec.InitContainers = []v1.Container{askingForCPUs(testbed.Shell("setup", "true"), "1")}
	packed := node.CreatePod(t, spec).WaitReady(t)
	sharer := node.ContainerCgroup(packed, "fraction")
	node.ContainerCgroup(packed, "main").Check(t, onCPUs("2-3", "max"))
	node.PodCgroup(packed).Check(t, map[string]string{"cpu.max": "max 100000"})

	whole := node.CreatePod(t, podWithCPUs("socket", "4"))
	mainCgroup(t, node, whole).Check(t, onCPUs("4-7", "max"))

	checkMachineMetrics(t, node)

	testbed.DiffersFromKubelet(t, "the kubelet holds a third CPU for the init container, and moves sharers late")
	sharer.Check(t, onCPUs("0-1", "50000"))
	whole.Delete(t)
	sharer.Wait(t, onCPUs("0-1,4-7", "50000"))

	testbed.ReloadSystemd(t)
	sharer.Check(t, onCPUs("0-1,4-7", "50000"))
	node.ContainerCgroup(packed, "main").Check(t, onCPUs("2-3", "max"))
}

func checkMachineMetrics(t *testing.T, node *testbed.Node) {
	t.Helper()
	response, err := node.HTTPClient(t, "admin", "system:masters").Get(node.URL() + "/metrics/cadvisor")
	check.Must(t, err)
	defer response.Body.Close()
	scrape, err := io.ReadAll(response.Body)
	check.Must(t, err)
	got := map[string]string{}
	for _, series := range regexp.MustCompile(`(?m)^machine_cpu_(\w+)\S* (\d+)`).FindAllStringSubmatch(string(scrape), -1) {
		got[series[1]] = series[2]
	}
	check.Equal(t, "the machine's CPUs", got, map[string]string{"cores": "8", "physical_cores": "4", "sockets": "2"})
}

func TestCPUPolicyOptions(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
	sharer := mainCgroup(t, node, node.CreatePod(t, testbed.NewPod("sharer", testbed.Idle("main"))))
	// Without its option, each case would end otherwise.
	for _, c := range []struct{ options, reserved, cpus, own, shared string }{
		{"full-pcpus-only strict-cpu-reservation", "0", "3", "", "1-7"},
		{"distribute-cpus-across-numa", "0", "6", "1-6", "0,7"},
		{"distribute-cpus-across-cores", "0", "2", "1-2", "0,3-7"},
		{"prefer-align-cpus-by-uncorecache", "0-1", "3", "4-6", "0-3,7"},
		{"align-by-socket", "0-1", "3", "4-6", "0-3,7"},
	} {
		t.Log(c.options)
		node.StopAgent(t)
		if testbed.IsKubelet() {
			_ = os.Remove(filepath.Join(node.RootDir, "cpu_manager_state"))
		}
		if c.options == "align-by-socket" {
			testbed.DiffersFromKubelet(t, "the kubelet's align-by-socket needs a topology manager policy")
		}
		node.Configure(t, func(config *kubeletconfig.KubeletConfiguration) {
			config.CPUManagerPolicy, config.ReservedSystemCPUs = "static", c.reserved
			config.FeatureGates = map[string]bool{"CPUManagerPolicyAlphaOptions": true}
			config.CPUManagerPolicyOptions = map[string]string{}
			for option := range strings.FieldsSeq(c.options) {
				config.CPUManagerPolicyOptions[option] = "true"
			}
		})
		node.StartAgent(t)
		pod := node.CreatePod(t, podWithCPUs(strings.Fields(c.options)[0], c.cpus))
		if c.own != "" {
			mainCgroup(t, node, pod).Check(t, onCPUs(c.own, "max"))
		} else if status := pod.WaitPhase(t, v1.PodFailed).Status; status.Reason != "SMTAlignmentError" {
			t.Errorf("half a core was refused with %s: %s", status.Reason, status.Message)
		}
		sharer.Wait(t, onCPUs(c.shared, "max"))
		pod.Delete(t)
		pod.WaitGone(t)
	}
}

func setCPUsOnline(t *testing.T, online string, cpus ...int) {
	t.Helper()
	var errs []error
	for _, cpu := range cpus {
		errs = append(errs, os.WriteFile(fmt.Sprintf("/sys/devices/system/cpu/cpu%d/online", cpu), []byte(online), 0))
	}
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// waitSavedCPUs waits until the state file gives the pod's containers just these CPUs.
func waitSavedCPUs(t *testing.T, node *testbed.Node, pod *testbed.Pod, want map[string]string) {
	t.Helper()
	testbed.Eventually(t, "the assignments to be saved", func(context.Context) error {
		content, err := os.ReadFile(filepath.Join(node.RootDir, "cpu_manager_state"))
		if err != nil {
			return err
		}
		var state struct {
			Entries map[string]map[string]string
		}
		if err := json.Unmarshal(content, &state); err != nil || maps.Equal(state.Entries[string(pod.UID)], want) {
			return err
		}
		return fmt.Errorf("the file holds %s, want %v", content, want)
	})
}

// This is not parallel, because it takes CPUs from the whole guest.
func TestCPUHotplugAndPolicyChange(t *testing.T) {
	testbed.DiffersFromKubelet(t, "the kubelet does not start until its state file is removed")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.CPUManagerPolicy, c.ReservedSystemCPUs, c.CPUManagerReconcilePeriod.Duration = "static", "0", time.Second
	}})
	t.Cleanup(func() { setCPUsOnline(t, "1", 1, 2, 3, 7) })
	pod := node.CreatePod(t, testbed.NewPod("pod",
		askingForCPUs(testbed.Idle("hit"), "2"), askingForCPUs(testbed.Idle("spared"), "2"), askingForCPUs(testbed.Idle("sharer"), "500m")))
	ready := pod.WaitReady(t)
	expect := func(hit, spared, sharer map[string]string) {
		t.Helper()
		exclusive := map[string]string{}
		for name, want := range map[string]map[string]string{"hit": hit, "spared": spared, "sharer": sharer} {
			node.ContainerCgroup(ready, name).Wait(t, want)
			if strings.HasPrefix(want["cpu.max"], "max") {
				exclusive[name] = want["cpuset.cpus"]
			}
		}
		// An agent that is stopped before it saves a loss leaves the next one the old assignment.
		waitSavedCPUs(t, node, pod, exclusive)
	}
	restartWith := func(policy string) {
		node.StopAgent(t)
		node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) { c.CPUManagerPolicy = policy })
		node.StartAgent(t)
	}
	expect(onCPUs("2-3", "max"), onCPUs("4-5", "max"), onCPUs("0-1,6-7", "50000"))

	t.Log("a thread goes offline under the agent")
	setCPUsOnline(t, "0", 3)
	expect(onCPUs("1-2", "max"), onCPUs("4-5", "max"), onCPUs("0,6-7", "50000"))
	pod.WaitEvent(t, "ExclusiveCPUsMoved")

	t.Log("too many go while it is down")
	node.KillAgent(t)
	setCPUsOnline(t, "0", 1, 2, 7)
	node.StartAgent(t)
	expect(onCPUs("0,6", "200000"), onCPUs("4-5", "max"), onCPUs("0,6", "50000"))
	pod.WaitEvent(t, "ExclusiveCPUsUnavailable")

	t.Log("they come back")
	node.StopAgent(t) // Or it might act when only some have.
	setCPUsOnline(t, "1", 1, 2, 3, 7)
	node.StartAgent(t)
	expect(onCPUs("6-7", "max"), onCPUs("4-5", "max"), onCPUs("0-3", "50000")) // The fuller socket comes first.

	t.Log("from static to none, and back")
	restartWith("none")
	expect(onCPUs("0-7", "200000"), onCPUs("0-7", "200000"), onCPUs("0-7", "50000"))
	restartWith("static")
	expect(onCPUs("2-3", "max"), onCPUs("4-5", "max"), onCPUs("0-1,6-7", "50000"))
}
