package stats_test

import (
	"bytes"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/node/server"
	"github.com/nodekit/nodekit/node/stats"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// bubbleStart is the time at which a synctest bubble starts.
var bubbleStart = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)

// layout is a version of cgroups, and how a runtime names its containers' there.
type layout struct {
	name      string
	unified   bool
	container string // a format for the ID
}

var (
	v1Cgroupfs = layout{"v1 and cgroupfs", false, "%s"}
	v2Systemd  = layout{"v2 and systemd", true, "cri-containerd-%s.scope"}
	layouts    = []layout{v1Cgroupfs, v2Systemd, {"v2 and CRI-O", true, "crio-%s.scope"}}
)

// machine is a directory with the kernel's files, beside a fake runtime. It has
// 10,000 KiB of memory, and started 100 s before a bubble does.
type machine struct {
	*stats.Provider
	layout
	t       testing.TB
	dir     string
	pods    *store.Store
	runtime *critest.Runtime
}

const interfaces = `Inter-|   Receive
 face |bytes packets errs drop fifo frame compressed multicast|bytes packets errs drop fifo colls carrier compressed
    lo: 9 9 9 9 0 0 0 0 9 9 9 9 0 0 0 0
veth12: 9 9 9 9 0 0 0 0 9 9 9 9 0 0 0 0
  eth0: %d 2 3 4 0 0 0 0 5 6 7 8 0 0 0 0
`

const mounts = `1 0 8:1 / %[1]s rw - ext4 /dev/sda1 rw
2 1 8:1 /root %[1]s/root rw - ext4 /dev/sda1 rw
3 1 0:40 / %[1]s/root rw - nfs4 server:/ rw
`

func newMachine(t testing.TB, l layout, edits ...func(*stats.Options)) *machine {
	m := &machine{layout: l, t: t, dir: t.TempDir(), pods: store.New(), runtime: critest.Start(critest.Options{Images: []string{"busybox"}, Legacy: !l.unified})}
	t.Cleanup(m.runtime.Close)
	m.write("proc", map[string]string{
		"stat":    fmt.Sprintf("cpu 1 1 1 1\ncpu0 1 1 1 1\ncpu1 1 1 1 1\nbtime %d\n", bubbleStart.Unix()-100),
		"meminfo": "MemTotal: 10000 kB\nSwapTotal: 500 kB\nSwapFree: 400 kB\n", "loadavg": "0.20 0.18 0.12 1/80 11206\n",
		"sys/kernel/pid_max": "4194304\n", "sys/kernel/threads-max": "5000\n",
		"net/dev": fmt.Sprintf(interfaces, 1000), "42/net/dev": fmt.Sprintf(interfaces, 1),
		"42/limits":      "Max processes  9  9  processes\nMax open files            1024                 4096                 files\n",
		"diskstats":      "8 0 sda 9 9 9 9 9 9 9 9 9 9 9\n8 1 sda1 10 11 12 13000 14 15 16 17000 18 19000 20500\n",
		"self/mountinfo": fmt.Sprintf(mounts, m.dir),
	})
	for link, target := range map[string]string{"42/fd/0": "/dev/null", "42/fd/3": "socket:[7]", "43/fd/0": "/socket:"} {
		link = filepath.Join(m.dir, "proc", link)
		check.Must(t, os.MkdirAll(filepath.Dir(link), 0o755))
		check.Must(t, os.Symlink(target, link))
	}
	m.write("sys/devices/system/cpu", map[string]string{
		"online":                             "0-1\n",
		"cpu0/topology/thread_siblings_list": "0-1\n", "cpu0/topology/physical_package_id": "0\n",
		"cpu1/topology/thread_siblings_list": "0-1\n", "cpu1/topology/physical_package_id": "0\n",
	})
	m.write("root", map[string]string{"empty": ""})
	m.setCgroup("/", cgroup{cpu: 50 * time.Second, anon: 5_000_000, file: 3_000_000})
	if l.unified {
		m.write("cgroup", map[string]string{"cgroup.controllers": "cpu memory pids\n"})
		check.Must(t, os.Remove(filepath.Join(m.dir, "cgroup/memory.current")))
	}
	m.setCgroup("/pods", cgroup{cpu: 20 * time.Second, anon: 4000, file: 2000, limit: 9000})
	options := stats.Options{
		RootDir: filepath.Join(m.dir, "root"), PodLogsDir: filepath.Join(m.dir, "logs"),
		CgroupMount: filepath.Join(m.dir, "cgroup"), ProcMount: filepath.Join(m.dir, "proc"), SysMount: filepath.Join(m.dir, "sys"),
		NodeInfo:   func() v1.NodeSystemInfo { return v1.NodeSystemInfo{BootID: "b", MachineID: "m", SystemUUID: "s"} },
		PodsCgroup: "/pods", CgroupOfPod: func(pod *v1.Pod) string { return "/pods/" + string(pod.UID) },
	}
	for _, edit := range edits {
		edit(&options)
	}
	var err error
	m.Provider, err = stats.New("node-1", m.pods, m.runtime.Client(), options)
	check.Must(t, err)
	return m
}

