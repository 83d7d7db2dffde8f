package stats_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/node/stats"
	"github.com/nodekit/nodekit/test/testbed/check"
)

var emptyLabels = regexp.MustCompile(`container="",|,\w+=""`)

// cadvisor returns the series that have a part, without empty labels and the prefix
// container_. The time at which a bubble starts is "now".
func (m *machine) cadvisor(t *testing.T, part string) (series []string) {
	t.Helper()
	all, err := scrape(t, m.ContainerMetrics())
	check.Must(t, err)
	for _, line := range all {
		line = strings.Replace(emptyLabels.ReplaceAllString(line, ""), " 946684800000", " now", 1)
		if strings.Contains(line, part) {
			series = append(series, strings.TrimPrefix(line, "container_"))
		}
	}
	return series
}

// ofMain is cadvisor for the container "main", without the labels that identify it.
func (m *machine) ofMain(t *testing.T, id string) []string {
	t.Helper()
	var blanks []string
	for _, label := range []string{
		`container="main"`, fmt.Sprintf("id=%q", m.containerCgroup("uid", id)), `image="busybox"`, fmt.Sprintf("name=%q", id), `namespace="ns"`, `pod="web"`,
	} {
		blanks = append(blanks, label, "")
	}
	series := m.cadvisor(t, `container="main"`)
	for i, line := range series {
		words := strings.FieldsFunc(strings.NewReplacer(blanks...).Replace(line), func(r rune) bool { return strings.ContainsRune("{,} ", r) })
		series[i] = strings.Join(words, " ")
	}
	return slices.Sorted(slices.Values(series))
}

func TestEverySeriesOfAContainer(t *testing.T) {
	onEachLayout(t, func(t *testing.T, m *machine) {
		_, id := m.addUsualPod("web", "uid")
		want := []string{
			`cpu_usage_seconds_total cpu="total" 2.5 now`, `cpu_user_seconds_total 2 now`, `cpu_system_seconds_total 0.5 now`,
			`cpu_cfs_periods_total 30 now`, `cpu_cfs_throttled_periods_total 20 now`, `cpu_cfs_throttled_seconds_total 1.5 now`,
			`spec_cpu_quota 20000`, `spec_cpu_period 100000`, `spec_cpu_shares 28`,

			`memory_usage_bytes 180 now`, `memory_max_usage_bytes 900 now`, `memory_working_set_bytes 140 now`,
			`memory_rss 100 now`, `memory_cache 80 now`, `memory_kernel_usage 21 now`, `memory_mapped_file 22 now`, `memory_swap 30 now`,
			`memory_total_active_file_bytes 23 now`, `memory_total_inactive_file_bytes 40 now`, `memory_failcnt 4 now`, `oom_events_total 2 now`,
			`memory_failures_total failure_type="pgfault" scope="hierarchy" 11 now`,
			`memory_failures_total failure_type="pgmajfault" scope="hierarchy" 1 now`,
			`spec_memory_limit_bytes 1000`, `spec_memory_reservation_limit_bytes 0`,

			`processes 2 now`, `threads 3 now`, `threads_max 50 now`, `file_descriptors 3 now`, `sockets 1 now`,
			`ulimits_soft ulimit="max_open_files" 1024 now`, `start_time_seconds 9.4668479e+08`, `last_seen 9.466848e+08 now`,

			`fs_reads_bytes_total device="/dev/sda" 4096 now`, `fs_writes_bytes_total device="/dev/sda" 8192 now`,
			`fs_reads_total device="/dev/sda" 1 now`, `fs_writes_total device="/dev/sda" 2 now`,
			`blkio_device_usage_total device="/dev/sda" major="8" minor="0" operation="Read" 4096 now`,
			`blkio_device_usage_total device="/dev/sda" major="8" minor="0" operation="Write" 8192 now`,
		}
		if m.unified {
			want = append(want,
				`memory_failures_total failure_type="pgfault" scope="container" 11 now`,
				`memory_failures_total failure_type="pgmajfault" scope="container" 1 now`,
				`spec_memory_swap_limit_bytes 70`,
				`pressure_cpu_waiting_seconds_total 2 now`, `pressure_cpu_stalled_seconds_total 1 now`,
				`pressure_memory_waiting_seconds_total 4 now`, `pressure_memory_stalled_seconds_total 3 now`,
				`pressure_io_waiting_seconds_total 6 now`, `pressure_io_stalled_seconds_total 5 now`)
		} else {
			want = append(want,
				`memory_failures_total failure_type="pgfault" scope="container" 7 now`,
				`memory_failures_total failure_type="pgmajfault" scope="container" 0 now`,
				`spec_memory_swap_limit_bytes 1070`,
				`blkio_device_usage_total device="/dev/sda" major="8" minor="0" operation="Total" 12288 now`)
		}
		check.Equal(t, "series", m.ofMain(t, id), slices.Sorted(slices.Values(want)))
		check.Equal(t, "calls to the runtime", m.runtime.Calls(), 0)
	})
}

