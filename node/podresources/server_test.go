package podresources_test

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/testing/protocmp"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	api "k8s.io/kubelet/pkg/apis/podresources/v1"
	"k8s.io/utils/cpuset"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/node/podresources"
	"github.com/nodekit/nodekit/pod/store"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got, protocmp.Transform()); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

// given maps "uid/container" to its CPUs. Each container that has some also has a claim.
type given map[string]cpuset.CPUSet

func (g given) ExclusiveCPUs(pod *v1.Pod, c *v1.Container) cpuset.CPUSet {
	return g[string(pod.UID)+"/"+c.Name]
}

func (given) AllocatableCPUs() cpuset.CPUSet { return cpuset.New(3, 1, 2) }

func (g given) DynamicResources(pod *v1.Pod, c *v1.Container) []*api.DynamicResource {
	if g.ExclusiveCPUs(pod, c).IsEmpty() {
		return nil
	}
	return []*api.DynamicResource{{ClaimName: c.Name}}
}

func newPod(uid types.UID, name string) *v1.Pod {
	return &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid, Namespace: "ns", Name: name}, Spec: v1.PodSpec{Containers: []v1.Container{{Name: "app"}}}}
}

// serve returns once the server answers.
func serve(t *testing.T, pods *store.Store, opts podresources.Options) (client api.PodResourcesListerClient, socket string, stop func()) {
	t.Helper()
	dir, err := os.MkdirTemp("", "pr") // t.TempDir can be too long for a socket.
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	socket = filepath.Join(dir, "pod-resources", "kubelet.sock")
	server, err := podresources.New(socket, pods, opts)
	must(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error)
	go func() { done <- server.Run(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		must(t, <-done)
	})
	t.Cleanup(stop)

	conn, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	must(t, err)
	t.Cleanup(func() { conn.Close() })
	client = api.NewPodResourcesListerClient(conn)
	_, err = client.List(ctx, &api.ListPodResourcesRequest{}, grpc.WaitForReady(true))
	must(t, err)
	return client, socket, stop
}

func TestAnswers(t *testing.T) {
	t.Parallel()
	pods := store.New()
	web, stopping, failed, succeeded := newPod("1", "web"), newPod("2", "web"), newPod("3", "failed"), newPod("4", "succeeded")
	web.Spec.InitContainers = []v1.Container{{Name: "init"}, {Name: "sidecar", RestartPolicy: new(v1.ContainerRestartPolicyAlways)}}
	web.Spec.EphemeralContainers = []v1.EphemeralContainer{{EphemeralContainerCommon: v1.EphemeralContainerCommon{Name: "debug"}}}
	succeeded.Status.Phase = v1.PodSucceeded
	for _, pod := range []*v1.Pod{stopping, web, failed, succeeded} {
		pods.Put(nodekit.SourceAPI, pod)
	}
	pods.Remove("2")
	pods.SetStatus("3", &v1.PodStatus{Phase: v1.PodFailed})
	resources := given{"1/init": cpuset.New(1), "1/app": cpuset.New(2, 1)}
	client, _, _ := serve(t, pods, podresources.Options{CPUs: resources, Claims: resources})

	want := []*api.PodResources{
		{Namespace: "ns", Name: "web", Containers: []*api.ContainerResources{
			{Name: "sidecar"}, {Name: "app", CpuIds: []int64{1, 2}, DynamicResources: []*api.DynamicResource{{ClaimName: "app"}}},
		}},
		{Namespace: "ns", Name: "web", Containers: []*api.ContainerResources{{Name: "app"}}},
	}
	list, err := client.List(t.Context(), &api.ListPodResourcesRequest{})
	must(t, err)
	equal(t, list.PodResources, want)

	one, err := client.Get(t.Context(), &api.GetPodResourcesRequest{PodNamespace: "ns", PodName: "web"})
	must(t, err)
	equal(t, one.PodResources, want[0])
	for _, request := range []*api.GetPodResourcesRequest{{}, {PodNamespace: "other", PodName: "web"}, {PodNamespace: "ns", PodName: "failed"}} {
		_, err := client.Get(t.Context(), request)
		equal(t, status.Code(err), codes.NotFound)
	}

	allocatable, err := client.GetAllocatableResources(t.Context(), &api.AllocatableResourcesRequest{})
	must(t, err)
	equal(t, allocatable.CpuIds, []int64{1, 2, 3})
}

