//go:build e2e

package server

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/intstr"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/test/testbed"
)

const (
	mebi = 1 << 20
	many = math.MaxFloat64
)

// busyPod holds 20 MiB of memory, has written 2 MiB to a volume and 1 MiB to its root, and uses all
// of its 20 millicores.
func busyPod() *v1.Pod {
	busy := testbed.Shell("busy", `echo started
		dd if=/dev/zero of=/memory/held bs=1M count=20; dd if=/dev/zero of=/scratch/file bs=1M count=2; dd if=/dev/zero of=/file bs=1M count=1
		trap 'exit 0' TERM; while :; do :; done`)
	busy.Resources.Limits = v1.ResourceList{v1.ResourceCPU: resource.MustParse("20m"), v1.ResourceMemory: resource.MustParse("64Mi")}
	busy.VolumeMounts = []v1.VolumeMount{{Name: "memory", MountPath: "/memory"}, {Name: "scratch", MountPath: "/scratch"}}
	web := testbed.WebServer("web")
	web.ReadinessProbe = &v1.Probe{PeriodSeconds: 1, ProbeHandler: v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Port: intstr.FromString("http")}}}
	pod := testbed.NewPod("usage", web, busy)
	pod.Spec.Volumes = []v1.Volume{
		{Name: "memory", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory}}},
		{Name: "scratch", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}},
	}
	return pod
}

func within[N uint64 | int64 | float64](what string, value *N, least, most float64) error {
	if value == nil {
		return fmt.Errorf("%s is missing", what)
	}
	if float64(*value) < least || float64(*value) > most {
		return fmt.Errorf("%s is %v, want %v to %v", what, *value, least, most)
	}
	return nil
}

// scrape is a page of metrics.
type scrape map[string]*dto.MetricFamily

// has checks the one series that has the name and labels, which are given as "key=value".
func (s scrape) has(name string, least, most float64, labels ...string) error {
	var values []float64
	for _, metric := range s[name].GetMetric() {
		var own []string
		for _, label := range metric.GetLabel() {
			own = append(own, label.GetName()+"="+label.GetValue())
		}
		if !slices.ContainsFunc(labels, func(label string) bool { return !slices.Contains(own, label) }) {
			values = append(values, metric.GetGauge().GetValue()+metric.GetCounter().GetValue()+float64(metric.GetHistogram().GetSampleCount()))
		}
	}
	if len(values) != 1 {
		return fmt.Errorf("%s%q has %d series, want 1", name, labels, len(values))
	}
	return within(fmt.Sprintf("%s%q", name, labels), &values[0], least, most)
}

