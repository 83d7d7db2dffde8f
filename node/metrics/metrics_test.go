package metrics_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/observe"
	"github.com/nodekit/nodekit/node/metrics"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/test/testbed/check"
)

var withImage = critest.Options{Images: []string{"app:1"}}

// showOnWatch does what the API server's watch would with a pod's status.
func (r *rig) showOnWatch(pod *v1.Pod) *v1.Pod {
	shown := pod.DeepCopy()
	shown.Status = *r.pods.Get(pod.UID).Status
	r.pods.Put(nodekit.SourceAPI, shown)
	return shown
}

func TestStartIsTimedWithAndWithoutPullsAndInitContainers(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		r.start(nil)
		critest.Before(r.cri, func(ctx context.Context, _ *runtimeapi.PullImageRequest) error {
			return background.Sleep(ctx, 20*time.Second)
		})
		pod := newPod("web")
		pod.Spec.InitContainers = []v1.Container{{Name: "init", Image: "app:1", ImagePullPolicy: v1.PullIfNotPresent}}
		advance(2 * time.Second) // It is being scheduled.
		r.pods.Put(nodekit.SourceAPI, pod)
		advance(27 * time.Second)
		check.Must(r, r.cri.Exit(r.cri.Containers()[0].Status.Id, critest.Exit{}))
		advance(time.Second)
		shown := r.showOnWatch(pod)
		r.showOnWatch(pod)
		r.expect(map[string]float64{
			"kubelet_pod_start_duration_seconds sum":                          27,
			"kubelet_pod_start_total_duration_seconds sum":                    30,
			"kubelet_pod_start_sli_duration_seconds sum":                      3,
			"kubelet_first_network_pod_start_sli_duration_seconds":            3,
			"kubelet_pod_worker_duration_seconds{operation_type=create} sum":  20,
			"kubelet_started_containers_total{container_type=init_container}": 1,
			"kubelet_started_containers_total{container_type=container}":      1,
		})

		r.start([]*v1.Pod{shown})
		r.showOnWatch(shown)
		r.expect(map[string]float64{
			"kubelet_pod_start_duration_seconds":                          0,
			"kubelet_pod_start_total_duration_seconds":                    0,
			"kubelet_started_pods_total":                                  0,
			"kubelet_working_pods{config=desired,lifecycle=sync,static=}": 1,
		})
	})
}

// pullsEarly stands for the image.Prefetcher, and for a volume that takes a minute.
type pullsEarly struct{}

func (pullsEarly) HookName() string { return "prefetch" }

func (pullsEarly) PreparePod(ctx context.Context, _ nodekit.PodArgs) error {
	return observe.Nested(ctx, nodekit.Operation{Kind: nodekit.OperationImage, Name: "Pull"}, func(ctx context.Context) error {
		return background.Sleep(ctx, time.Minute)
	})
}

func TestAnEarlyPullExcusesNoDelay(t *testing.T) {
	withRig(t, critest.Options{}, func(r *rig) {
		r.start(nil, pullsEarly{})
		pod := newPod("web")
		r.pods.Put(nodekit.SourceAPI, pod)
		advance(time.Minute)
		r.showOnWatch(pod)
		r.expect(map[string]float64{"kubelet_pod_start_sli_duration_seconds sum": 60})
	})
}

func TestFailuresAreCounted(t *testing.T) {
	withRig(t, withImage, func(r *rig) {
		critest.Before(r.cri, func(_ context.Context, request *runtimeapi.RunPodSandboxRequest) error {
			if request.GetConfig().GetMetadata().GetName() == "no-sandbox" {
				return status.Error(codes.Internal, "no network")
			}
			return nil
		})
		critest.Before(r.cri, func(context.Context, *runtimeapi.CreateContainerRequest) error {
			return status.Error(codes.Internal, "no disk")
		})
		r.start([]*v1.Pod{newPod("no-sandbox"), newPod("no-container")})
		sandboxes, containers := float64(r.cri.Calls("RunPodSandbox")), float64(r.cri.Calls("CreateContainer"))
		r.expect(map[string]float64{
			"kubelet_started_pods_total":                                      sandboxes,
			"kubelet_started_pods_errors_total":                               sandboxes - 1,
			"kubelet_run_podsandbox_errors_total{runtime_handler=}":           sandboxes - 1,
			"kubelet_pod_worker_duration_seconds{operation_type=create}":      2,
			"kubelet_runtime_operations_total{operation_type=run_podsandbox}": sandboxes,

			"kubelet_runtime_operations_errors_total{operation_type=create_container}":                    containers,
			"kubelet_started_containers_errors_total{code=CreateContainerError,container_type=container}": containers,
		})
	})
}

func TestAnOldRuntimeHasNoErrors(t *testing.T) {
	withRig(t, critest.Options{Legacy: true, Images: withImage.Images}, func(r *rig) {
		r.start([]*v1.Pod{newPod("web")})
		r.expect(map[string]float64{
			"kubelet_runtime_operations_total{operation_type=list_podsandbox}":        float64(r.cri.Calls("ListPodSandbox")),
			"kubelet_runtime_operations_errors_total{operation_type=list_podsandbox}": absent,
			"kubelet_evented_pleg_connection_error_count":                             0,
		})
	})
}

