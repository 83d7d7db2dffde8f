//go:build e2e

package parity

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	dto "github.com/prometheus/client_model/go"

	"github.com/nodekit/nodekit/test/testbed"
)

const (
	ownPath      = "/metrics"
	cadvisorPath = "/metrics/cadvisor"
	resourcePath = "/metrics/resource"
	probesPath   = "/metrics/probes"
	slisPath     = "/metrics/slis"
)

var allPaths = []string{ownPath, cadvisorPath, resourcePath, probesPath, slisPath}

// readByMixin is what the rules and dashboards of kubernetes-mixin read from kubelets. The manual
// can't excuse any of these families.
var readByMixin = map[string][]string{
	ownPath: strings.Fields(`
		kubelet_node_name kubelet_running_pods kubelet_running_containers kubernetes_build_info kubelet_evictions
		kubelet_pleg_relist_duration_seconds kubelet_pleg_relist_interval_seconds
		kubelet_pod_start_duration_seconds kubelet_pod_worker_duration_seconds kubelet_cgroup_manager_duration_seconds
		kubelet_runtime_operations_total kubelet_runtime_operations_errors_total kubelet_runtime_operations_duration_seconds
		storage_operation_duration_seconds volume_manager_total_volumes
		kubelet_volume_stats_available_bytes kubelet_volume_stats_capacity_bytes kubelet_volume_stats_used_bytes
		kubelet_volume_stats_inodes kubelet_volume_stats_inodes_free kubelet_volume_stats_inodes_used
		kubelet_certificate_manager_client_ttl_seconds kubelet_certificate_manager_client_expiration_renew_errors
		kubelet_certificate_manager_server_ttl_seconds kubelet_server_expiration_renew_errors
		rest_client_requests_total rest_client_request_duration_seconds
		process_cpu_seconds_total process_resident_memory_bytes go_goroutines`),
	cadvisorPath: strings.Fields(`
		container_cpu_usage_seconds_total container_cpu_cfs_periods_total container_cpu_cfs_throttled_periods_total
		container_memory_working_set_bytes container_memory_rss container_memory_cache container_memory_swap
		container_network_receive_bytes_total container_network_receive_packets_total container_network_receive_packets_dropped_total
		container_network_transmit_bytes_total container_network_transmit_packets_total container_network_transmit_packets_dropped_total
		container_fs_reads_total container_fs_reads_bytes_total container_fs_writes_total container_fs_writes_bytes_total`),
}

// scrapes has a page for each path.
type scrapes map[string]page

// TestMetrics compares what the agents serve. Counts need each to have run the workload itself.
// Usage is compared on the very same containers, which the kubelet takes over between two of
// the agent's scrapes.
func TestMetrics(t *testing.T) {
	testbed.DiffersFromKubelet(t, "the test runs both agents itself")
	notServed := readNotServed(t)
	w := newWorkload(t)
	node := w.node

	node.StartAgent(t)
	pods := w.play(t)
	agents := scrapeWhen(t, node, hasCounts, hasProbes, hasChecks, hasUsage)

	node.StopAgent(t)
	node.StartKubelet(t)
	between := scrapeWhen(t, node, hasUsage)
	node.StopAgent(t)
	node.StartAgent(t)
	after := scrapeWhen(t, node, hasUsage)

	remove(t, pods...)
	scrapeWhen(t, node, hasNoVolumes)
	node.StopAgent(t)
	node.StartKubelet(t)
	w.play(t)
	kubelets := scrapeWhen(t, node, hasKubeletsCounts, hasProbes, hasChecks)
	kubelets[cadvisorPath], kubelets[resourcePath] = between[cadvisorPath], between[resourcePath]

	// Each release of Go has settings of its own, and a request is retried only by chance.
	maps.DeleteFunc(kubelets[ownPath], func(family string, _ *dto.MetricFamily) bool {
		return strings.HasPrefix(family, "go_godebug_") || family == "rest_client_request_retries_total"
	})

	var allGaps []gap
	for _, path := range allPaths {
		gaps := findGaps(kubelets[path], agents[path], identify)
		allGaps = append(allGaps, gaps...)
		t.Run(strings.TrimPrefix(strings.TrimPrefix(path, "/metrics/"), "/"), func(t *testing.T) {
			if len(kubelets[path]) == 0 {
				t.Fatal("the kubelet serves nothing here")
			}
			checkGaps(t, gaps, notServed)
			compareConstants(t, kubelets[path], agents[path])
			if path == cadvisorPath || path == resourcePath {
				compareUsage(t, agents[path], between[path], after[path])
			}
		})
	}
	t.Run("manual", func(t *testing.T) { checkManual(t, notServed, agents, allGaps) })
}