func (m *machine) write(dir string, files map[string]string) {
	for name, content := range files {
		path := filepath.Join(m.dir, dir, name)
		check.Must(m.t, os.MkdirAll(filepath.Dir(path), 0o755))
		check.Must(m.t, os.WriteFile(path, []byte(content), 0o644))
	}
}

// cgroup is what a cgroup uses. Half its page cache is inactive. If it has a memory
// limit, it has a CPU limit too, and may use 70 bytes of swap and 50 threads.
type cgroup struct {
	cpu               time.Duration
	anon, file, limit int
}

func (m *machine) setCgroup(path string, c cgroup) {
	limited := func(limit int, none string) string {
		if c.limit == 0 {
			return none
		}
		return fmt.Sprint(limit)
	}
	pids := map[string]string{"pids.current": "3\n", "pids.max": limited(50, "max") + "\n"}
	if m.unified {
		pressure := func(some, full int) string {
			return fmt.Sprintf("some avg10=1.50 avg60=0.25 avg300=0.01 total=%d\nfull avg10=0.50 avg60=0.00 avg300=0.00 total=%d\n", some*1e6, full*1e6)
		}
		m.write("cgroup"+path, pids)
		m.write("cgroup"+path, map[string]string{
			"cpu.stat": fmt.Sprintf("usage_usec %d\nuser_usec 2000000\nsystem_usec 500000\nnr_periods 30\nnr_throttled 20\nthrottled_usec 1500000\nnovel 0.5\n",
				c.cpu.Microseconds()),
			"cpu.max": limited(20000, "max") + " 100000\n", "cpu.weight": "2\n",
			"memory.current": fmt.Sprintln(c.anon + c.file), "memory.max": limited(c.limit, "max") + "\n", "memory.peak": "900\n", "memory.min": "0\n",
			"memory.stat": fmt.Sprintf("anon %d\nfile %d\nkernel 21\nkernel_stack 1\nfile_mapped 22\ninactive_file %d\nactive_file 23\npgfault 11\npgmajfault 1\n",
				c.anon, c.file, c.file/2),
			"memory.swap.current": "30\n", "memory.swap.max": limited(70, "max") + "\n",
			"memory.events": "max 4\noom 9\noom_kill 2\n", "cgroup.procs": "42\n43\n",
			"cpu.pressure": pressure(2, 1), "memory.pressure": pressure(4, 3), "io.pressure": pressure(6, 5),
			"io.stat": "7:0 8:0 rbytes=4096 wbytes=8192 rios=1 wios=2 dbytes=0 dios=0\n9:9 rbytes=1 wbytes=1 rios=1 wios=1\n",
		})
		return
	}
	const none = "9223372036854771712"
	m.write("cgroup/pids"+path, pids)
	m.write("cgroup/cpuacct"+path, map[string]string{"cpuacct.usage": fmt.Sprintln(c.cpu.Nanoseconds()), "cpuacct.stat": "user 200\nsystem 50\n"})
	m.write("cgroup/cpu"+path, map[string]string{
		"cpu.stat":         "nr_periods 30\nnr_throttled 20\nthrottled_time 1500000000\n",
		"cpu.cfs_quota_us": limited(20000, "-1") + "\n", "cpu.cfs_period_us": "100000\n", "cpu.shares": "28\n",
	})
	m.write("cgroup/memory"+path, map[string]string{
		"memory.usage_in_bytes": fmt.Sprintln(c.anon + c.file), "memory.limit_in_bytes": limited(c.limit, none) + "\n",
		"memory.stat": fmt.Sprintf("rss 1\ncache 1\ninactive_file 1\npgfault 7\npgmajfault 0\ntotal_rss %d\ntotal_cache %d\ntotal_inactive_file %d\n", c.anon, c.file, c.file/2) +
			"total_mapped_file 22\ntotal_active_file 23\ntotal_swap 30\ntotal_pgfault 11\ntotal_pgmajfault 1\n",
		"memory.memsw.limit_in_bytes": limited(c.limit+70, none) + "\n", "memory.soft_limit_in_bytes": none + "\n",
		"memory.max_usage_in_bytes": "900\n", "memory.kmem.usage_in_bytes": "21\n", "memory.failcnt": "4\n",
		"memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 2\n", "cgroup.procs": "42\n43\n",
	})
	m.write("cgroup/blkio"+path, map[string]string{
		"blkio.throttle.io_service_bytes_recursive": "8:0 Read 4096\n8:0 Write 8192\n8:0 Total 12288\n9:9 Read 1\nTotal 12289\n",
		"blkio.throttle.io_serviced_recursive":      "8:0 Read 1\n8:0 Write 2\n8:0 Total 3\nTotal 3\n",
	})
}

