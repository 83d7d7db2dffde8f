//go:build e2e

package server

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/intstr"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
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
		node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) { c.VolumeStatsAggPeriod.Duration = time.Second })
		if testbed.IsKubelet() { // whose cAdvisor knows only the usual socket
			node.Flags = append(node.Flags, "--containerd="+strings.TrimPrefix(node.Runtime.Endpoint, "unix://"))
		}
		node.StartAgent(t)
		status := node.WaitReady(t).Status
		pod := node.CreatePod(t, busyPod())
		pod.WaitReady(t)
		usage := usageClient{t, node, admin(t, node)}
		inPod := []string{"namespace=" + pod.Namespace, "pod=" + pod.Name}
		in := func(container string, more ...string) []string {
			return slices.Concat(inPod, []string{"container=" + container}, more)
		}
		now := float64(time.Now().Unix())
		cpus, memory := float64(status.Capacity.Cpu().Value()), float64(status.Capacity.Memory().Value())

		usage.waitFor("/metrics/resource", func(s scrape) []error {
			return []error{
				s.has("node_cpu_usage_seconds_total", 1, many),
				s.has("node_memory_working_set_bytes", 20*mebi, many),
				s.has("pod_cpu_usage_seconds_total", 0.01, 60, inPod...),
				s.has("pod_memory_working_set_bytes", 20*mebi, 80*mebi, inPod...),
				s.has("container_cpu_usage_seconds_total", 0.01, 60, in("busy")...),
				s.has("container_memory_working_set_bytes", 20*mebi, 64*mebi, in("busy")...),
				s.has("container_memory_working_set_bytes", 1, 15*mebi, in("web")...),
				s.has("container_start_time_seconds", now-300, now+1, in("busy")...),
				s.has("container_swap_limit_bytes", 0, 0, in("busy")...),
				s.has("container_swap_usage_bytes", 0, 0, in("busy")...),
				s.has("resource_scrape_error", 0, 0),
			}
		})
		usage.waitFor("/metrics/probes", func(s scrape) []error {
			return []error{
				s.has("prober_probe_total", 1, many, in("web", "probe_type=Readiness", "result=successful", "pod_uid="+string(pod.UID))...),
				s.has("prober_probe_duration_seconds", 1, many, in("web", "probe_type=Readiness")...),
				s.has("process_start_time_seconds", now-300, now+1),
			}
		})
		usage.waitFor("/metrics", func(s scrape) []error {
			return []error{
				s.has("kubelet_node_name", 1, 1, "node="+node.Name),
				s.has("kubelet_running_pods", 1, 1),
				s.has("kubelet_running_containers", 2, 2, "container_state=running"),
				s.has("kubelet_desired_pods", 1, 1, "static="),
				s.has("kubelet_active_pods", 1, 1, "static="),
				s.has("process_resident_memory_bytes", mebi, many),
			}
		})
		usage.waitFor("/metrics/cadvisor", func(s scrape) []error {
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
				s.has("container_cpu_user_seconds_total", 0.01, 60, in("busy")...),
				s.has("container_spec_cpu_shares", 2, 150, in("busy")...),
				s.has("container_memory_kernel_usage", 1, 15*mebi, in("busy")...),
				s.has("container_memory_failures_total", 1, many, in("busy", "failure_type=pgfault", "scope=hierarchy")...),
				s.has("container_memory_working_set_bytes", 20*mebi, 80*mebi, "id="+string(node.QOSCgroup(v1.PodQOSBurstable))),
				s.has("container_scrape_error", 0, 0),
				s.has("machine_cpu_cores", cpus, cpus, "boot_id="+status.NodeInfo.BootID, "machine_id="+status.NodeInfo.MachineID),
				s.has("machine_cpu_physical_cores", 1, cpus),
				s.has("machine_memory_bytes", memory, memory),
			}
		})
		usage.waitForSummary(func(summary statsapi.Summary) error { return checkSummary(summary, pod) })

		checkGrowth(usage)
		checkSystemContainers(usage)
		checkHungMounts(usage, pod)
	})
}