// scrapeWhen returns the first scrapes that meet the conditions. The kubelet's lag by seconds.
func scrapeWhen(t *testing.T, node *testbed.Node, conditions ...func(scrapes) error) scrapes {
	t.Helper()
	client, s := node.HTTPClient(t, "admin", "system:masters"), scrapes{}
	testbed.Eventually(t, "the metrics to show the pods", func(ctx context.Context) (err error) {
		// /metrics comes last too, so that it counts the requests for the others.
		for _, path := range append(slices.Clone(allPaths), ownPath) {
			if s[path], err = fetch(ctx, client, node.URL()+path); err != nil {
				return err
			}
		}
		for _, holds := range conditions {
			err = errors.Join(err, holds(s))
		}
		if err != nil {
			time.Sleep(time.Second) // Scrapes are costly.
		}
		return err
	})
	return s
}

func (p page) has(want map[selector]float64) (err error) {
	for _, s := range slices.Sorted(maps.Keys(want)) {
		switch got, found := p.sum(s); {
		case !found:
			err = errors.Join(err, fmt.Errorf("%s is missing", s))
		case want[s] != anyCount && got != want[s]:
			err = errors.Join(err, fmt.Errorf("%s is %v, want %v", s, got, want[s]))
		}
	}
	return err
}

func hasCounts(s scrapes) error {
	return errors.Join(s[ownPath].has(counts), s[ownPath].has(ownCounts))
}

func hasKubeletsCounts(s scrapes) error {
	want := maps.Clone(counts)
	for _, series := range mayCountRefusedPod {
		if got, _ := s[ownPath].sum(series); got == want[series]+1 {
			want[series] = got
		}
	}
	return s[ownPath].has(want)
}

func hasProbes(s scrapes) error {
	return s[probesPath].has(map[selector]float64{
		`prober_probe_total{probe_type="Startup",result="successful"}`:   1,
		`prober_probe_total{probe_type="Liveness",result="successful"}`:  anyCount,
		`prober_probe_total{probe_type="Readiness",result="successful"}`: anyCount,
	})
}

func hasChecks(s scrapes) error {
	return s[slisPath].has(map[selector]float64{
		`kubernetes_healthcheck{name="ping"}`:                             1,
		`kubernetes_healthcheck{name="log"}`:                              1,
		`kubernetes_healthcheck{name="syncloop"}`:                         1,
		`kubernetes_healthchecks_total{name="syncloop",status="success"}`: anyCount,
	})
}

func hasUsage(s scrapes) error {
	want := map[selector]float64{}
	for _, labels := range []string{`container="holder"`, `container="server"`, `pod="restarted",container="main"`, `pod="pulled",container="main"`, `pod="pinned",container="main"`} {
		want[selector("container_cpu_usage_seconds_total{"+labels+"}")] = anyCount
	}
	return errors.Join(s[cadvisorPath].has(want), s[resourcePath].has(want))
}

func hasNoVolumes(s scrapes) error {
	if count, _ := s[ownPath].sum("volume_manager_total_volumes"); count > 0 {
		return fmt.Errorf("%v volumes are left", count)
	}
	return nil
}

