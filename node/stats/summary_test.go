package stats_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/node/stats"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func (m *machine) summary(query string) (summary statsapi.Summary) {
	response := httptest.NewRecorder()
	m.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/stats/summary"+query, nil))
	check.Must(m.t, json.Unmarshal(response.Body.Bytes(), &summary))
	return summary
}

func n(value uint64) *uint64 { return &value }

func TestUsageNeedsNoRuntime(t *testing.T) {
	onEachLayout(t, func(t *testing.T, m *machine) {
		pod, _ := m.addUsualPod("web", "uid")
		absent, _ := m.addPod("absent", "absent")
		m.runtime.Down()
		now := metav1.Now()

		node, err := m.NodeUsage()
		check.Must(t, err)
		check.Equal(t, "the node's memory", node.Memory, &statsapi.MemoryStats{
			Time: now, UsageBytes: n(8_000_000), WorkingSetBytes: n(6_500_000), AvailableBytes: n(10_240_000 - 6_500_000),
			RSSBytes: n(5_000_000), PageFaults: n(11), MajorPageFaults: n(1),
		})
		check.Equal(t, "process IDs", node.Rlimit, &statsapi.RlimitStats{Time: now, MaxPID: new(int64(5000)), NumOfRunningProcesses: new(int64(80))})
		check.Equal(t, "the system container", node.SystemContainers[0].Name, statsapi.SystemContainerPods)
		check.Equal(t, "memory left for pods", node.SystemContainers[0].Memory.AvailableBytes, n(4000))
		if *node.Fs.CapacityBytes < *node.Fs.AvailableBytes+*node.Fs.UsedBytes || *node.Fs.UsedBytes == 0 {
			t.Errorf("the filesystem has %d bytes, %d used and %d available", *node.Fs.CapacityBytes, *node.Fs.UsedBytes, *node.Fs.AvailableBytes)
		}

		usage, err := m.PodUsage(pod)
		check.Must(t, err)
		check.Equal(t, "the pod", usage, statsapi.PodStats{
			PodRef:       statsapi.PodReference{Namespace: "ns", Name: "web", UID: "uid"},
			CPU:          &statsapi.CPUStats{Time: now, UsageCoreNanoSeconds: n(3e9)},
			Memory:       &statsapi.MemoryStats{Time: now, UsageBytes: n(500), WorkingSetBytes: n(400), RSSBytes: n(300), PageFaults: n(11), MajorPageFaults: n(1)},
			ProcessStats: &statsapi.ProcessStats{ProcessCount: n(3)},
		})
		if _, err := m.PodUsage(absent); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("a pod without a cgroup: got %v", err)
		}
		check.Equal(t, "the summary's container", m.summary("").Pods[1].Containers[0].Memory.AvailableBytes, n(860))
	})
}

func TestSummary(t *testing.T) {
	onEachLayout(t, func(t *testing.T, m *machine) {
		m.addUsualPod("web", "uid")
		brief := m.summary("?only_cpu_and_memory=true")
		if m.runtime.Calls() > 0 || brief.Node.Fs != nil || brief.Pods[0].EphemeralStorage != nil || brief.Pods[0].Memory == nil {
			t.Errorf("after %d calls to the runtime, the brief summary is %+v", m.runtime.Calls(), brief)
		}
		full := m.summary("")
		check.Equal(t, "the node's name", full.Node.NodeName, "node-1")
		check.Equal(t, "the node's traffic", full.Node.Network.RxBytes, n(1000))
		check.Equal(t, "images", full.Node.Runtime.ImageFs.InodesUsed, n(1))
		pod := full.Pods[0]
		check.Equal(t, "the pod's interfaces", pod.Network.Interfaces, []statsapi.InterfaceStats{{Name: "eth0", RxBytes: n(1), RxErrors: n(3), TxBytes: n(5), TxErrors: n(7)}})
		check.Equal(t, "the pod's processes", pod.ProcessStats.ProcessCount, n(2))
		check.Equal(t, "the pod's containers", len(pod.Containers), 1)
		check.Equal(t, "the writable layer", pod.Containers[0].Rootfs.UsedBytes, n(0))
	})
}

