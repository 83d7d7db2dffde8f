package deviceplugin_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/deviceplugin"
	"github.com/nodekit/nodekit/registration"
)

const (
	gpu   = "example.com/gpu"
	grace = 5 * time.Minute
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
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func fails(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want an error with %q", err, text)
	}
}

func waits(t *testing.T, err error, text string) {
	t.Helper()
	fails(t, err, text)
	if _, ok := errors.AsType[*nodekit.WaitError](err); !ok {
		t.Fatalf("got %T (%v), want a wait", err, err)
	}
}

func refused(t *testing.T, err error, text string) {
	t.Helper()
	fails(t, err, text)
	if refusal, ok := errors.AsType[*nodekit.RefusalError](err); !ok || refusal.Reason != "UnexpectedAdmissionError" {
		t.Fatalf("got %#v, want an UnexpectedAdmissionError", err)
	}
}

// pass lets time pass in a bubble, where that takes none.
func pass(d time.Duration) {
	<-time.After(d)
	synctest.Wait()
}

// newPod takes containers as "name=GPUs". A name that begins with init or side is of that kind.
func newPod(uid types.UID, containers ...string) *v1.Pod {
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid, Name: string(uid), Namespace: "ns"}}
	for _, text := range containers {
		name, count, _ := strings.Cut(text, "=")
		c := v1.Container{Name: name, Resources: v1.ResourceRequirements{Limits: v1.ResourceList{gpu: resource.MustParse(count)}}}
		switch {
		case strings.HasPrefix(name, "side"):
			c.RestartPolicy = new(v1.ContainerRestartPolicyAlways)
			fallthrough
		case strings.HasPrefix(name, "init"):
			pod.Spec.InitContainers = append(pod.Spec.InitContainers, c)
		default:
			pod.Spec.Containers = append(pod.Spec.Containers, c)
		}
	}
	return pod
}

func containersOf(pod *v1.Pod) []v1.Container {
	return slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers)
}

func containerOf(pod *v1.Pod, name string) *v1.Container {
	all := containersOf(pod)
	return &all[slices.IndexFunc(all, func(c v1.Container) bool { return c.Name == name })]
}

// plugin is a device plugin. Its answer names the devices in the variable GPUS.
type plugin struct {
	api.UnimplementedDevicePluginServer
	preStart func() error
	prefer   func(*api.ContainerPreferredAllocationRequest) []string
	allocate func(ctx context.Context, ids []string) (*api.AllocateResponse, error)

	server  *grpc.Server
	mu      sync.Mutex
	devices []*api.Device
	changed chan struct{}
	calls   []string
}

func newPlugin(devices string) *plugin {
	p := &plugin{changed: make(chan struct{})}
	p.list(devices)
	return p
}

// list takes IDs such as "a b@1 !c": b is on NUMA node 1, and c is unhealthy.
func (p *plugin) list(devices string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.devices = nil
	for text := range strings.FieldsSeq(devices) {
		d := &api.Device{Health: api.Healthy}
		text, isUnhealthy := strings.CutPrefix(text, "!")
		if isUnhealthy {
			d.Health = api.Unhealthy
		}
		id, node, _ := strings.Cut(text, "@")
		if number, err := strconv.Atoi(node); err == nil {
			d.Topology = &api.TopologyInfo{Nodes: []*api.NUMANode{{ID: int64(number)}}}
		}
		d.ID = id
		p.devices = append(p.devices, d)
	}
	close(p.changed)
	p.changed = make(chan struct{})
}

func (p *plugin) serve(t *testing.T, listener net.Listener) {
	p.server = grpc.NewServer(grpc.WaitForHandlers(true))
	api.RegisterDevicePluginServer(p.server, p)
	go func() { _ = p.server.Serve(listener) }()
	t.Cleanup(p.server.Stop)
}

func (p *plugin) note(format string, args ...any) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.calls = append(p.calls, fmt.Sprintf(format, args...))
}

func (p *plugin) takeCalls() (calls []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	calls, p.calls = p.calls, nil
	return calls
}

func (p *plugin) GetDevicePluginOptions(context.Context, *api.Empty) (*api.DevicePluginOptions, error) {
	return &api.DevicePluginOptions{PreStartRequired: p.preStart != nil, GetPreferredAllocationAvailable: p.prefer != nil}, nil
}

func (p *plugin) ListAndWatch(_ *api.Empty, stream grpc.ServerStreamingServer[api.ListAndWatchResponse]) error {
	for {
		p.mu.Lock()
		devices, changed := p.devices, p.changed
		p.mu.Unlock()
		if err := stream.Send(&api.ListAndWatchResponse{Devices: devices}); err != nil {
			return err
		}
		select {
		case <-changed:
		case <-stream.Context().Done():
			return nil
		}
	}
}

