//go:build e2e

package parity

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/nodekit/nodekit/test/binddriver"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
	"github.com/nodekit/nodekit/test/zeroplugin"
)

const csiDriver = "metrics.nodekit.test"

// workload gives most series something to count.
type workload struct {
	node              *testbed.Node
	hostDir, registry string
	image             string // in the registry
}

// newWorkload returns one whose node is stopped.
func newWorkload(t *testing.T) *workload {
	cluster := testbed.SharedCluster(t)
	node := cluster.AddNode(t, testbed.NodeOptions{Stopped: true, Config: func(c *kubeletconfig.KubeletConfiguration) {
		// Nobody approves the requests, so the bed's certificates stay in use.
		c.RotateCertificates, c.ServerTLSBootstrap = true, true
		c.CPUManagerPolicy, c.KubeReserved = "static", map[string]string{"cpu": "100m"}
		c.VolumeStatsAggPeriod.Duration = 2 * time.Second
	}})
	// The kubelet's cAdvisor knows only the usual socket.
	node.Flags = append(node.Flags, "--containerd="+strings.TrimPrefix(node.Runtime.Endpoint, "unix://"))

	client, namespace := cluster.Client, cluster.Namespace(t)
	named := func(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name} }
	testbed.Create(t, client.CoreV1().ConfigMaps(namespace), &v1.ConfigMap{ObjectMeta: named("settings")})
	testbed.Create(t, client.CoreV1().Secrets(namespace), &v1.Secret{ObjectMeta: named("secret")})
	testbed.Create(t, client.StorageV1().CSIDrivers(), &storagev1.CSIDriver{ObjectMeta: named(csiDriver), Spec: storagev1.CSIDriverSpec{AttachRequired: new(false)}})
	binddriver.Start(t, node, binddriver.Options{Name: csiDriver})
	binddriver.Claim(t, cluster, csiDriver, "kept")
	binddriver.Claim(t, cluster, csiDriver, "dropped")
	zeroplugin.Start(t, zeroplugin.Options{IDs: []string{"a"}, RegistryOf: node})
	registry := testbed.NewRegistry(t, nil)
	return &workload{node: node, hostDir: testbed.HostDir(t), registry: registry.Host, image: registry.Push(t, testbed.Image{Name: "app:1"})}
}

func addVolume(pod *v1.Pod, name string, source v1.VolumeSource) {
	pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: name, VolumeSource: source})
	main := &pod.Spec.Containers[0]
	main.VolumeMounts = append(main.VolumeMounts, v1.VolumeMount{Name: name, MountPath: "/" + name})
}

// webPod has probes, limits and volumes. Its container "holder" holds 20 MiB of memory.
func (w *workload) webPod() *v1.Pod {
	holder := testbed.Shell("holder", "echo hello; dd if=/dev/zero of=/memory/held bs=1M count=20; touch /scratch/done; "+testbed.IdleScript)
	holder.StartupProbe = &v1.Probe{PeriodSeconds: 1, TimeoutSeconds: 60, FailureThreshold: 600}
	holder.StartupProbe.Exec = &v1.ExecAction{Command: []string{"sh", "-c", "until [ -e /scratch/done ]; do sleep 1; done"}}
	server := testbed.WebServer("server")
	get := v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Port: intstr.FromString("http")}}
	server.ReadinessProbe = &v1.Probe{ProbeHandler: get, PeriodSeconds: 1, TimeoutSeconds: 60}
	server.LivenessProbe = &v1.Probe{ProbeHandler: get, PeriodSeconds: 1, TimeoutSeconds: 60, FailureThreshold: 600}

	pod := testbed.NewPod("web", testbed.Sized(holder, "cpu=50m,memory=32Mi", "cpu=500m,memory=64Mi"), server)
	pod.Spec.InitContainers = []v1.Container{testbed.Shell("init", "true")}
	addVolume(pod, "memory", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory}})
	addVolume(pod, "scratch", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
	addVolume(pod, "settings", v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: "settings"}}})
	addVolume(pod, "secret", v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: "secret"}})
	addVolume(pod, "downward", v1.VolumeSource{DownwardAPI: &v1.DownwardAPIVolumeSource{}})
	testbed.MountHostDir(pod, "host", w.hostDir)
	return binddriver.Mount(pod, "kept")
}

