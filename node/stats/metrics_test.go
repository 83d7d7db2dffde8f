package stats_test

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/node/stats"
	"github.com/nodekit/nodekit/prober"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func onEachLayout(t *testing.T, test func(*testing.T, *machine)) {
	for _, l := range layouts {
		t.Run(l.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { test(t, newMachine(t, l)) })
		})
	}
}

func expectSeries(t *testing.T, got []string, want ...string) {
	t.Helper()
	for _, series := range want {
		if !slices.Contains(got, series) {
			t.Errorf("%s is not among:\n%s", series, strings.Join(got, "\n"))
		}
	}
}

func TestResourceMetrics(t *testing.T) {
	onEachLayout(t, func(t *testing.T, m *machine) {
		m.addUsualPod("web", "uid")
		got, err := scrape(m.ResourceMetrics())
		check.Must(t, err)
		check.Equal(t, "series", got, []string{
			`container_cpu_usage_seconds_total{container="main",namespace="ns",pod="web"} 2.5 946684800000`,
			`container_memory_working_set_bytes{container="main",namespace="ns",pod="web"} 140 946684800000`,
			`container_start_time_seconds{container="main",namespace="ns",pod="web"} 9.4668479e+08`,
			`node_cpu_usage_seconds_total 50 946684800000`,
			`node_memory_working_set_bytes 6.5e+06 946684800000`,
			`pod_cpu_usage_seconds_total{namespace="ns",pod="web"} 3 946684800000`,
			`pod_memory_working_set_bytes{namespace="ns",pod="web"} 400 946684800000`,
			`resource_scrape_error 0`,
		})
		check.Equal(t, "calls to the runtime", m.runtime.Calls(), 0)
	})
}

func TestContainerMetrics(t *testing.T) {
	onEachLayout(t, func(t *testing.T, m *machine) {
		_, id := m.addUsualPod("web", "uid")
		got, err := scrape(m.ContainerMetrics())
		check.Must(t, err)
		identity := fmt.Sprintf(`id=%q,image="busybox",name=%q,namespace="ns",pod="web"`, m.containerCgroup("uid", id), id)
		short, emptyLabels := strings.NewReplacer(identity, "…", " 946684800000", " now"), regexp.MustCompile(`container="",|,\w+=""`)
		for i := range got {
			got[i] = emptyLabels.ReplaceAllString(short.Replace(got[i]), "")
		}
		expectSeries(t, got,
			`container_cpu_usage_seconds_total{container="main",cpu="total",…} 2.5 now`,
			`container_cpu_cfs_periods_total{container="main",…} 30 now`,
			`container_cpu_cfs_throttled_periods_total{container="main",…} 20 now`,
			`container_cpu_cfs_throttled_seconds_total{container="main",…} 1.5 now`,
			`container_spec_cpu_quota{container="main",…} 20000`,
			`container_spec_cpu_period{container="main",…} 100000`,
			`container_memory_usage_bytes{container="main",…} 180 now`,
			`container_memory_working_set_bytes{container="main",…} 140 now`,
			`container_memory_rss{container="main",…} 100 now`,
			`container_memory_cache{container="main",…} 80 now`,
			`container_spec_memory_limit_bytes{container="main",…} 1000`,
			`container_oom_events_total{container="main",…} 2 now`,
			`container_spec_memory_limit_bytes{id="/pods/uid",namespace="ns",pod="web"} 0`,
			`container_network_receive_bytes_total{id="/pods/uid",image="busybox",interface="eth0",namespace="ns",pod="web"} 1 now`,
			`container_network_transmit_packets_dropped_total{id="/pods/uid",image="busybox",interface="eth0",namespace="ns",pod="web"} 8 now`,
			`container_network_receive_bytes_total{id="/",interface="eth0"} 1000 now`,
			`container_memory_working_set_bytes{id="/"} 6.5e+06 now`,
			`container_memory_working_set_bytes{id="/pods"} 5000 now`,
			`machine_cpu_cores 2`, `machine_memory_bytes 1.024e+07`, `container_scrape_error 0`)
		for _, series := range got {
			if strings.Contains(series, `cfs_periods_total{id="/pods/uid"`) || strings.Contains(series, "veth") || strings.Contains(series, `"lo"`) {
				t.Errorf("unwanted series %s", series)
			}
		}
	})
}