// usageClient waits for a node's figures, which the kubelet measures only every ten seconds or so.
type usageClient struct {
	t      *testing.T
	node   *testbed.Node
	client *http.Client
}

func (u usageClient) waitFor(path string, verify func(scrape) []error) {
	u.t.Helper()
	testbed.Eventually(u.t, "the figures of "+path, func(ctx context.Context) error {
		body, err := get(ctx, u.client, u.node.URL()+path)
		if err != nil {
			return err
		}
		parser := expfmt.NewTextParser(model.LegacyValidation)
		families, err := parser.TextToMetricFamilies(strings.NewReader(body))
		return errors.Join(append(verify(families), err)...)
	})
}

func (u usageClient) waitForSummary(verify func(statsapi.Summary) error) {
	u.t.Helper()
	testbed.Eventually(u.t, "the figures of /stats/summary", func(ctx context.Context) error {
		body, err := get(ctx, u.client, u.node.URL()+"/stats/summary")
		var summary statsapi.Summary
		if err := errors.Join(err, json.Unmarshal([]byte(body), &summary)); err != nil {
			return err
		}
		return verify(summary)
	})
}

// checkGrowth has a container fork, open files and write, each by a known amount.
func checkGrowth(u usageClient) {
	u.t.Helper()
	main := testbed.Shell("main", `trap 'exit 0' TERM; ulimit -Sn 777; mkfifo /go; read word </go
		i=0; while [ $i -lt 300 ]; do i=$((i+1)); : >/scratch/$i; done
		dd if=/dev/zero of=/scratch/1 bs=8M count=1 conv=fsync
		exec 3</dev/null 4</dev/null
		for i in 1 2 3 4 5; do sleep 3600 & done
		nc -l -p 9 & wait`)
	main.VolumeMounts = []v1.VolumeMount{{Name: "scratch", MountPath: "/scratch"}}
	spec := testbed.NewPod("grows", main)
	spec.Spec.Volumes = []v1.Volume{{Name: "scratch"}}
	pod := u.node.CreatePod(u.t, spec)
	pod.WaitReady(u.t)
	in := []string{"namespace=" + pod.Namespace, "pod=grows", "container=main"}
	expect := func(processes, descriptors, sockets, mebibytes, inodes float64) {
		u.t.Helper()
		u.waitFor("/metrics/cadvisor", func(s scrape) []error {
			return []error{
				s.has("container_processes", processes, processes, in...),
				s.has("container_threads", processes, processes, in...),
				s.has("container_file_descriptors", descriptors, descriptors, in...),
				s.has("container_sockets", sockets, sockets, in...),
				s.has("container_ulimits_soft", 777, 777, in...),
				s.has("container_memory_cache", mebibytes*mebi, (mebibytes+3)*mebi, in...),
				// dd's buffer and the file were in memory together.
				s.has("container_memory_max_usage_bytes", 2*mebibytes*mebi, (2*mebibytes+15)*mebi, in...),
			}
		})
		u.waitForSummary(func(summary statsapi.Summary) error {
			stats := podIn(summary, pod)
			volume := volumeIn(stats, "scratch")
			return errors.Join(
				within("the processes", or0(stats.ProcessStats).ProcessCount, processes, processes),
				within("the volume's bytes", volume.UsedBytes, mebibytes*mebi, (mebibytes+1)*mebi),
				within("the volume's inodes", volume.InodesUsed, inodes, inodes),
				within("the ephemeral storage", or0(stats.EphemeralStorage).UsedBytes, mebibytes*mebi, (mebibytes+1)*mebi))
		})
	}
	expect(1, 3, 0, 0, 1)
	pod.Exec(u.t, "main", "echo >/go")
	expect(7, 7*5+1, 1, 8, 301)
}