// play returns the pods that are left.
func (w *workload) play(t *testing.T) []*testbed.Pod {
	node := w.node
	node.WaitReady(t)
	node.WaitCSIDriver(t, csiDriver)
	zeroplugin.WaitOffered(t, node, 1, 1)
	withImage := func(name, image string) *v1.Pod {
		c := testbed.Sized(testbed.Idle("main"), "memory=16Mi", "")
		c.Image, c.ImagePullPolicy = image, v1.PullAlways
		return testbed.NewPod(name, c)
	}
	crashing := testbed.NewPod("restarted", testbed.Sized(testbed.Shell("main", "[ -e /scratch/ran ] || { touch /scratch/ran; exit 1; }; "+testbed.IdleScript), "memory=16Mi", ""))
	addVolume(crashing, "scratch", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})

	web := node.CreatePod(t, w.webPod())
	restarted := node.CreatePod(t, crashing)
	pulled := node.CreatePod(t, withImage("pulled", w.image))
	unpullable := node.CreatePod(t, withImage("unpullable", w.registry+"/absent:1"))
	pinned := node.CreatePod(t, testbed.NewPod("pinned", zeroplugin.Ask(testbed.Sized(testbed.Idle("main"), "cpu=1,memory=32Mi", "cpu=1,memory=32Mi"), 1)))
	refused := node.CreatePod(t, testbed.NewPod("refused", testbed.Sized(testbed.Idle("main"), "cpu=10000", "")))

	// No two pods of this size fit.
	most := fmt.Sprint("memory=", node.Object(t).Status.Allocatable.Memory().Value()/(1<<20)*3/5, "Mi")
	victim := node.CreatePod(t, binddriver.Mount(testbed.NewPod("victim", testbed.Sized(testbed.Idle("main"), most, "")), "dropped"))
	for _, pod := range []*testbed.Pod{web, pulled, pinned, victim} {
		pod.WaitReady(t)
	}
	restarted.WaitContainer(t, "main", "running again", func(s v1.ContainerStatus) bool { return s.RestartCount == 1 && s.Ready })
	unpullable.WaitEvent(t, "BackOff")
	refused.WaitPhase(t, v1.PodFailed)

	spec := testbed.NewPod("critical", testbed.Sized(testbed.Idle("main"), most, ""))
	spec.Spec.PriorityClassName = "system-node-critical"
	critical := node.CreatePod(t, spec)
	critical.WaitReady(t)
	victim.Wait(t, "preempted", func(pod *v1.Pod) bool {
		return pod.Status.Phase == v1.PodFailed || pod.Status.Phase == v1.PodSucceeded // The kubelet goes by the exit code.
	})

	resize(t, pulled, "memory=1Pi", v1.PodReasonInfeasible)
	resize(t, restarted, most, v1.PodReasonDeferred)
	remove(t, victim, refused, critical)
	restarted.WaitEvent(t, "ResizeCompleted")

	resources := node.PodResources(t)
	_, err := resources.List(t.Context(), &podresourcesapi.ListPodResourcesRequest{})
	check.Must(t, err)
	_, err = resources.GetAllocatableResources(t.Context(), &podresourcesapi.AllocatableResourcesRequest{})
	check.Must(t, err)
	_, err = resources.Get(t.Context(), &podresourcesapi.GetPodResourcesRequest{PodNamespace: "no", PodName: "such"})
	check.Equal(t, "whether Get of an unknown pod fails", err != nil, true)
	w.visitPort(t)
	return []*testbed.Pod{web, restarted, pulled, unpullable, pinned}
}

// visitPort has the health checks run, volumes measured, and a token and its rights reviewed.
func (w *workload) visitPort(t *testing.T) {
	get := func(client *http.Client, path, token string, want int) {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, w.node.URL()+path, nil)
		check.Must(t, err)
		if token != "" {
			request.Header.Set("Authorization", "Bearer "+token)
		}
		response, err := client.Do(request)
		check.Must(t, err)
		defer response.Body.Close()
		check.Equal(t, "the status of "+path, response.StatusCode, want)
	}
	admin := w.node.HTTPClient(t, "admin", "system:masters")
	get(admin, "/healthz", "", http.StatusOK)
	get(admin, "/stats/summary", "", http.StatusOK)

	accounts := w.node.Cluster.Client.CoreV1().ServiceAccounts(w.node.Cluster.Namespace(t))
	issued, err := accounts.CreateToken(t.Context(), "default", &authenticationv1.TokenRequest{}, metav1.CreateOptions{})
	check.Must(t, err)
	for range 2 {
		get(w.node.HTTPClient(t, ""), "/metrics", issued.Status.Token, http.StatusForbidden)
	}
}

// resize asks for what the pod is not granted, for that reason.
func resize(t *testing.T, pod *testbed.Pod, requests, reason string) {
	pod.Update(t, func(pod *v1.Pod) { pod.Spec.Containers[0].Resources = testbed.Resources(requests, "") }, "resize")
	pod.Wait(t, reason, func(pod *v1.Pod) bool { return testbed.Condition(pod, v1.PodResizePending).Reason == reason })
}

func remove(t *testing.T, pods ...*testbed.Pod) {
	for _, pod := range pods {
		pod.DeleteWithGrace(t, 1)
	}
	for _, pod := range pods {
		pod.WaitGone(t)
	}
}