func TestSeriesOfPodsAndTheNode(t *testing.T) {
	onEachLayout(t, func(t *testing.T, m *machine) {
		m.addUsualPod("web", "uid")
		got := m.cadvisor(t, "")
		const ids = `{boot_id="b",machine_id="m",system_uuid="s"} `
		expectSeries(t, got,
			`spec_memory_limit_bytes{id="/pods/uid",namespace="ns",pod="web"} 0`,
			`threads_max{id="/pods/uid",namespace="ns",pod="web"} 0 now`,
			`network_receive_bytes_total{id="/pods/uid",image="busybox",interface="eth0",namespace="ns",pod="web"} 1 now`,
			`network_transmit_packets_dropped_total{id="/pods/uid",image="busybox",interface="eth0",namespace="ns",pod="web"} 8 now`,
			`memory_working_set_bytes{id="/pods"} 5000 now`,
			`network_receive_bytes_total{id="/",interface="eth0"} 1000 now`,
			`memory_working_set_bytes{id="/"} 6.5e+06 now`, `memory_swap{id="/"} 102400 now`, `spec_memory_limit_bytes{id="/"} 1.024e+07`,
			`fs_reads_total{device="/dev/sda",id="/"} 1 now`,
			`machine_cpu_cores`+ids+`2`, `machine_cpu_physical_cores`+ids+`1`, `machine_cpu_sockets`+ids+`1`,
			`machine_memory_bytes`+ids+`1.024e+07`, `machine_swap_bytes`+ids+`512000`, `machine_scrape_error 0`, `scrape_error 0`)
		for _, unwanted := range []string{`cfs_periods_total{id="/pods/uid"`, `processes{id=`, "veth", `"lo"`, "server:"} {
			check.Equal(t, "series with "+unwanted, m.cadvisor(t, unwanted), nil)
		}

		var want []string
		for _, series := range []string{
			"inodes_free some", "inodes_total some", "io_current 18 now", "io_time_seconds_total 19 now", "io_time_weighted_seconds_total 20.5 now",
			"limit_bytes some", "read_seconds_total 13 now", "reads_merged_total 11 now", "reads_total 10 now", "sector_reads_total 12 now",
			"sector_writes_total 16 now", "usage_bytes some", "write_seconds_total 17 now", "writes_merged_total 15 now", "writes_total 14 now",
		} {
			want = append(want, "fs_"+strings.Replace(series, " ", `{device="/dev/sda1",id="/"} `, 1))
		}
		check.Equal(t, "the filesystem's series", m.cadvisor(t, "/dev/sda1"), want)

		m.write("sys/devices/system/cpu", map[string]string{"online": "0\n"})
		expectSeries(t, m.cadvisor(t, "machine_"), `machine_cpu_cores`+ids+`1`)
	})
}

// A scraper refuses a series that comes twice.
func TestNothingIsListedTwice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMachine(t, v2Systemd, func(o *stats.Options) {
			o.QOSCgroups = []string{"/pods/burstable", "/pods/absent"}
			o.SystemCgroups = map[string]string{"kubelet": "/daemons", "runtime": "/daemons", "misc": "/"}
		})
		m.setCgroup("/pods/burstable", cgroup{anon: 1})
		m.setCgroup("/daemons", cgroup{anon: 2})
		m.write("proc", map[string]string{"self/mountinfo": "1 0 8:0 / " + m.dir + " rw - xfs /dev/sda rw\n"})
		check.Equal(t, "cgroups", m.cadvisor(t, "memory_rss"), []string{
			`memory_rss{id="/"} 5e+06 now`, `memory_rss{id="/daemons"} 2 now`, `memory_rss{id="/pods"} 4000 now`, `memory_rss{id="/pods/burstable"} 1 now`,
		})
		check.Equal(t, "reads of a whole disk", m.cadvisor(t, `reads_total{device="/dev/sda",id="/"}`), []string{
			`fs_reads_total{device="/dev/sda",id="/"} 9 now`, `fs_sector_reads_total{device="/dev/sda",id="/"} 9 now`,
		})
	})
}

func TestWhatTheKernelLacksHasNoSeries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMachine(t, v2Systemd)
		_, id := m.addPod("web", "uid")
		m.write("cgroup"+m.containerCgroup("uid", id), map[string]string{
			"cpu.stat": "usage_usec 1000000\n", "memory.stat": "anon 5\n", "memory.current": "5\n", "memory.max": "max\n",
		})
		check.Equal(t, "series", m.ofMain(t, id), []string{
			`cpu_usage_seconds_total cpu="total" 1 now`, `last_seen 9.466848e+08 now`, `memory_rss 5 now`, `memory_usage_bytes 5 now`,
			`memory_working_set_bytes 5 now`, `spec_memory_limit_bytes 0`, `start_time_seconds 9.4668479e+08`,
		})
	})
}

