package stats_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/node/server"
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
		got, err := scrape(t, m.ResourceMetrics())
		check.Must(t, err)
		check.Equal(t, "series", got, []string{
			`container_cpu_usage_seconds_total{container="main",namespace="ns",pod="web"} 2.5 946684800000`,
			`container_memory_working_set_bytes{container="main",namespace="ns",pod="web"} 140 946684800000`,
			`container_start_time_seconds{container="main",namespace="ns",pod="web"} 9.4668479e+08`,
			`container_swap_limit_bytes{container="main",namespace="ns",pod="web"} 70 946684800000`,
			`container_swap_usage_bytes{container="main",namespace="ns",pod="web"} 30 946684800000`,
			`node_cpu_usage_seconds_total 50 946684800000`,
			`node_memory_working_set_bytes 6.5e+06 946684800000`,
			`node_swap_usage_bytes 102400 946684800000`,
			`pod_cpu_usage_seconds_total{namespace="ns",pod="web"} 3 946684800000`,
			`pod_memory_working_set_bytes{namespace="ns",pod="web"} 400 946684800000`,
			`pod_swap_usage_bytes{namespace="ns",pod="web"} 30 946684800000`,
			`resource_scrape_error 0`,
		})
		check.Equal(t, "calls to the runtime", m.runtime.Calls(), 0)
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
			got, err := scrape(t, m.ResourceMetrics())
			check.Must(t, err)
			expectSeries(t, got,
				`container_cpu_usage_seconds_total{container="main",namespace="ns",pod="`+name+`"} 4 7000`,
				`container_memory_working_set_bytes{container="main",namespace="ns",pod="`+name+`"} 77 8000`)
			_, err = scrape(t, m.ContainerMetrics())
			check.Must(t, err)
		}
	})
}

func TestAContainerThatJustEndedIsNoError(t *testing.T) {
	onEachLayout(t, func(t *testing.T, m *machine) {
		_, id := m.addPod("web", "uid")
		check.Must(t, m.runtime.Exit(id, critest.Exit{}))
		got, err := scrape(t, m.ResourceMetrics())
		check.Must(t, err)
		check.Equal(t, "series", got, []string{
			"node_cpu_usage_seconds_total 50 946684800000", "node_memory_working_set_bytes 6.5e+06 946684800000",
			"node_swap_usage_bytes 102400 946684800000", "resource_scrape_error 0",
		})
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

		var text strings.Builder
		err := m.ResourceMetrics().(server.TextCollector).CollectText(&text)
		got := strings.Split(text.String(), "\n")
		if err == nil || !strings.Contains(err.Error(), "damaged/memory.current") || !strings.Contains(err.Error(), "asking the runtime") {
			t.Errorf("got %v, want both failures", err)
		}
		expectSeries(t, got, "resource_scrape_error 1", `pod_memory_working_set_bytes{namespace="ns",pod="web"} 400 946684800000`)
		check.Equal(t, "the wait", time.Since(bubbleStart), 5*time.Second)

		registry := prometheus.NewRegistry()
		registry.MustRegister(m.ResourceMetrics())
		_, err = registry.Gather()
		check.Contains(t, "a registry's error", fmt.Sprint(err), "damaged/memory.current")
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
			got, err := scrape(t, m.ResourceMetrics())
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
	got, err := scrape(t, stats.ProbeMetrics(slices.Values([]prober.Stats{probe("old", 1, 0), probe("new", 0, 3)})))
	check.Must(t, err)
	for i := range got {
		got[i] = strings.Replace(got[i], `container="main",namespace="ns",pod="web",`, "", 1)
	}
	check.Equal(t, "series", got, []string{
		`prober_probe_duration_seconds_bucket{probe_type="Liveness",le="+Inf"} 8`,
		`prober_probe_duration_seconds_bucket{probe_type="Liveness",le="0.5"} 4`,
		`prober_probe_duration_seconds_count{probe_type="Liveness"} 8`,
		`prober_probe_duration_seconds_sum{probe_type="Liveness"} 2`,
		`prober_probe_total{pod_uid="new",probe_type="Liveness",result="successful"} 2`,
		`prober_probe_total{pod_uid="new",probe_type="Liveness",result="unknown"} 3`,
		`prober_probe_total{pod_uid="old",probe_type="Liveness",result="failed"} 1`,
		`prober_probe_total{pod_uid="old",probe_type="Liveness",result="successful"} 2`,
	})
}