func (p *plugin) GetPreferredAllocation(_ context.Context, request *api.PreferredAllocationRequest) (*api.PreferredAllocationResponse, error) {
	asked := request.ContainerRequests[0]
	p.note("prefer %d of %v with %v", asked.AllocationSize, asked.AvailableDeviceIDs, asked.MustIncludeDeviceIDs)
	return &api.PreferredAllocationResponse{ContainerResponses: []*api.ContainerPreferredAllocationResponse{{DeviceIDs: p.prefer(asked)}}}, nil
}

func (p *plugin) Allocate(ctx context.Context, request *api.AllocateRequest) (*api.AllocateResponse, error) {
	ids := request.ContainerRequests[0].DevicesIds
	p.note("allocate %v", ids)
	if p.allocate != nil {
		return p.allocate(ctx, ids)
	}
	return naming(ids), nil
}

func (p *plugin) PreStartContainer(_ context.Context, request *api.PreStartContainerRequest) (*api.PreStartContainerResponse, error) {
	p.note("prestart %v", request.DevicesIds)
	return &api.PreStartContainerResponse{}, p.preStart()
}

func answering(answer *api.ContainerAllocateResponse) *api.AllocateResponse {
	return &api.AllocateResponse{ContainerResponses: []*api.ContainerAllocateResponse{answer}}
}

func naming(ids []string) *api.AllocateResponse {
	return answering(&api.ContainerAllocateResponse{Envs: map[string]string{"GPUS": strings.Join(ids, ",")}})
}

func preferLast(asked *api.ContainerPreferredAllocationRequest) []string {
	ids := slices.Clone(asked.AvailableDeviceIDs)
	slices.Reverse(ids)
	return slices.Concat(asked.MustIncludeDeviceIDs, ids[:int(asked.AllocationSize)-len(asked.MustIncludeDeviceIDs)])
}

// fakeRuntime has a sandbox for each pod, and the newest instance of each container.
type fakeRuntime struct {
	runtimeapi.RuntimeServiceClient
	sandboxes  map[types.UID]bool
	containers map[string]*fakeContainer // by "uid/name"
}

type fakeContainer struct {
	*runtimeapi.Container
	env []string
	// untraceable keeps the environment out of its status.
	untraceable bool
}

func (r *fakeRuntime) RuntimeService() runtimeapi.RuntimeServiceClient { return r }

func labelsOf(uid types.UID) map[string]string {
	return map[string]string{kubelettypes.KubernetesPodUIDLabel: string(uid)}
}

func (r *fakeRuntime) Sandboxes(context.Context, *runtimeapi.PodSandboxFilter) iter.Seq2[*runtimeapi.PodSandbox, error] {
	return func(yield func(*runtimeapi.PodSandbox, error) bool) {
		for uid := range r.sandboxes {
			if !yield(&runtimeapi.PodSandbox{Id: string(uid), Labels: labelsOf(uid)}, nil) {
				return
			}
		}
	}
}

func (r *fakeRuntime) Containers(context.Context, *runtimeapi.ContainerFilter) iter.Seq2[*runtimeapi.Container, error] {
	return func(yield func(*runtimeapi.Container, error) bool) {
		for _, c := range r.containers {
			if !yield(c.Container, nil) {
				return
			}
		}
	}
}

func (r *fakeRuntime) ContainerStatus(_ context.Context, request *runtimeapi.ContainerStatusRequest, _ ...grpc.CallOption) (*runtimeapi.ContainerStatusResponse, error) {
	c := r.containers[request.ContainerId]
	if c == nil {
		return nil, status.Error(codes.NotFound, "no such container")
	}
	env, err := json.Marshal(c.env)
	if c.untraceable {
		env = []byte("[]")
	}
	return &runtimeapi.ContainerStatusResponse{
		Status: &runtimeapi.ContainerStatus{State: c.State},
		Info:   map[string]string{"info": fmt.Sprintf(`{"runtimeSpec":{"process":{"env":%s}}}`, env)},
	}, err
}

func (r *fakeRuntime) add(uid types.UID, name string, annotations map[string]string, env ...string) {
	id := string(uid) + "/" + name
	r.sandboxes[uid] = true
	r.containers[id] = &fakeContainer{env: env, Container: &runtimeapi.Container{
		Id: id, PodSandboxId: string(uid), Metadata: &runtimeapi.ContainerMetadata{Name: name},
		State: runtimeapi.ContainerState_CONTAINER_RUNNING, Labels: labelsOf(uid), Annotations: annotations,
	}}
}