func TestProcessesAreCountedInFull(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMachine(t, v2Systemd)
		_, id := m.addUsualPod("web", "uid")
		// All but two have ended since they were listed, and the list takes several reads.
		m.write("cgroup"+m.containerCgroup("uid", id), map[string]string{"cgroup.procs": "", "init.scope/cgroup.procs": "42\n", "a/b/cgroup.procs": strings.Repeat("99999\n", 2000) + "43\n"})
		for fd := 1; fd <= 500; fd++ {
			check.Must(t, os.Symlink("socket:[1]", filepath.Join(m.dir, "proc/43/fd", fmt.Sprint(fd))))
		}
		expectSeries(t, m.ofMain(t, id), "processes 2002 now", "file_descriptors 503 now", "sockets 501 now")
	})
}

func TestANewInstanceOfAContainerIsFound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMachine(t, v2Systemd)
		_, first := m.addUsualPod("web", "uid")
		expectSeries(t, m.ofMain(t, first), `cpu_usage_seconds_total cpu="total" 2.5 now`)
		const second = "abc"
		status := m.pods.Get("uid").Status.DeepCopy()
		status.ContainerStatuses[0].ContainerID = "cri://" + second
		m.pods.SetStatus("uid", status)
		m.setCgroup(m.containerCgroup("uid", second), cgroup{cpu: time.Second})
		expectSeries(t, m.ofMain(t, second), `cpu_usage_seconds_total cpu="total" 1 now`)
	})
}

// A pod with NET_ADMIN names its own interfaces.
func TestAnInterfacesNameStaysALabel(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMachine(t, v2Systemd)
		m.addUsualPod("web", "uid")
		m.write("proc/42/net", map[string]string{"dev": strings.Replace(fmt.Sprintf(interfaces, 1), "eth0", "a\"}\\\xff", 1)})
		check.Equal(t, "series", m.cadvisor(t, `receive_bytes_total{id="/pods/uid"`), []string{
			`network_receive_bytes_total{id="/pods/uid",image="busybox",interface="a\"}\\` + "\uFFFD" + `",namespace="ns",pod="web"} 1 now`,
		})
	})
}

func TestAPodsTrafficIsOneSeriesWhicheverContainersRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMachine(t, v2Systemd)
		m.addUsualPod("web", "uid")
		const traffic = `receive_bytes_total{id="/pods/uid"`
		before := m.cadvisor(t, traffic)
		status := m.pods.Get("uid").Status.DeepCopy()
		status.ContainerStatuses[0].Name, status.ContainerStatuses[0].Image = "proxy", "envoy"
		m.pods.SetStatus("uid", status)
		check.Equal(t, "series while only another container runs", m.cadvisor(t, traffic), before)
	})
}

func TestACoveredFilesystemDoesNotGetTheFiguresOfTheOneOnTop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMachine(t, v2Systemd)
		m.write("proc", map[string]string{"self/mountinfo": fmt.Sprintf("1 0 8:1 / %[1]s rw - ext4 /dev/sda1 rw\n2 1 8:2 / %[1]s rw - xfs /dev/sda2 rw\n", m.dir)})
		check.Equal(t, "series", m.cadvisor(t, "fs_limit_bytes"), []string{`fs_limit_bytes{device="/dev/sda2",id="/"} some`})
	})
}

func TestAPodKeepsItsSeriesWhileItsContainerIsDown(t *testing.T) {
	onEachLayout(t, func(t *testing.T, m *machine) {
		m.addUsualPod("web", "uid")
		// Process 42 is the runtime's, and 43 the sandbox's.
		m.write("proc/43/net", map[string]string{"dev": fmt.Sprintf(interfaces, 7)})
		for process, namespace := range map[string]string{"self": "net:[1]", "42": "net:[1]", "43": "net:[2]"} {
			check.Must(t, os.MkdirAll(filepath.Join(m.dir, "proc", process, "ns"), 0o755))
			check.Must(t, os.Symlink(namespace, filepath.Join(m.dir, "proc", process, "ns/net")))
		}
		m.pods.SetStatus("uid", &v1.PodStatus{Conditions: []v1.PodCondition{{Type: v1.PodReadyToStartContainers, Status: v1.ConditionTrue}}})
		expectSeries(t, m.cadvisor(t, `pod="web"`),
			`oom_events_total{id="/pods/uid",namespace="ns",pod="web"} 2 now`,
			`network_receive_bytes_total{id="/pods/uid",image="busybox",interface="eth0",namespace="ns",pod="web"} 7 now`)
		check.Equal(t, "pods in the summary", len(m.summary("").Pods), 0)

		m.pods.SetStatus("uid", &v1.PodStatus{})
		check.Equal(t, "series without a sandbox", m.cadvisor(t, `pod="web"`), nil)
	})
}