// counts are what either agent's /metrics must come to after the workload. A selector's series are added up.
var counts = map[selector]float64{
	`kubelet_node_name`:    1,
	`kubelet_desired_pods`: 5,
	`kubelet_active_pods`:  5,
	`kubelet_running_pods`: 5,
	`kubelet_working_pods`: 5,
	`kubelet_working_pods{config="desired",lifecycle="sync",static=""}`: 5,
	`kubelet_running_containers{container_state="running"}`:             5,
	`kubelet_running_containers{container_state="exited"}`:              2,

	`kubelet_admission_rejections_total{reason="OutOfcpu"}`: 1,
	`kubelet_preemptions{preemption_signal="memory"}`:       1,
	`kubelet_containers_per_pod_count`:                      7,
	`kubelet_pod_worker_start_duration_seconds`:             7,
	`kubelet_started_pods_total`:                            7,
	`kubelet_started_pods_errors_total`:                     0,
	`kubelet_run_podsandbox_duration_seconds`:               7,
	`kubelet_pod_start_sli_duration_seconds`:                6,
	`kubelet_pod_start_total_duration_seconds`:              6,
	`kubelet_image_pull_duration_seconds`:                   1,

	`kubelet_started_containers_total{container_type="init_container"}`:   1,
	`kubelet_runtime_operations_total{operation_type="run_podsandbox"}`:   7,
	`kubelet_runtime_operations_total{operation_type="create_container"}`: 9,
	`kubelet_runtime_operations_total{operation_type="start_container"}`:  9,
	`kubelet_cgroup_manager_duration_seconds{operation_type="destroy"}`:   anyCount,

	`kubelet_container_requested_resizes_total{resource="memory",requirement="requests",operation="increase"}`: 2,
	`kubelet_pod_pending_resizes{reason="infeasible"}`:                                                         1,
	`kubelet_pod_infeasible_resizes_total{reason_detail="insufficient_node_allocatable"}`:                      1,
	`kubelet_pod_deferred_accepted_resizes_total`:                                                              1,
	`kubelet_pod_in_progress_resizes`:                                                                          0,

	`kubelet_container_aligned_compute_resources_count{boundary="uncore_cache"}`: 1,

	// The first renewal of the lease may come after all else.
	`rest_client_requests_total{method="PUT"}`: anyCount,

	`kubelet_cpu_manager_pinning_requests_total`:              1,
	`kubelet_cpu_manager_exclusive_cpu_allocation_count`:      1,
	`kubelet_cpu_manager_allocation_per_numa`:                 1,
	`kubelet_device_plugin_alloc_duration_seconds`:            1,
	`kubelet_pod_resources_endpoint_requests_total`:           3,
	`kubelet_pod_resources_endpoint_errors_get`:               1,
	`authentication_token_cache_request_total{status="miss"}`: 1,
	`authentication_token_cache_request_total{status="hit"}`:  1,
	`authentication_token_cache_fetch_total{status="ok"}`:     1,
	`authentication_token_cache_active_fetch_count`:           0,
	`apiserver_delegated_authn_request_total{code="201"}`:     1,
	`plugin_manager_total_plugins`:                            4,

	// Of each state there are five tokens, three emptyDirs, and one each of five other kinds.
	`volume_manager_total_volumes{state="desired_state_of_world"}`:                         13,
	`volume_manager_total_volumes{state="actual_state_of_world"}`:                          13,
	`volume_manager_total_volumes{plugin_name="kubernetes.io/empty-dir"}`:                  6,
	`csi_operations_seconds{method_name="/csi.v1.Node/NodeStageVolume"}`:                   2,
	`csi_operations_seconds{method_name="/csi.v1.Node/NodeUnstageVolume"}`:                 1,
	`storage_operation_duration_seconds{operation_name="unmount_device"}`:                  1,
	`storage_operation_duration_seconds{operation_name="volume_unmount"}`:                  3,
	`kubelet_volume_metric_collection_duration_seconds{metric_source="` + csiDriver + `"}`: anyCount,
	`kubelet_volume_stats_capacity_bytes{persistentvolumeclaim="kept"}`:                    anyCount,
	`kubelet_container_log_filesystem_used_bytes{container="holder"}`:                      anyCount,
	`kubelet_runtime_operations_errors_total{operation_type="pull_image"}`:                 anyCount,
	`kubelet_started_containers_errors_total{code="ImagePullBackOff"}`:                     anyCount,
}

// ownCounts are for the agent alone.
var ownCounts = map[selector]float64{
	// The kubelet counts no plugin that it has found in the plugins' directory.
	`kubelet_device_plugin_registration_total`: 1,
}

// mayCountRefusedPod are the counts in which the kubelet may include a pod that never ran.
var mayCountRefusedPod = []selector{
	`kubelet_containers_per_pod_count`,
	`kubelet_pod_start_sli_duration_seconds`,
	`kubelet_pod_start_total_duration_seconds`,
	`storage_operation_duration_seconds{operation_name="volume_unmount"}`,
}

// anyCount is for a series that only has to be there.
const anyCount = -1
