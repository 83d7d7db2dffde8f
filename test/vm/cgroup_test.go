//go:build e2e

package vm

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path"
	"strconv"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/node/cgroup"
	oomscenario "github.com/nodekit/nodekit/test/e2e/oom/scenario"
	"github.com/nodekit/nodekit/test/testbed"
)

// underEachDriver runs a test with cgroupfs and with systemd.
func underEachDriver(t *testing.T, test func(t *testing.T, systemd bool)) {
	for name, systemd := range map[string]bool{"cgroupfs": false, "systemd": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, systemd)
		})
	}
}

func waitForNoCgroup(t *testing.T, c testbed.Cgroup) {
	t.Helper()
	testbed.Eventually(t, string(c)+" to go", func(context.Context) error {
		if c.Exists() {
			return errors.New("it exists")
		}
		return nil
	})
}

// It is not parallel, because swap and huge pages are the whole machine's.
func TestCgroupTree(t *testing.T) {
	testbed.GuestShell(t, "echo 4 >/proc/sys/vm/nr_hugepages; fallocate -l 64M swap; chmod 600 swap; mkswap swap; swapon swap")
	t.Cleanup(func() { testbed.GuestShell(t, "swapoff swap; rm swap; echo 0 >/proc/sys/vm/nr_hugepages") })
	underEachDriver(t, testCgroupTree)
}

func testCgroupTree(t *testing.T, systemd bool) {
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Systemd: systemd, Stopped: true})
	reserved := node.NewCgroup(t, "daemons")
	node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) {
		c.SystemReserved, c.SystemReservedCgroup = map[string]string{"cpu": "750m", "memory": "1Gi", "pid": "100"}, string(reserved)
		c.EnforceNodeAllocatable = []string{"pods", "system-reserved"}
		c.PodPidsLimit = new(int64(200))
		c.MemorySwap.SwapBehavior = "LimitedSwap"
	})
	node.StartAgent(t)
	status := node.WaitReady(t).Status
	capacity := status.Capacity.Memory().Value()

	first := node.CreatePod(t, testbed.NewPod("guaranteed", testbed.Sized(testbed.Idle("a"), "", "cpu=600m,memory=128Mi,hugepages-2Mi=4Mi")))
	second := node.CreatePod(t, testbed.NewPod("burstable", testbed.Sized(testbed.Idle("a"), "cpu=500m,memory=512Mi", "")))
	guaranteed, burstable := first.WaitReady(t), second.WaitReady(t)
	const page = 4096
	swap := int64(512<<20) * *status.NodeInfo.Swap.Capacity / capacity / page * page
	check := func() {
		t.Helper()
		node.QOSCgroup(v1.PodQOSBurstable).Wait(t, map[string]string{"cpu.weight": "20", "cpu.max": "max 100000", "memory.max": "max"})
		for c, files := range map[testbed.Cgroup]map[string]string{
			reserved: {"cpu.weight": "30", "memory.max": "1073741824", "pids.max": "100"},
			node.QOSCgroup(v1.PodQOSGuaranteed): {
				"cpu.weight": "49", "memory.max": strconv.FormatInt(capacity-1<<30, 10), "hugetlb.2MB.max": "8388608",
			},
			node.QOSCgroup(v1.PodQOSBestEffort): {"cpu.weight": "1"},
			node.PodCgroup(guaranteed): {
				"cpu.weight": "24", "cpu.max": "60000 100000", "memory.max": "134217728", "pids.max": "200", "hugetlb.2MB.max": "4194304",
			},
			node.ContainerCgroup(guaranteed, "a"): {
				"cpu.max": "60000 100000", "memory.max": "134217728", "memory.swap.max": "0", "hugetlb.2MB.max": "4194304",
			},
			node.PodCgroup(burstable):            {"cpu.weight": "20", "cpu.max": "max 100000", "memory.max": "max", "hugetlb.2MB.max": "0"},
			node.ContainerCgroup(burstable, "a"): {"memory.swap.max": strconv.FormatInt(swap, 10), "hugetlb.2MB.max": "0"},
		} {
			c.Check(t, files)
		}
	}
	check()
	for pod, want := range map[*v1.Pod]int64{guaranteed: -997, burstable: 1000 - 1000*(512<<20)/capacity} {
		container := node.ContainerCgroup(pod, "a")
		container.Check(t, map[string]string{"memory.oom.group": "1"})
		pid := strings.Fields(container.Read(t, "cgroup.procs"))[0]
		if got := testbed.GuestShell(t, "cat /proc/"+pid+"/oom_score_adj"); got != strconv.FormatInt(want, 10) {
			t.Errorf("%s has the OOM score %s, want %d", pod.Name, got, want)
		}
	}
	// A reload clears memory.oom.group in every scope, so the other driver's test must not ask for one.
	if systemd {
		testbed.ReloadSystemd(t)
		check()
		if !testbed.IsKubelet() { // which leaves it cleared
			node.ContainerCgroup(guaranteed, "a").Wait(t, map[string]string{"memory.oom.group": "1"})
		}
	}

	node.KillAgent(t)
	second.DeleteWithGrace(t, 0)
	node.StartAgent(t)
	waitForNoCgroup(t, node.PodCgroup(burstable))
	node.QOSCgroup(v1.PodQOSBurstable).Wait(t, map[string]string{"cpu.weight": "1"})
	node.PodCgroup(guaranteed).Check(t, map[string]string{"cpu.weight": "24", "memory.max": "134217728"})
	if now := testbed.ContainerStatus(first.Get(t), "a"); now.RestartCount != 0 || now.State.Running == nil {
		t.Errorf("after the agent's restart the container is %+v", now)
	}
	if units := testbed.GuestShell(t, "systemctl list-units --no-legend '*"+path.Base(string(node.PodCgroup(burstable)))+"'"); units != "" {
		t.Errorf("systemd still has the pod's slice: %s", units)
	}

	t.Run("OOM kills", func(t *testing.T) { oomscenario.Run(t, node) })
}