// addPod adds a pod that started 10 s before a bubble does. It has no cgroups, a
// container that ended, and "main", whose ID is returned.
func (m *machine) addPod(name string, uid types.UID, volumes ...v1.Volume) (*v1.Pod, string) {
	sandbox := m.runtime.AddSandbox(&runtimeapi.PodSandboxConfig{
		Metadata: &runtimeapi.PodSandboxMetadata{Namespace: "ns", Name: name, Uid: string(uid)},
	}, runtimeapi.PodSandboxState_SANDBOX_READY)
	id := m.runtime.AddContainer(sandbox, &runtimeapi.ContainerConfig{
		Metadata: &runtimeapi.ContainerMetadata{Name: "main"}, Image: &runtimeapi.ImageSpec{Image: "busybox"},
		Labels: map[string]string{"io.kubernetes.pod.uid": string(uid)},
	}, runtimeapi.ContainerState_CONTAINER_RUNNING)
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name, UID: uid}, Spec: v1.PodSpec{Volumes: volumes}}
	pod.Spec.Containers = []v1.Container{{Name: "main", Image: "busybox"}}
	started := metav1.NewTime(bubbleStart.Add(-10 * time.Second))
	m.pods.Put(nodekit.SourceAPI, pod)
	m.pods.SetStatus(uid, &v1.PodStatus{
		StartTime:             &started,
		InitContainerStatuses: []v1.ContainerStatus{{Name: "setup", ContainerID: "cri://ended", State: v1.ContainerState{Terminated: &v1.ContainerStateTerminated{}}}},
		ContainerStatuses: []v1.ContainerStatus{
			{Name: "main", ContainerID: "cri://" + id, Image: "busybox", State: v1.ContainerState{Running: &v1.ContainerStateRunning{StartedAt: started}}},
		},
	})
	return pod, id
}

func (m *machine) containerCgroup(uid types.UID, id string) string {
	return "/pods/" + string(uid) + "/" + fmt.Sprintf(m.container, id)
}

// addUsualPod adds a pod with cgroups, of which the container's has limits.
func (m *machine) addUsualPod(name string, uid types.UID) (*v1.Pod, string) {
	pod, id := m.addPod(name, uid)
	m.setCgroup("/pods/"+string(uid), cgroup{cpu: 3 * time.Second, anon: 300, file: 200})
	m.setCgroup(m.containerCgroup(uid, id), cgroup{cpu: 2500 * time.Millisecond, anon: 100, file: 80, limit: 1000})
	m.setCgroup("/pods/"+string(uid)+"/crio-conmon-"+id+".scope", cgroup{cpu: time.Hour})
	return pod, id
}

// scrape returns a collector's series in the text format, without comments. It scrapes
// twice, to check that the collector writes just what a registry gets from it.
func scrape(t *testing.T, collector prometheus.Collector) ([]string, error) {
	t.Helper()
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(collector)
	families, err := registry.Gather()
	gathered := linesOf(t, families)

	var text bytes.Buffer
	textErr := collector.(server.TextCollector).CollectText(&text)
	parser := expfmt.NewTextParser(model.LegacyValidation)
	parsed, parseErr := parser.TextToMetricFamilies(&text)
	check.Must(t, parseErr)
	check.Equal(t, "the collector's own text", linesOf(t, slices.Collect(maps.Values(parsed))), gathered)
	check.Equal(t, "whether its own text fails", textErr != nil, err != nil)
	return slices.DeleteFunc(gathered, func(line string) bool { return strings.HasPrefix(line, "#") }), err
}

// realDisk matches the series that come from the disk of the test's directory, up to their values.
var realDisk = regexp.MustCompile(`(?m)^(container_fs_(?:usage_bytes|limit_bytes|inodes_\w+)\{.*\}) .*`)

// linesOf returns sorted lines, with sorted labels.
func linesOf(t *testing.T, families []*dto.MetricFamily) []string {
	var text strings.Builder
	for _, family := range families {
		for _, metric := range family.Metric {
			slices.SortFunc(metric.Label, func(a, b *dto.LabelPair) int { return strings.Compare(a.GetName(), b.GetName()) })
		}
		_, err := expfmt.MetricFamilyToText(&text, family)
		check.Must(t, err)
	}
	return slices.Sorted(strings.SplitSeq(strings.TrimSpace(realDisk.ReplaceAllString(text.String(), "$1 some")), "\n"))
}