// aligned gives devices and memory to containers called app.
type aligned struct{}

func (aligned) AllocatableDevices() []nodekit.PluginDevice {
	return []nodekit.PluginDevice{{Resource: "example.com/gpu", ID: "a", Nodes: 0b101}, {Resource: "example.com/nic", ID: "b"}}
}

func (aligned) AllocatableMemory() []nodekit.MemoryBlock {
	return []nodekit.MemoryBlock{{Type: "hugepages-1Gi", Bytes: 8 << 30, Nodes: 0b11}, {Type: v1.ResourceMemory, Bytes: 1 << 20, Nodes: 0b10}}
}

func (a aligned) AllocatedDevices(_ *v1.Pod, c *v1.Container) []nodekit.PluginDevice {
	if c.Name != "app" {
		return nil
	}
	return a.AllocatableDevices()[:1]
}

func (a aligned) PinnedMemory(_ *v1.Pod, c *v1.Container) []nodekit.MemoryBlock {
	if c.Name != "app" {
		return nil
	}
	return a.AllocatableMemory()[:1]
}

func TestDevicesAndMemory(t *testing.T) {
	t.Parallel()
	pods, pod := store.New(), newPod("1", "web")
	pod.Spec.Containers = append(pod.Spec.Containers, v1.Container{Name: "plain"})
	pods.Put(nodekit.SourceAPI, pod)
	client, _, _ := serve(t, pods, podresources.Options{Devices: aligned{}, Memory: aligned{}})

	devices := []*api.ContainerDevices{
		{ResourceName: "example.com/gpu", DeviceIds: []string{"a"}, Topology: &api.TopologyInfo{Nodes: []*api.NUMANode{{ID: 0}, {ID: 2}}}},
		{ResourceName: "example.com/nic", DeviceIds: []string{"b"}},
	}
	memory := []*api.ContainerMemory{
		{MemoryType: "hugepages-1Gi", Size: 8 << 30, Topology: &api.TopologyInfo{Nodes: []*api.NUMANode{{ID: 0}, {ID: 1}}}},
		{MemoryType: "memory", Size: 1 << 20, Topology: &api.TopologyInfo{Nodes: []*api.NUMANode{{ID: 1}}}},
	}
	one, err := client.Get(t.Context(), &api.GetPodResourcesRequest{PodNamespace: "ns", PodName: "web"})
	must(t, err)
	equal(t, one.PodResources.Containers, []*api.ContainerResources{{Name: "app", Devices: devices[:1], Memory: memory[:1]}, {Name: "plain"}})

	allocatable, err := client.GetAllocatableResources(t.Context(), &api.AllocatableResourcesRequest{})
	must(t, err)
	equal(t, allocatable, &api.AllocatableResourcesResponse{Devices: devices, Memory: memory})
}

func TestCallsAreLimited(t *testing.T) {
	t.Parallel()
	client, _, _ := serve(t, store.New(), podresources.Options{})
	// All at once, so that a slow machine can't spread them out.
	codesSeen := make(chan codes.Code, 500)
	for range cap(codesSeen) {
		go func() {
			_, err := client.GetAllocatableResources(t.Context(), &api.AllocatableResourcesRequest{})
			codesSeen <- status.Code(err)
		}()
	}
	seen := map[codes.Code]bool{}
	for range cap(codesSeen) {
		seen[<-codesSeen] = true
	}
	equal(t, seen, map[codes.Code]bool{codes.OK: true, codes.ResourceExhausted: true})
}

func TestSocketIsPrivateAndRemoved(t *testing.T) {
	t.Parallel()
	_, socket, stop := serve(t, store.New(), podresources.Options{})
	info, err := os.Stat(socket)
	must(t, err)
	equal(t, info.Mode().Perm(), 0o600)

	second, err := podresources.New(socket, store.New(), podresources.Options{})
	must(t, err)
	if err := second.Run(t.Context()); err == nil || !strings.Contains(err.Error(), "another program") {
		t.Errorf("a second server gave %v", err)
	}
	stop()
	if _, err := os.Stat(socket); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("after Run, the socket gives %v", err)
	}
}

func TestBadSocket(t *testing.T) {
	for _, socket := range []string{"", "@abstract", strings.Repeat("/long", 30)} {
		if _, err := podresources.New(socket, store.New(), podresources.Options{}); err == nil {
			t.Errorf("%q was accepted", socket)
		}
	}
}