// The manager is driven directly here, to see the kernel's files between the steps.
func TestCgroupManagerOnItsOwn(t *testing.T) {
	t.Parallel()
	underEachDriver(t, func(t *testing.T, systemd bool) {
		must := func(err error) {
			t.Helper()
			if err != nil {
				t.Fatal(err)
			}
		}
		ctx, root := t.Context(), "/alone"
		if systemd {
			root += ".slice"
			testbed.GuestShell(t, "systemctl start alone.slice")
		} else {
			testbed.GuestShell(t, "mkdir -p /sys/fs/cgroup/alone")
		}
		m, err := cgroup.New(testbed.Resources("cpu=8,memory=2Gi", "").Requests, cgroup.Options{Systemd: systemd, Root: root})
		must(err)
		must(m.Setup(ctx))
		sized := func(requests, limits string) *v1.Pod {
			pod := testbed.NewPod("pod", testbed.Sized(testbed.Idle("a"), requests, limits))
			pod.UID = "a-b"
			return pod
		}
		small, large := sized("cpu=250m", "cpu=500m,memory=16Mi"), sized("cpu=1", "memory=64Mi")
		files := testbed.Cgroup(m.PodPath(small))
		must(m.PreparePod(ctx, nodekit.PodArgs{Pod: small}))
		files.Check(t, map[string]string{"cpu.weight": "10", "cpu.max": "50000 100000", "memory.max": "16777216"})

		must(m.ConfigureContainer(ctx, nodekit.ContainerArgs{Pod: large}))
		must(m.SetMemoryQoS(ctx, m.PodPath(large), nodekit.MemoryQoS{Min: 1 << 20, Low: 2 << 20, High: 48 << 20}))
		testbed.ReloadSystemd(t)
		files.Check(t, map[string]string{
			"cpu.weight": "39", "cpu.max": "max 100000", "memory.max": "67108864",
			"memory.min": "1048576", "memory.low": "2097152", "memory.high": "50331648",
		})
		must(m.SetMemoryQoS(ctx, m.PodPath(large), nodekit.MemoryQoS{}))

		ballast := "/dev/shm/" + path.Base(root)
		process := exec.Command("sh", "-c", `echo $$ >"$0"; dd if=/dev/zero of="$1" bs=1M count=20; exec sleep 3600`, files.File("cgroup.procs"), ballast)
		must(process.Start())
		testbed.Eventually(t, "the pod to use 20 MiB", func(context.Context) error {
			if usage, err := strconv.Atoi(files.Read(t, "memory.current")); usage < 20<<20 {
				return errors.Join(err, errors.New("it uses less"))
			}
			return nil
		})
		if m.ShrinkPod(ctx, small, v1.ResourceMemory) == nil {
			t.Error("the limit was lowered below the pod's usage")
		}
		must(os.Remove(ballast))
		testbed.Eventually(t, "the limit to be lowered", func(ctx context.Context) error { return m.ShrinkPod(ctx, small, v1.ResourceMemory) })
		must(m.ShrinkPod(ctx, small, v1.ResourceCPU))
		testbed.ReloadSystemd(t)
		files.Check(t, map[string]string{
			"cpu.weight": "10", "cpu.max": "50000 100000", "memory.max": "16777216",
			"memory.min": "0", "memory.low": "0", "memory.high": "max",
		})

		testbed.Eventually(t, "the pod's cleanup", func(ctx context.Context) error { return m.CleanUpPod(ctx, nodekit.EndArgs{UID: small.UID}) })
		if files.Exists() {
			t.Fatal("the pod's cgroup is still there")
		}
		if err := process.Wait(); err == nil || err.Error() != "signal: killed" {
			t.Errorf("the process that was left in it ended with %v", err)
		}
	})
}