// byChanceIn has the labels whose values say nothing of the agent, or need not recur in another run.
var byChanceIn = map[selector][]string{
	"*":                     {"uid", "pod_uid"},
	"*_version_info":        {"cadvisorRevision", "cadvisorVersion", "dockerVersion"},
	"go_info":               {"version"},
	"kubernetes_build_info": {"build_date", "git_commit", "git_tree_state", "git_version", "go_version"},
	"prober_probe_total":    {"result"},
	"rest_client_*":         {"code"},
	"dra_operations_*":      {"is_error"}, // The kubelet's is the wrong way round.
	// The devices are all the host's.
	"container_*": {"device", "major", "minor"},
}

// dropCgroup removes the labels that tell a pod from its sandbox, and one cgroup of the host's
// from another. It keeps those of a container and of the node.
func dropCgroup(labels map[string]string) {
	if labels["container"] != "" || labels["id"] == "/" {
		return
	}
	delete(labels, "id")
	delete(labels, "name")
	delete(labels, "image")
}

// identify returns the labels by which a series of the kubelet's is found among the agent's.
func identify(family string, labels map[string]string) map[string]string {
	// A failed call of any other kind is a race that the kubelet has lost.
	if family == "kubelet_runtime_operations_errors_total" && labels["operation_type"] != "pull_image" {
		return nil
	}
	if labels["status"] == "fail-unknown" {
		return nil
	}
	if strings.HasPrefix(family, "container_") {
		dropCgroup(labels)
	}
	// cAdvisor takes the network of process 1 for the node's, and that is the bed's.
	if labels["id"] == "/" {
		delete(labels, "interface")
	}
	for s, names := range byChanceIn {
		if s.names(family) {
			maps.DeleteFunc(labels, func(name, _ string) bool { return slices.Contains(names, name) })
		}
	}
	return labels
}

func checkGaps(t *testing.T, gaps []gap, notServed []selector) {
	for _, g := range gaps {
		if !slices.ContainsFunc(notServed, func(s selector) bool { return s.excuses(g) }) {
			t.Errorf("%s, and docs/metrics.md gives no reason", g.what)
		}
	}
}

// checkManual fails an entry of "Not served" that is not true, or not allowed.
func checkManual(t *testing.T, notServed []selector, agents scrapes, gaps []gap) {
	for _, entry := range notServed {
		for _, path := range allPaths {
			if entry.hasLabels() {
				if _, isServed := agents[path].sum(entry); isServed && !slices.ContainsFunc(gaps, entry.excuses) {
					t.Errorf("%s is listed as not served, and %s has it", entry, path)
				}
				continue
			}
			if i := slices.IndexFunc(readByMixin[path], entry.names); i >= 0 {
				t.Errorf("%s excuses %s, which kubernetes-mixin reads", entry, readByMixin[path][i])
			}
			for family := range agents[path] {
				if entry.names(family) && !slices.ContainsFunc(gaps, func(g gap) bool { return g.family == family }) {
					t.Errorf("%s is listed as not served, and %s has %s", entry, path, family)
				}
			}
		}
	}
	for path, families := range readByMixin {
		for _, family := range families {
			// The eviction tests see to the first. The guest's see to disk I/O, which cgroup v1 may not count.
			isTestedElsewhere := family == "kubelet_evictions" || selector("container_fs_*_bytes_total").names(family)
			if agents[path][family] == nil && !isTestedElsewhere {
				t.Errorf("%s is missing, and kubernetes-mixin reads it", family)
			}
		}
	}
}

// constants are the same for both agents, on one node with the same pods.
var constants = []selector{
	"kubelet_cgroup_version", "kubelet_cpu_manager_shared_pool_size_millicores", "kubelet_volume_stats_capacity_bytes",
	`kubelet_container_log_filesystem_used_bytes{container="holder"}`, "machine_cpu_*", "machine_memory_bytes", "machine_swap_bytes",
}