func TestRuntimeStandsInForCgroups(t *testing.T) {
	onEachLayout(t, func(t *testing.T, m *machine) {
		for _, name := range []string{"no-cgroup", "empty-cgroup"} {
			_, id := m.addPod(name, types.UID(name))
			if name == "empty-cgroup" {
				m.setCgroup("/pods/"+name, cgroup{cpu: time.Second})
				m.setCgroup(m.containerCgroup(types.UID(name), id), cgroup{})
			}
			check.Must(t, m.runtime.SetContainerStats(id, &runtimeapi.ContainerStats{
				Cpu:    &runtimeapi.CpuUsage{Timestamp: 7e9, UsageCoreNanoSeconds: &runtimeapi.UInt64Value{Value: 4e9}},
				Memory: &runtimeapi.MemoryUsage{Timestamp: 8e9, WorkingSetBytes: &runtimeapi.UInt64Value{Value: 77}},
			}))
			got, err := scrape(m.ResourceMetrics())
			check.Must(t, err)
			expectSeries(t, got,
				`container_cpu_usage_seconds_total{container="main",namespace="ns",pod="`+name+`"} 4 7000`,
				`container_memory_working_set_bytes{container="main",namespace="ns",pod="`+name+`"} 77 8000`)
			_, err = scrape(m.ContainerMetrics())
			check.Must(t, err)
		}
	})
}

func TestAContainerThatJustEndedIsNoError(t *testing.T) {
	onEachLayout(t, func(t *testing.T, m *machine) {
		_, id := m.addPod("web", "uid")
		check.Must(t, m.runtime.Exit(id, critest.Exit{}))
		got, err := scrape(m.ResourceMetrics())
		check.Must(t, err)
		check.Equal(t, "series", got, []string{"node_cpu_usage_seconds_total 50 946684800000", "node_memory_working_set_bytes 6.5e+06 946684800000", "resource_scrape_error 0"})
	})
}

func TestFailuresCostOnlyTheirOwnSeries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMachine(t, v2Systemd)
		m.addUsualPod("web", "uid")
		m.addUsualPod("damaged", "damaged")
		m.write("cgroup/pods/damaged", map[string]string{"memory.current": "lots"})
		m.addPod("in-a-vm", "vm")
		critest.Before(m.runtime, func(ctx context.Context, _ *runtimeapi.StreamContainerStatsRequest) error { return critest.Hang(ctx) })

		got, err := scrape(m.ResourceMetrics())
		if err == nil || !strings.Contains(err.Error(), "damaged/memory.current") || !strings.Contains(err.Error(), "asking the runtime") {
			t.Errorf("got %v, want both failures", err)
		}
		expectSeries(t, got, "resource_scrape_error 1", `pod_memory_working_set_bytes{namespace="ns",pod="web"} 400 946684800000`)
		check.Equal(t, "the wait", time.Since(bubbleStart), 5*time.Second)
	})
}

func TestANameMeansThePodThatIsWanted(t *testing.T) {
	for _, removed := range []types.UID{"a", "z"} {
		synctest.Test(t, func(t *testing.T) {
			m := newMachine(t, v1Cgroupfs)
			m.addUsualPod("web", removed)
			m.pods.Remove(removed)
			m.addUsualPod("web", "new")
			m.setCgroup("/pods/new", cgroup{cpu: time.Second})
			got, err := scrape(m.ResourceMetrics())
			check.Must(t, err)
			expectSeries(t, got, `pod_cpu_usage_seconds_total{namespace="ns",pod="web"} 1 946684800000`)
		})
	}
}

func TestProbeMetrics(t *testing.T) {
	probe := func(uid types.UID, failed, errored uint64) prober.Stats {
		return prober.Stats{
			Namespace: "ns", Pod: "web", PodUID: uid, Container: "main", Kind: prober.Liveness,
			Passed: 2, Failed: failed, Errored: errored, Duration: time.Second, Buckets: map[float64]uint64{0.5: 2},
		}
	}
	got, err := scrape(stats.ProbeMetrics(slices.Values([]prober.Stats{probe("old", 1, 0), probe("new", 0, 3)})))
	check.Must(t, err)
	for i := range got {
		got[i] = strings.Replace(got[i], `container="main",namespace="ns",pod="web",`, "", 1)
	}
	check.Equal(t, "series", got, []string{
		`prober_probe_duration_seconds_bucket{probe_type="Liveness",le="0.5"} 4`,
		`prober_probe_duration_seconds_bucket{probe_type="Liveness",le="+Inf"} 8`,
		`prober_probe_duration_seconds_sum{probe_type="Liveness"} 2`,
		`prober_probe_duration_seconds_count{probe_type="Liveness"} 8`,
		`prober_probe_total{pod_uid="new",probe_type="Liveness",result="successful"} 2`,
		`prober_probe_total{pod_uid="new",probe_type="Liveness",result="unknown"} 3`,
		`prober_probe_total{pod_uid="old",probe_type="Liveness",result="failed"} 1`,
		`prober_probe_total{pod_uid="old",probe_type="Liveness",result="successful"} 2`,
	})
}

func BenchmarkResourceMetrics(b *testing.B) {
	m := newMachine(b, v2Systemd)
	for i := range 110 {
		m.addUsualPod(fmt.Sprint(i), types.UID(fmt.Sprint(i)))
	}
	for b.Loop() {
		_, err := scrape(m.ResourceMetrics())
		check.Must(b, err)
	}
}