func TestUsage(t *testing.T) {
	onEachRuntime(t, func(t *testing.T, version testbed.Containerd) {
		node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Containerd: version, Stopped: true})
		if testbed.IsKubelet() { // whose cAdvisor knows only the usual socket
			node.Flags = append(node.Flags, "--containerd="+strings.TrimPrefix(node.Runtime.Endpoint, "unix://"))
		}
		node.StartAgent(t)
		node.WaitReady(t)
		pod, client := node.CreatePod(t, busyPod()), admin(t, node)
		pod.WaitReady(t)
		waitFor := func(path string, verify func(scrape) []error) {
			t.Helper()
			testbed.Eventually(t, path+" to show the pod", func(ctx context.Context) error {
				body, err := get(ctx, client, node.URL()+path)
				if err != nil {
					return err
				}
				parser := expfmt.NewTextParser(model.LegacyValidation)
				families, err := parser.TextToMetricFamilies(strings.NewReader(body))
				return errors.Join(append(verify(families), err)...)
			})
		}
		inPod := []string{"namespace=" + pod.Namespace, "pod=" + pod.Name}
		in := func(container string, more ...string) []string {
			return slices.Concat(inPod, []string{"container=" + container}, more)
		}
		now := float64(time.Now().Unix())

		waitFor("/metrics/resource", func(s scrape) []error {
			return []error{
				s.has("node_cpu_usage_seconds_total", 1, many),
				s.has("node_memory_working_set_bytes", 20*mebi, many),
				s.has("pod_cpu_usage_seconds_total", 0.01, 60, inPod...),
				s.has("pod_memory_working_set_bytes", 20*mebi, 80*mebi, inPod...),
				s.has("container_cpu_usage_seconds_total", 0.01, 60, in("busy")...),
				s.has("container_memory_working_set_bytes", 20*mebi, 64*mebi, in("busy")...),
				s.has("container_memory_working_set_bytes", 1, 15*mebi, in("web")...),
				s.has("container_start_time_seconds", now-300, now+1, in("busy")...),
				s.has("resource_scrape_error", 0, 0),
			}
		})
		waitFor("/metrics/probes", func(s scrape) []error {
			return []error{
				s.has("prober_probe_total", 1, many, in("web", "probe_type=Readiness", "result=successful", "pod_uid="+string(pod.UID))...),
				s.has("prober_probe_duration_seconds", 1, many, in("web", "probe_type=Readiness")...),
			}
		})
		waitFor("/metrics", func(s scrape) []error {
			return []error{
				s.has("kubelet_node_name", 1, 1, "node="+node.Name),
				s.has("kubelet_running_pods", 1, 1),
				s.has("kubelet_running_containers", 2, 2, "container_state=running"),
				s.has("kubelet_desired_pods", 1, 1, "static="),
				s.has("kubelet_active_pods", 1, 1, "static="),
				s.has("process_resident_memory_bytes", mebi, many),
			}
		})
		waitFor("/metrics/cadvisor", func(s scrape) []error {
			return []error{
				s.has("container_cpu_usage_seconds_total", 0.01, 60, in("busy", "cpu=total", "image="+testbed.BusyboxImage)...),
				s.has("container_cpu_cfs_periods_total", 1, many, in("busy")...),
				s.has("container_cpu_cfs_throttled_periods_total", 1, many, in("busy")...),
				s.has("container_cpu_cfs_throttled_seconds_total", 0.01, 600, in("busy")...),
				s.has("container_spec_cpu_quota", 2000, 2000, in("busy")...),
				s.has("container_spec_cpu_period", 100000, 100000, in("busy")...),
				s.has("container_spec_memory_limit_bytes", 64*mebi, 64*mebi, in("busy")...),
				s.has("container_spec_memory_limit_bytes", 0, 0, in("web")...),
				s.has("container_memory_working_set_bytes", 20*mebi, 64*mebi, in("busy")...),
				s.has("container_memory_usage_bytes", 20*mebi, 64*mebi, in("busy")...),
				s.has("container_memory_cache", 20*mebi, 64*mebi, in("busy")...),
				s.has("container_memory_rss", 0, 15*mebi, in("busy")...),
				s.has("container_memory_working_set_bytes", 20*mebi, 80*mebi, in("", "image=")...),
				s.has("container_memory_working_set_bytes", 20*mebi, many, "id=/"),
				s.has("container_network_receive_bytes_total", 1, many, in("", "interface=eth0")...),
				s.has("machine_cpu_cores", 1, 4096),
			}
		})
		testbed.Eventually(t, "/stats/summary to show the pod", func(ctx context.Context) error {
			body, err := get(ctx, client, node.URL()+"/stats/summary")
			var summary statsapi.Summary
			if err := errors.Join(err, json.Unmarshal([]byte(body), &summary)); err != nil {
				return err
			}
			return checkSummary(summary, pod)
		})
	})
}

func checkSummary(summary statsapi.Summary, want *testbed.Pod) error {
	i := slices.IndexFunc(summary.Pods, func(p statsapi.PodStats) bool { return p.PodRef.UID == string(want.UID) })
	if i < 0 {
		return errors.New("it is not listed")
	}
	node, pod := summary.Node, summary.Pods[i]
	var busy statsapi.ContainerStats
	for _, c := range pod.Containers {
		if c.Name == "busy" {
			busy = c
		}
	}
	errs := []error{
		within("the node's CPU rate", or0(node.CPU).UsageNanoCores, 1, many),
		within("the node's available memory", or0(node.Memory).AvailableBytes, 1, many),
		within("the node's filesystem", or0(node.Fs).CapacityBytes, mebi, many),
		within("the images", or0(or0(node.Runtime).ImageFs).UsedBytes, 1, many),
		within("the process IDs", or0(node.Rlimit).NumOfRunningProcesses, 1, float64(or0(or0(node.Rlimit).MaxPID))),
		within("the pod's memory", or0(pod.Memory).WorkingSetBytes, 20*mebi, 80*mebi),
		within("the pod's traffic", or0(pod.Network).RxBytes, 1, many),
		within("the container's CPU rate", or0(busy.CPU).UsageNanoCores, 1e6, 60e6),
		within("the container's available memory", or0(busy.Memory).AvailableBytes, 1, 44*mebi),
		within("the container's writable layer", or0(busy.Rootfs).UsedBytes, mebi, 2*mebi),
		within("the container's logs", or0(busy.Logs).UsedBytes, 1, mebi),
		within("the age of the CPU figure", new(time.Since(or0(busy.CPU).Time.Time).Seconds()), 0, 60),
	}
	if !testbed.IsKubelet() { // which measures volumes once in a minute or two
		volumes := map[string]*uint64{}
		for _, volume := range pod.VolumeStats {
			volumes[volume.Name] = volume.UsedBytes
		}
		errs = append(errs,
			within("the volume in memory", volumes["memory"], 20*mebi, 21*mebi),
			within("the volume on disk", volumes["scratch"], 2*mebi, 3*mebi),
			within("the pod's ephemeral storage", or0(pod.EphemeralStorage).UsedBytes, 3*mebi, 4*mebi),
			within("the pod's processes", or0(pod.ProcessStats).ProcessCount, 3, 30))
	}
	return errors.Join(errs...)
}

func or0[T any](p *T) T { return ptr.Deref(p, *new(T)) }