func compareConstants(t *testing.T, kubelets, agents page) {
	for _, s := range constants {
		for family := range kubelets {
			if !s.names(family) || agents[family] == nil {
				continue
			}
			want, _ := page{family: kubelets[family]}.sum(s)
			if got, _ := (page{family: agents[family]}).sum(s); got != want {
				t.Errorf("%s is %v, and the kubelet's %v", family, got, want)
			}
		}
	}
}

// slack is how far a gauge of the kubelet's may be from both of the agent's. A gauge that
// is not listed changes too freely to be compared.
var slack = map[selector]float64{
	"container_spec_*":                 0,
	"container_swap_limit_bytes":       0,
	"container_threads_max":            0,
	"container_ulimits_soft":           0,
	"container_memory_max_usage_bytes": 0,
	"container_start_time_seconds":     60, // cAdvisor has the time of the container's creation.
	// The kernel charges memory in batches for each CPU, and may reclaim cache at any time.
	"*_memory_working_set_bytes":   4 << 20,
	"container_memory_usage_bytes": 4 << 20,
	"container_memory_rss":         4 << 20,
	"container_memory_cache":       4 << 20,
	"container_memory_*_file*":     4 << 20,
	"container_memory_mapped_file": 4 << 20,
	"container_memory_kernel_*":    4 << 20,
	"container_memory_swap":        4 << 20,
	"*_swap_usage_bytes":           4 << 20,
	// A probe or a shell's sleep may be under way.
	"container_processes":        3,
	"container_threads":          8,
	"container_file_descriptors": 12,
	"container_sockets":          4,
}

// millionthsInCAdvisor are the families in which it takes the kernel's milliseconds for nanoseconds.
var millionthsInCAdvisor = []string{
	"container_fs_read_seconds_total", "container_fs_write_seconds_total",
	"container_fs_io_time_seconds_total", "container_fs_io_time_weighted_seconds_total",
}

// compareUsage checks that what the kubelet says of the node, pods and containers lies between
// what the agent said before and after. For a counter that holds exactly, however slow the machine.
func compareUsage(t *testing.T, before, kubelets, after page) {
	compared := 0
	for name, family := range kubelets {
		allowed, isComparable := slackOf(name, family.GetType())
		if !isComparable {
			continue
		}
		first, last := usageOf(before[name]), usageOf(after[name])
		for id, value := range usageOf(family) {
			from, hasFirst := first[id]
			to, hasLast := last[id]
			if !hasFirst || !hasLast {
				continue // That is a gap.
			}
			compared++
			if slices.Contains(millionthsInCAdvisor, name) {
				value *= 1e6
			}
			if value < math.Min(from, to)-allowed || value > math.Max(from, to)+allowed {
				t.Errorf("%s is %v and later %v, and the kubelet's was %v in between", id, from, to, value)
			}
		}
	}
	if compared == 0 {
		t.Error("no usage could be compared")
	}
}

func slackOf(family string, kind dto.MetricType) (allowed float64, isComparable bool) {
	if kind == dto.MetricType_COUNTER {
		return 1e-6, true // Seconds are rounded.
	}
	for s, allowed := range slack {
		if s.names(family) {
			return allowed, true
		}
	}
	return 0, false
}

// usageOf returns the values of a family, which may be nil, for pods and their containers, and
// the node's counters. It leaves out sandboxes, but for their traffic, which is the pod's.
func usageOf(family *dto.MetricFamily) map[string]float64 {
	values := map[string]float64{}
	for _, series := range family.GetMetric() {
		labels := labelsOf(series)
		isSandbox := labels["container"] == "" && labels["name"] != ""
		if isSandbox && labels["interface"] == "" {
			continue
		}
		// On cgroup v1, cAdvisor leaves descendants out of this too.
		if labels["scope"] == "hierarchy" && labels["container"] == "" {
			continue
		}
		isNode := labels["id"] == "/" || len(labels) == 0
		isNodesCounter := isNode && family.GetType() == dto.MetricType_COUNTER
		if labels["pod"] == "" && !isNodesCounter {
			continue
		}
		dropCgroup(labels)
		values[describe(family.GetName(), labels)] = valueOf(series)
	}
	return values
}