func (r *fakeRuntime) exit(id string) {
	r.containers[id].State = runtimeapi.ContainerState_CONTAINER_EXITED
}

func (r *fakeRuntime) stopPod(uid types.UID) {
	delete(r.sandboxes, uid)
	for id, c := range r.containers {
		if c.PodSandboxId == string(uid) {
			r.exit(id)
		}
	}
}

// node is a manager and what surrounds it, which outlasts restarts.
type node struct {
	*deviceplugin.Manager
	t       *testing.T
	opts    deviceplugin.Options
	runtime *fakeRuntime
	stop    func()
	// near has the NUMA nodes of each "uid/container".
	near map[string]nodekit.NUMANodes
	// deregisters are called when the manager stops.
	deregisters []func()

	// mu stands for the heartbeat's lock: AmendNode is called under it.
	mu        sync.Mutex
	shown     v1.Node
	amended   chan struct{}
	woken     map[types.UID]int
	ended     map[types.UID]nodekit.Termination
	events    []string
	listeners map[string]*bufconn.Listener
}

func newNode(t *testing.T) *node {
	root, err := os.MkdirTemp("", "dp") // t.TempDir can be too long for a socket.
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(root) })
	n := &node{
		t: t, runtime: &fakeRuntime{sandboxes: map[types.UID]bool{}, containers: map[string]*fakeContainer{}},
		near: map[string]nodekit.NUMANodes{}, amended: make(chan struct{}, 1), woken: map[types.UID]int{},
		ended: map[types.UID]nodekit.Termination{}, listeners: map[string]*bufconn.Listener{},
	}
	n.shown.UID = "node"
	n.opts = deviceplugin.Options{
		Dir: filepath.Join(root, "plugins"), RootDir: root, Runtime: n.runtime, Recorder: n, NodeChanged: n.amend,
		Affinity: func(uid types.UID, container string) nodekit.NUMAAffinity {
			return nodekit.NUMAAffinity{Nodes: n.near[string(uid)+"/"+container]}
		},
		Wake: func(uid types.UID) { n.locked(func() { n.woken[uid]++ }) },
		EndPod: func(_ context.Context, uid types.UID, why nodekit.Termination) error {
			n.locked(func() { n.ended[uid] = why })
			return nil
		},
	}
	return n
}

// inBubble runs a test with a fake clock, and a running manager whose plugins are in memory.
func inBubble(t *testing.T, test func(*testing.T, *node)) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode(t)
		n.opts.NoSocket = true
		n.opts.Dial = func(ctx context.Context, _, path string) (net.Conn, error) {
			var listener *bufconn.Listener
			n.locked(func() { listener = n.listeners[path] })
			if listener == nil {
				return nil, os.ErrNotExist
			}
			return listener.DialContext(ctx)
		}
		n.begin()
		synctest.Wait()
		test(t, n)
	})
}

func (n *node) locked(f func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	f()
}

func (n *node) Event(_ runtime.Object, _, _, message string) {
	n.locked(func() { n.events = append(n.events, message) })
}

func (n *node) amend() {
	n.locked(func() { n.AmendNode(&n.shown) })
	select {
	case n.amended <- struct{}{}:
	default:
	}
}

// begin runs a new manager.
func (n *node) begin() {
	m, err := deviceplugin.New(n.opts)
	must(n.t, err)
	n.Manager = m
	ctx, cancel := context.WithCancel(n.t.Context())
	done := make(chan error)
	go func() { done <- m.Run(ctx) }()
	n.stop = sync.OnceFunc(func() {
		cancel()
		for _, deregister := range n.deregisters {
			deregister()
		}
		n.deregisters = nil
		must(n.t, <-done)
	})
	n.t.Cleanup(n.stop)
}

// restart stops the manager, does the deeds, and runs another. No plugin or pod is back yet.
func (n *node) restart(deeds ...func()) {
	n.stop()
	for _, deed := range deeds {
		deed()
	}
	n.begin()
	synctest.Wait()
}

func (n *node) reboot() {
	for uid := range n.runtime.sandboxes {
		n.runtime.stopPod(uid)
	}
}

func (n *node) checkpoint() string { return filepath.Join(n.opts.Dir, "kubelet_internal_checkpoint") }

func (n *node) readCheckpoint() []byte {
	data, err := os.ReadFile(n.checkpoint())
	must(n.t, err)
	return data
}

func (n *node) writeCheckpoint(data []byte) { must(n.t, os.WriteFile(n.checkpoint(), data, 0o600)) }
func (n *node) loseCheckpoint()             { must(n.t, os.Remove(n.checkpoint())) }