func TestSummaryHasSwapAndPressure(t *testing.T) {
	onEachLayout(t, func(t *testing.T, m *machine) {
		m.addUsualPod("web", "uid")
		now := metav1.NewTime(time.Now().Local())
		full, brief := m.summary(""), m.summary("?only_cpu_and_memory=true")
		for _, summary := range []statsapi.Summary{full, brief} {
			pod := summary.Pods[0]
			check.Equal(t, "the node's swap", summary.Node.Swap, &statsapi.SwapStats{Time: now, SwapUsageBytes: n(100 << 10), SwapAvailableBytes: n(400 << 10)})
			check.Equal(t, "the pod's", pod.Swap, &statsapi.SwapStats{Time: now, SwapUsageBytes: n(30)})
			check.Equal(t, "the container's", pod.Containers[0].Swap, &statsapi.SwapStats{Time: now, SwapUsageBytes: n(30), SwapAvailableBytes: n(40)})
		}
		check.Equal(t, "I/O in the brief summary", []*statsapi.IOStats{brief.Node.IO, brief.Pods[0].IO, brief.Pods[0].Containers[0].IO}, make([]*statsapi.IOStats, 3))

		node, pod := full.Node, full.Pods[0]
		pressure := func(some, full uint64) *statsapi.PSIStats {
			if !m.unified {
				return nil
			}
			return &statsapi.PSIStats{
				Some: statsapi.PSIData{Total: some * 1e6, Avg10: 1.5, Avg60: 0.25, Avg300: 0.01},
				Full: statsapi.PSIData{Total: full * 1e6, Avg10: 0.5},
			}
		}
		for _, c := range []statsapi.ContainerStats{
			{Name: "the node", CPU: node.CPU, Memory: node.Memory, IO: node.IO},
			{Name: "the pod", CPU: pod.CPU, Memory: pod.Memory, IO: pod.IO},
			node.SystemContainers[0], pod.Containers[0],
		} {
			got := []*statsapi.PSIStats{c.CPU.PSI, c.Memory.PSI, ptr.Deref(c.IO, statsapi.IOStats{}).PSI}
			check.Equal(t, "the pressure on "+c.Name, got, []*statsapi.PSIStats{pressure(2, 1), pressure(4, 3), pressure(6, 5)})
		}
	})
}

func TestAnOlderKernelHasTheNodesPressureInProc(t *testing.T) {
	m := newMachine(t, v2Systemd)
	check.Must(t, os.Remove(filepath.Join(m.dir, "cgroup/cpu.pressure")))
	m.write("proc/pressure", map[string]string{"cpu": "some avg10=0.00 avg60=0.00 avg300=0.00 total=77\n"})
	check.Equal(t, "the wait for CPUs", m.summary("").Node.CPU.PSI.Some.Total, 77)
}

func TestSystemContainers(t *testing.T) {
	inV1 := func(cpu, memory string) string {
		return "4:memory:" + memory + "\n2:cpu,cpuacct:" + cpu + "\n0::/other\n"
	}
	for name, test := range map[string]struct {
		layout     layout
		pid        int
		file       string
		configured string
		wantRSS    uint64 // 0 for no container
	}{
		"found on v2":                {v2Systemd, 42, "0::/found\n", "", 111},
		"found on v1":                {v1Cgroupfs, 42, inV1("/found", "/found"), "", 111},
		"configured":                 {v2Systemd, 42, "0::/found\n", "/set", 222},
		"in the root":                {v2Systemd, 42, "0::/\n", "", 0},
		"outside the namespace":      {v2Systemd, 42, "0::/../found\n", "", 0},
		"in two cgroups":             {v1Cgroupfs, 42, inV1("/set", "/found"), "", 0},
		"behind the socket of PID 1": {v2Systemd, 1, "0::/found\n", "", 0},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t, test.layout, func(o *stats.Options) {
				o.SystemCgroups = map[string]string{"runtime": test.configured}
				o.SystemProcesses = func() map[string]int { return map[string]int{"runtime": test.pid} }
			})
			m.setCgroup("/found", cgroup{anon: 111})
			m.setCgroup("/set", cgroup{anon: 222})
			m.write(fmt.Sprint("proc/", test.pid), map[string]string{"cgroup": test.file})
			var rss uint64
			for _, c := range m.summary("").Node.SystemContainers {
				if c.Name == "runtime" {
					rss = *c.Memory.RSSBytes
				}
			}
			check.Equal(t, "the runtime's memory", rss, test.wantRSS)
		})
	}
}

func TestCPURates(t *testing.T) {
	onEachLayout(t, func(t *testing.T, m *machine) {
		_, id := m.addUsualPod("web", "uid")
		after := func(wait, total time.Duration) uint64 {
			time.Sleep(wait)
			m.setCgroup(m.containerCgroup("uid", id), cgroup{cpu: total})
			return *m.summary("").Pods[0].Containers[0].CPU.UsageNanoCores
		}
		check.Equal(t, "the node since its start", m.summary("").Node.CPU.UsageNanoCores, n(500e6))
		check.Equal(t, "since the start", after(0, 2500*time.Millisecond), 250e6)
		check.Equal(t, "since the last request", after(2*time.Second, 6500*time.Millisecond), 2e9)
		check.Equal(t, "too soon for a new window", after(500*time.Millisecond, 6500*time.Millisecond), 1.6e9)
		check.Equal(t, "a counter that fell", after(time.Second, time.Second), 0)
	})
}
