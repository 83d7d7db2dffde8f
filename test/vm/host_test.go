//go:build e2e

package vm

import (
	"os/exec"
	"strconv"
	"testing"

	v1 "k8s.io/api/core/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// It is not parallel, because kernel settings and the root cgroup are the whole machine's.
func TestHostIsSetUpAndOthersValuesStay(t *testing.T) {
	const settings = "cd /proc/sys; echo $(cat vm/overcommit_memory kernel/panic kernel/panic_on_oops)"
	testbed.GuestShell(t, "cd /proc/sys; echo 0 >vm/overcommit_memory; echo 0 >kernel/panic; echo 0 >kernel/panic_on_oops")
	stray := exec.CommandContext(t.Context(), "sleep", "3600")
	check.Must(t, stray.Start())
	t.Cleanup(func() { _ = stray.Wait() })
	strayPID := strconv.Itoa(stray.Process.Pid)
	testbed.GuestShell(t, "echo "+strayPID+" >/sys/fs/cgroup/cgroup.procs")

	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true, Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.ProtectKernelDefaults = true
		c.SystemCgroups = "/strays"
	}})
	if !testbed.IsKubelet() {
		report, _ := node.Command(append([]string{testbed.AgentBinary(t), "--check"}, node.Flags...)...) // It exits with 1.
		check.Contains(t, "--check", report, "Will not start:\n  - host: invalid kernel flag: vm/overcommit_memory")
	}
	check.Contains(t, "the error", node.FailToStartAgent(t), "overcommit_memory")
	check.Equal(t, "protected settings", testbed.GuestShell(t, settings), "0 0 0")

	node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) { c.ProtectKernelDefaults = false })
	node.StartAgent(t)
	pod := node.CreatePod(t, reader("protected", "1M", 32, 96)).WaitReady(t)
	check.Equal(t, "the settings", testbed.GuestShell(t, settings), "1 10 1")
	check.Equal(t, "the stray process's cgroup", testbed.GuestShell(t, "cat /proc/"+strayPID+"/cgroup"), "0::/strays")

	// With memory QoS off, these files are their owner's.
	others := []testbed.Cgroup{node.QOSCgroup(v1.PodQOSBurstable), node.PodCgroup(pod), node.ContainerCgroup(pod, "main")}
	for _, c := range others {
		for file, value := range memoryQoS(8, 16, 80) {
			testbed.WriteFile(t, c.File(file), value)
		}
	}
	node.StopAgent(t)
	node.StartAgent(t)
	node.CreatePod(t, testbed.NewPod("later", testbed.Idle("main"))).WaitReady(t)
	testbed.DiffersFromKubelet(t, "the kubelet may reset memory.min")
	for _, c := range others {
		c.Check(t, memoryQoS(8, 16, 80))
	}
}
