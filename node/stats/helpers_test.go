package stats_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/common/expfmt"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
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

func newMachine(t testing.TB, l layout) *machine {
	m := &machine{layout: l, t: t, dir: t.TempDir(), pods: store.New(), runtime: critest.Start(critest.Options{Images: []string{"busybox"}, Legacy: !l.unified})}
	t.Cleanup(m.runtime.Close)
	m.write("proc", map[string]string{
		"stat":    fmt.Sprintf("cpu 1 1 1 1\ncpu0 1 1 1 1\ncpu1 1 1 1 1\nbtime %d\n", bubbleStart.Unix()-100),
		"meminfo": "MemTotal: 10000 kB\n", "loadavg": "0.20 0.18 0.12 1/80 11206\n",
		"sys/kernel/pid_max": "4194304\n", "sys/kernel/threads-max": "5000\n",
		"net/dev": fmt.Sprintf(interfaces, 1000), "42/net/dev": fmt.Sprintf(interfaces, 1),
	})
	m.write("root", map[string]string{"empty": ""})
	m.setCgroup("/", cgroup{cpu: 50 * time.Second, anon: 5_000_000, file: 3_000_000})
	if l.unified {
		m.write("cgroup", map[string]string{"cgroup.controllers": "cpu memory pids\n"})
		check.Must(t, os.Remove(filepath.Join(m.dir, "cgroup/memory.current")))
	}
	m.setCgroup("/pods", cgroup{cpu: 20 * time.Second, anon: 4000, file: 2000, limit: 9000})
	var err error
	m.Provider, err = stats.New("node-1", m.pods, m.runtime.Client(), stats.Options{
		RootDir: filepath.Join(m.dir, "root"), PodLogsDir: filepath.Join(m.dir, "logs"),
		CgroupMount: filepath.Join(m.dir, "cgroup"), ProcMount: filepath.Join(m.dir, "proc"),
		PodsCgroup: "/pods", CgroupOfPod: func(pod *v1.Pod) string { return "/pods/" + string(pod.UID) },
	})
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

// cgroup is what a cgroup uses. Half its page cache is inactive. If it has a
// memory limit, it has a CPU limit too.
type cgroup struct {
	cpu               time.Duration
	anon, file, limit int
}

func (m *machine) setCgroup(path string, c cgroup) {
	if m.unified {
		limit, quota := "max", "max"
		if c.limit > 0 {
			limit, quota = fmt.Sprint(c.limit), "20000"
		}
		m.write("cgroup"+path, map[string]string{
			"cpu.stat": fmt.Sprintf("usage_usec %d\nnr_periods 30\nnr_throttled 20\nthrottled_usec 1500000\nnovel 0.5\n", c.cpu.Microseconds()),
			"cpu.max":  quota + " 100000\n", "memory.current": fmt.Sprintln(c.anon + c.file), "memory.max": limit + "\n",
			"memory.stat":   fmt.Sprintf("anon %d\nfile %d\ninactive_file %d\npgfault 11\npgmajfault 1\n", c.anon, c.file, c.file/2),
			"memory.events": "oom 9\noom_kill 2\n", "pids.current": "3\n", "cgroup.procs": "42\n43\n",
		})
		return
	}
	limit, quota := "9223372036854771712", "-1"
	if c.limit > 0 {
		limit, quota = fmt.Sprint(c.limit), "20000"
	}
	m.write("cgroup/cpuacct"+path, map[string]string{"cpuacct.usage": fmt.Sprintln(c.cpu.Nanoseconds())})
	m.write("cgroup/cpu"+path, map[string]string{
		"cpu.stat": "nr_periods 30\nnr_throttled 20\nthrottled_time 1500000000\n", "cpu.cfs_quota_us": quota + "\n", "cpu.cfs_period_us": "100000\n",
	})
	m.write("cgroup/memory"+path, map[string]string{
		"memory.usage_in_bytes": fmt.Sprintln(c.anon + c.file), "memory.limit_in_bytes": limit + "\n",
		"memory.stat": fmt.Sprintf("rss 1\ncache 1\ninactive_file 1\ntotal_rss %d\ntotal_cache %d\ntotal_inactive_file %d\ntotal_pgfault 11\ntotal_pgmajfault 1\n",
			c.anon, c.file, c.file/2),
		"memory.oom_control": "under_oom 0\noom_kill 2\n", "cgroup.procs": "42\n43\n",
	})
	m.write("cgroup/pids"+path, map[string]string{"pids.current": "3\n"})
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

// scrape returns a collector's series in the text format, without comments.
func scrape(collector prometheus.Collector) ([]string, error) {
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(collector)
	families, err := registry.Gather()
	var text strings.Builder
	for _, family := range families {
		_, _ = expfmt.MetricFamilyToText(&text, family)
	}
	lines := strings.Split(strings.TrimSpace(text.String()), "\n")
	return slices.DeleteFunc(lines, func(line string) bool { return strings.HasPrefix(line, "#") }), err
}