// plug registers a plugin as plugins_registry would.
func (n *node) plug(p *plugin) *plugin {
	pass(time.Millisecond) // Each is newer than the last.
	listener := bufconn.Listen(1 << 16)
	path := filepath.Join(n.opts.Dir, fmt.Sprint(len(n.listeners)))
	n.locked(func() { n.listeners[path] = listener })
	p.serve(n.t, listener)
	deregister, err := n.Register(n.t.Context(), registration.Plugin{Name: gpu, Endpoint: path, Versions: []string{api.Version}, Since: time.Now()})
	must(n.t, err)
	n.deregisters = append(n.deregisters, deregister)
	synctest.Wait()
	return p
}

func (n *node) unplug(p *plugin) {
	p.server.Stop()
	synctest.Wait()
}

func (n *node) relist(p *plugin, devices string) {
	p.list(devices)
	synctest.Wait()
}

// offered returns a resource of the Node as "allocatable/capacity".
func (n *node) offered(name v1.ResourceName) string {
	n.mu.Lock()
	defer n.mu.Unlock()
	allocatable, capacity := n.shown.Status.Allocatable[name], n.shown.Status.Capacity[name]
	return fmt.Sprintf("%d/%d", allocatable.Value(), capacity.Value())
}

// wasWoken reports whether the pod has been woken since the last call.
func (n *node) wasWoken(uid types.UID) bool {
	synctest.Wait()
	n.mu.Lock()
	defer n.mu.Unlock()
	defer delete(n.woken, uid)
	return n.woken[uid] > 0
}

// admit proposes, commits and rolls back as package lifecycle does.
func (n *node) admit(pod *v1.Pod) error {
	err := n.ProposePod(n.t.Context(), nodekit.ProposeArgs{Pod: pod})
	if err != nil {
		n.release(pod.UID)
		return err
	}
	must(n.t, n.AdmitPod(n.t.Context(), nodekit.AdmitArgs{Pod: pod}))
	return nil
}

func (n *node) restore(pods ...*v1.Pod) {
	for _, pod := range pods {
		n.RestorePod(n.t.Context(), nodekit.RestoreArgs{Pod: pod})
	}
}

func (n *node) prepare(pod *v1.Pod) error {
	return n.PreparePod(n.t.Context(), nodekit.PodArgs{Pod: pod})
}

func (n *node) release(uid types.UID) {
	must(n.t, n.ReleasePod(n.t.Context(), nodekit.EndArgs{UID: uid}))
}

func (n *node) end(uid types.UID) {
	n.runtime.stopPod(uid)
	n.release(uid)
	must(n.t, n.CleanUpPod(n.t.Context(), nodekit.EndArgs{UID: uid}))
}

func (n *node) leftovers() []types.UID {
	uids, err := n.ListLeftovers(n.t.Context())
	must(n.t, err)
	return uids
}

func (n *node) configure(pod *v1.Pod, name string, options *nodekit.ContainerOptions) error {
	return n.ConfigureContainer(n.t.Context(), nodekit.ContainerArgs{Pod: pod, Container: containerOf(pod, name), Options: options})
}

// tryStart starts a container, and returns the devices that its environment names.
func (n *node) tryStart(pod *v1.Pod, name string) (ids string, err error) {
	options := &nodekit.ContainerOptions{Annotations: map[string]string{}}
	if err := n.configure(pod, name, options); err != nil {
		return "", err
	}
	var env []string
	for _, v := range options.Env {
		env, ids = append(env, v.Name+"="+v.Value), v.Value
	}
	n.runtime.add(pod.UID, name, options.Annotations, env...)
	return ids, nil
}

func (n *node) start(pod *v1.Pod, name string) string {
	n.t.Helper()
	ids, err := n.tryStart(pod, name)
	must(n.t, err)
	return ids
}

// startAll prepares a pod and starts its containers. It returns their devices, as "a,b c".
func (n *node) startAll(pod *v1.Pod) string {
	n.t.Helper()
	must(n.t, n.prepare(pod))
	var all []string
	for _, c := range containersOf(pod) {
		all = append(all, n.start(pod, c.Name))
		if strings.HasPrefix(c.Name, "init") {
			n.runtime.exit(string(pod.UID) + "/" + c.Name)
		}
	}
	return strings.Join(all, " ")
}

// run is startAll for a new pod.
func (n *node) run(pod *v1.Pod) string {
	n.t.Helper()
	must(n.t, n.admit(pod))
	return n.startAll(pod)
}

func (n *node) held(pod *v1.Pod, name string) string {
	var ids []string
	for _, d := range n.AllocatedDevices(pod, containerOf(pod, name)) {
		ids = append(ids, d.ID)
	}
	return strings.Join(ids, ",")
}