func TestWorkersOfPodsThatGo(t *testing.T) {
	withRig(t, withImage, func(r *rig) {
		removed := newPod("removed")
		removed.Spec.Containers[0].Lifecycle = &v1.Lifecycle{PreStop: &v1.LifecycleHandler{Sleep: &v1.SleepAction{Seconds: 60}}}
		r.start([]*v1.Pod{removed, newPod("forgotten")})
		resume := critest.Before(r.cri, func(context.Context, *runtimeapi.StopPodSandboxRequest) error {
			return status.Error(codes.Internal, "busy")
		})
		r.start([]*v1.Pod{removed})
		r.pods.Remove(removed.UID)
		r.pods.Put(nodekit.SourceAPI, removed)
		advance(10 * time.Second)
		const (
			inStore = "kubelet_working_pods{config=orphan,lifecycle=terminating,static=}"
			found   = "kubelet_working_pods{config=runtime_only,lifecycle=terminating,static=unknown}"
		)
		r.expect(map[string]float64{inStore: 1, found: 1, "kubelet_sleep_action_terminated_early_total": 1})

		resume()
		advance(5 * time.Minute)
		r.expect(map[string]float64{
			inStore: 0, found: 0,
			"kubelet_working_pods{config=runtime_only,lifecycle=terminated,static=unknown}": 0,
			"kubelet_orphaned_runtime_pods_total":                                           1,
			"kubelet_restarted_pods_total{static=}":                                         1,
		})
	})
}

// refuser is a hook of some name that refuses the pods whose labels name it, for the label's reason.
type refuser string

func (h refuser) HookName() string { return string(h) }

func (h refuser) AdmitPod(_ context.Context, args nodekit.AdmitArgs) error {
	if reason := args.Pod.Labels[string(h)]; reason != "" {
		return &nodekit.RefusalError{Reason: reason, Message: "no"}
	}
	return nil
}

func refusedPod(name, hook, reason string) *v1.Pod {
	pod := newPod(name)
	pod.Labels = map[string]string{hook: reason}
	return pod
}

func TestRefusalsCountForTheirHooks(t *testing.T) {
	withRig(t, withImage, func(r *rig) {
		r.start([]*v1.Pod{
			newPod("a"),
			refusedPod("b", "topologymanager", "TopologyAffinityError"),
			refusedPod("c", "cpumanager", "SMTAlignmentError"),
			refusedPod("d", "memorymanager", "UnexpectedAdmissionError"),
			refusedPod("e", "vendor", "OutOfexample.com/gpu"),
		}, refuser("topologymanager"), refuser("cpumanager"), refuser("memorymanager"), refuser("vendor"))
		r.registry.MustRegister(r.metrics.Placement(metrics.Placement{
			CPUs:            func() (int, map[int]int, uint64) { return 5, map[int]int{0: 1, 1: 2}, 4 },
			Memory:          func() uint64 { return 7 },
			InOneCache:      func() uint64 { return 3 },
			WholeCores:      true,
			SingleNUMAScope: "pod",
		}))
		r.expect(map[string]float64{
			"kubelet_admission_rejections_total{reason=OutOfExtendedResources}": 1,
			"kubelet_topology_manager_admission_requests_total":                 5,
			"kubelet_topology_manager_admission_errors_total":                   1,
			"kubelet_cpu_manager_pinning_requests_total":                        5,
			"kubelet_cpu_manager_pinning_errors_total":                          1,
			"kubelet_cpu_manager_exclusive_cpu_allocation_count":                3,
			"kubelet_cpu_manager_shared_pool_size_millicores":                   5000,
			"kubelet_memory_manager_pinning_requests_total":                     8,

			"kubelet_container_aligned_compute_resources_count{boundary=numa_node,scope=pod}":                  1,
			"kubelet_container_aligned_compute_resources_failure_count{boundary=physical_cpu,scope=container}": 1,
		})
	})
}

func newRegistry(collectors ...prometheus.Collector) *prometheus.Registry {
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(collectors...)
	return registry
}

func TestLabelValuesAreBounded(t *testing.T) {
	m := metrics.New(store.New())
	names := []string{"\xff", strings.Repeat("x", 1000)}
	for i := range 150 {
		names = append(names, fmt.Sprint("driver-", i))
	}
	for _, name := range names {
		op := nodekit.Operation{Kind: nodekit.OperationDevicePlugin, Name: "Allocate", Provider: name}
		check.Must(t, observe.Do(t.Context(), m, op, func(context.Context) error { return nil }))
	}
	expect(t, newRegistry(m), map[string]float64{
		"kubelet_device_plugin_alloc_duration_seconds{resource_name=driver-99}":  1,
		"kubelet_device_plugin_alloc_duration_seconds{resource_name=driver-100}": absent,
		"kubelet_device_plugin_alloc_duration_seconds{resource_name=other}":      52,
	})
}