// checkSystemContainers puts the agent and the runtime in cgroups that no setting names.
func checkSystemContainers(u usageClient) {
	u.t.Helper()
	if testbed.IsKubelet() { // which looks for its own cgroup once, and never for the runtime's
		return
	}
	for name, pid := range map[string]int{"kubelet": u.node.AgentPID(), "runtime": u.node.Runtime.PID()} {
		cgroup := u.node.NewCgroup(u.t, name)
		for _, controller := range []string{"cpuacct", "memory"} {
			testbed.WriteFile(u.t, filepath.Join(filepath.Dir(cgroup.File(controller+".stat")), "cgroup.procs"), strconv.Itoa(pid))
		}
		u.waitForSummary(func(summary statsapi.Summary) error {
			found := containerIn(summary.Node.SystemContainers, name)
			return errors.Join(
				within("the CPU of "+name, or0(found.CPU).UsageCoreNanoSeconds, 1, many),
				within("the memory of "+name, or0(found.Memory).UsageBytes, 1, float64(ptr.Deref(or0(summary.Node.Memory).UsageBytes, 0))/2))
		})
		u.waitFor("/metrics/cadvisor", func(s scrape) []error {
			return []error{s.has("container_cpu_usage_seconds_total", 1e-9, many, "id="+string(cgroup))}
		})
	}
}

// checkHungMounts does to the busy pod's volumes what a FUSE sidecar does when it hangs. One is
// mounted over, and the other has a mount inside.
func checkHungMounts(u usageClient, pod *testbed.Pod) {
	u.t.Helper()
	if testbed.IsKubelet() { // which goes on showing the last figures
		return
	}
	volumes := filepath.Join(u.node.RootDir, "pods", string(pod.UID), "volumes", "kubernetes.io~empty-dir")
	for _, dir := range []string{filepath.Join(volumes, "memory"), filepath.Join(volumes, "scratch", "bucket")} {
		check.Must(u.t, os.MkdirAll(dir, 0o755))
		neverRead, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
		check.Must(u.t, err)
		u.t.Cleanup(func() { check.Must(u.t, errors.Join(unix.Close(neverRead), unix.Unmount(dir, unix.MNT_DETACH))) })
		check.Must(u.t, unix.Mount("bucket", dir, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", neverRead)))
	}
	u.waitForSummary(func(summary statsapi.Summary) error {
		stats := podIn(summary, pod)
		if volumeIn(stats, "memory").UsedBytes != nil {
			return errors.New("a volume that does not answer has figures")
		}
		return within("the volume with a mount inside", volumeIn(stats, "scratch").UsedBytes, 2*mebi, 3*mebi)
	})
}

// find returns the zero value if nothing matches.
func find[T any](all []T, matches func(T) bool) (found T) {
	if i := slices.IndexFunc(all, matches); i >= 0 {
		return all[i]
	}
	return found
}

func podIn(summary statsapi.Summary, pod *testbed.Pod) statsapi.PodStats {
	return find(summary.Pods, func(p statsapi.PodStats) bool { return p.PodRef.UID == string(pod.UID) })
}

func containerIn(containers []statsapi.ContainerStats, name string) statsapi.ContainerStats {
	return find(containers, func(c statsapi.ContainerStats) bool { return c.Name == name })
}

func volumeIn(pod statsapi.PodStats, name string) statsapi.VolumeStats {
	return find(pod.VolumeStats, func(v statsapi.VolumeStats) bool { return v.Name == name })
}

func checkSummary(summary statsapi.Summary, want *testbed.Pod) error {
	node, pod := summary.Node, podIn(summary, want)
	busy := containerIn(pod.Containers, "busy")
	return errors.Join(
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
		within("the volume in memory", volumeIn(pod, "memory").UsedBytes, 20*mebi, 21*mebi),
		within("the volume on disk", volumeIn(pod, "scratch").UsedBytes, 2*mebi, 3*mebi),
		within("the pod's ephemeral storage", or0(pod.EphemeralStorage).UsedBytes, 3*mebi, 4*mebi),
		within("the pod's processes", or0(pod.ProcessStats).ProcessCount, 3, 30),
		within("the node's swap", or0(node.Swap).SwapUsageBytes, 0, many),
		within("the memory of all pods", or0(containerIn(node.SystemContainers, "pods").Memory).WorkingSetBytes, 20*mebi, 80*mebi),
	)
}

func or0[T any](p *T) T { return ptr.Deref(p, *new(T)) }