func TestFailedCallsToDrivers(t *testing.T) {
	m := metrics.New(store.New())
	fail := func(context.Context) error { return fmt.Errorf("wrapped: %w", status.Error(codes.Aborted, "busy")) }
	withdrawn, cancel := context.WithCancel(t.Context())
	cancel()
	for _, op := range []nodekit.Operation{
		{Kind: nodekit.OperationVolume, Name: "SetUp", Provider: "kubernetes.io/csi:ebs", Migrated: true},
		{Kind: nodekit.OperationCSI, Name: "NodePublishVolume", Provider: "ebs", Migrated: true},
		{Kind: nodekit.OperationDRA, Name: "NodePrepareResources", Provider: "gpu"},
		{Kind: nodekit.OperationImage, Name: "GetCredentials", Provider: "ecr"},
	} {
		_ = observe.Do(t.Context(), m, op, fail)
		_ = observe.Do(withdrawn, m, op, fail)
	}
	expect(t, newRegistry(m), map[string]float64{
		"storage_operation_duration_seconds{migrated=true,operation_name=volume_mount,status=fail-unknown,volume_plugin=kubernetes.io/csi:ebs}":                     1,
		"csi_operations_seconds{driver_name=ebs,grpc_status_code=Aborted,method_name=/csi.v1.Node/NodePublishVolume,migrated=true}":                                 2,
		"dra_grpc_operations_duration_seconds{driver_name=gpu,grpc_status_code=Aborted,method_name=/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodePrepareResources}": 2,
		"kubelet_credential_provider_plugin_errors_total{plugin_name=ecr}":                                                                                          2,
	})
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func TestTransport(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := metrics.New(store.New())
		client := http.Client{Transport: m.Transport(roundTripper(func(r *http.Request) (*http.Response, error) {
			time.Sleep(time.Second)
			if r.Method == http.MethodPut {
				return nil, errors.New("refused")
			}
			return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(strings.NewReader("answer"))}, nil
		}))}
		for _, line := range []string{"GET /pods", "GET /pods?watch=true", "PUT /lease"} {
			method, path, _ := strings.Cut(line, " ")
			request, err := http.NewRequestWithContext(t.Context(), method, "https://api.test"+path, strings.NewReader("ask"))
			check.Must(t, err)
			if response, err := client.Do(request); err == nil {
				time.Sleep(2 * time.Second)
				_, err = io.ReadAll(response.Body)
				check.Must(t, errors.Join(err, response.Body.Close(), response.Body.Close()))
			}
		}
		expect(t, newRegistry(m), map[string]float64{
			"rest_client_requests_total{code=200,host=api.test,method=GET}":     2,
			"rest_client_requests_total{code=<error>,host=api.test,method=PUT}": 1,
			"rest_client_request_duration_seconds{host=api.test,verb=GET} sum":  3,
			"rest_client_request_duration_seconds{host=api.test,verb=PUT} sum":  1,
			"rest_client_request_size_bytes{host=api.test,verb=GET} sum":        3,
			"rest_client_response_size_bytes{host=api.test,verb=GET} sum":       6,
		})
	})
}

func TestStartupIsServedOnlyAsFarAsItHasCome(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var attempted, registered, ready time.Time
		registry := newRegistry(metrics.Startup(func() (_, _, _ time.Time) { return attempted, registered, ready }))
		check.Equal(t, "series for a Node that was there before", len(scrape(t, registry)), 0)
		attempted, registered = time.Now().Add(time.Second), time.Now().Add(3*time.Second)
		expect(t, registry, map[string]float64{
			"kubelet_node_startup_pre_registration_duration_seconds":  1,
			"kubelet_node_startup_registration_duration_seconds":      2,
			"kubelet_node_startup_post_registration_duration_seconds": absent,
		})
	})
}

func TestAPartThatHangsCostsOnlyItsOwnSeries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		release, began := make(chan struct{}), time.Now()
		registry := newRegistry(metrics.CgroupVersion(true), metrics.ImageRemovals(func() map[string]uint64 {
			<-release
			return map[string]uint64{"age": 1}
		}))
		for range 3 {
			families, err := registry.Gather()
			check.Contains(t, "the error", fmt.Sprint(err), "kubelet_image_garbage_collected_total")
			check.Equal(t, "families", len(families), 1)
		}
		check.Equal(t, "the wait of three scrapes", time.Since(began), 2*time.Second)

		close(release)
		synctest.Wait()
		expect(t, registry, map[string]float64{"kubelet_image_garbage_collected_total{reason=age}": 1})
	})
}

func TestEventsAreTimed(t *testing.T) {
	withRig(t, withImage, func(r *rig) {
		r.start([]*v1.Pod{newPod("web")})
		const events = "kubelet_evented_pleg_connection_latency_seconds"
		before := scrape(r.T, r.registry).value(events)
		check.Must(r, r.cri.Exit(r.cri.Containers()[0].Status.Id, critest.Exit{}))
		advance(time.Millisecond)
		if after := scrape(r.T, r.registry); after.value(events) <= before || after.value(events+" sum") > 1 {
			r.Errorf("after %v events and an exit, there are %v", before, after[events])
		}
	})
}
