package claims

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	drav1 "k8s.io/kubelet/pkg/apis/dra/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func fails(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Fatalf("got error %v, want %s", err, want)
	}
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

// rig is a manager and all around it: the API server, the drivers and the runtime.
type rig struct {
	*Manager
	t    *testing.T
	root string
	// during is called within each call to a driver, once that has had its effect.
	during func(ctx context.Context, call string) error
	// tamper edits a driver's reply to a prepare.
	tamper   func(map[string]*drav1.NodePrepareResourceResponse)
	objects  map[string]*resourcev1.ResourceClaim
	absent   map[string]bool // drivers
	running  map[types.UID]bool
	health   map[string]v1.ResourceHealthStatus // by device
	observer func(string)

	mu       sync.Mutex
	calls    []string
	prepared map[string]bool // "driver/claimUID"
	woken    []types.UID
}

func newRig(t *testing.T) *rig {
	r := &rig{
		t: t, root: t.TempDir(), objects: map[string]*resourcev1.ResourceClaim{}, absent: map[string]bool{},
		running: map[types.UID]bool{}, health: map[string]v1.ResourceHealthStatus{}, prepared: map[string]bool{},
	}
	r.restart()
	return r
}

// restart replaces the manager with one that knows only what is on the disk.
func (r *rig) restart(restored ...*v1.Pod) {
	r.t.Helper()
	var err error
	r.Manager, err = New(r.root, r.getClaim, r, Options{Runtime: r, Wake: func(uid types.UID) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.woken = append(r.woken, uid)
	}})
	check.Must(r.t, err)
	for _, pod := range restored {
		r.RestorePod(r.t.Context(), nodekit.RestoreArgs{Pod: pod})
	}
}

func (r *rig) getClaim(_ context.Context, _, name string) (*resourcev1.ResourceClaim, error) {
	if r.objects[name] == nil {
		return nil, errors.New("not found")
	}
	return r.objects[name], nil
}

func (r *rig) ObservePod(_ context.Context, uid types.UID) (*nodekit.PodState, error) {
	return &nodekit.PodState{Sandboxes: []nodekit.SandboxState{{Ready: r.running[uid]}}}, nil
}

func (r *rig) OnChange(observer func(string)) { r.observer = observer }

func (r *rig) Health(_, _, device string) (v1.ResourceHealth, bool) {
	health, ok := r.health[device]
	return v1.ResourceHealth{Health: health}, ok
}

func (r *rig) Client(driver string) (drav1.DRAPluginClient, error) {
	if r.absent[driver] {
		return nil, fmt.Errorf("%s is absent", driver)
	}
	return fakeDriver{r, driver}, nil
}

type fakeDriver struct {
	*rig
	name string
}

func (d fakeDriver) call(ctx context.Context, verb string, claims []*drav1.Claim) error {
	call := d.name + " " + verb
	d.mu.Lock()
	for _, c := range claims {
		call += " " + c.GetUid()
		if verb == "prepare" {
			d.prepared[d.name+"/"+c.GetUid()] = true
		} else {
			delete(d.prepared, d.name+"/"+c.GetUid())
		}
	}
	d.calls = append(d.calls, call)
	d.mu.Unlock()
	if d.during != nil {
		return d.during(ctx, call)
	}
	return nil
}

func (d fakeDriver) NodePrepareResources(ctx context.Context, in *drav1.NodePrepareResourcesRequest, _ ...grpc.CallOption) (*drav1.NodePrepareResourcesResponse, error) {
	claims := map[string]*drav1.NodePrepareResourceResponse{}
	for _, c := range in.GetClaims() {
		reply := &drav1.NodePrepareResourceResponse{}
		for _, r := range d.objects[c.GetName()].Status.Allocation.Devices.Results {
			if r.Driver == d.name {
				reply.Devices = append(reply.Devices, &drav1.Device{
					RequestNames: strings.Fields(r.Request), PoolName: r.Pool, DeviceName: r.Device, CdiDeviceIds: []string{"cdi=" + r.Device},
				})
			}
		}
		claims[c.GetUid()] = reply
	}
	if d.tamper != nil {
		d.tamper(claims)
	}
	return &drav1.NodePrepareResourcesResponse{Claims: claims}, d.call(ctx, "prepare", in.GetClaims())
}

func (d fakeDriver) NodeUnprepareResources(ctx context.Context, in *drav1.NodeUnprepareResourcesRequest, _ ...grpc.CallOption) (*drav1.NodeUnprepareResourcesResponse, error) {
	claims := map[string]*drav1.NodeUnprepareResourceResponse{}
	for _, c := range in.GetClaims() {
		claims[c.GetUid()] = nil
	}
	return &drav1.NodeUnprepareResourcesResponse{Claims: claims}, d.call(ctx, "unprepare", in.GetClaims())
}

// claim makes a claim whose UID is its name. A device is "driver:name:request".
func (r *rig) claim(name string, devices ...string) *resourcev1.ResourceClaim {
	c := &resourcev1.ResourceClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name, UID: types.UID(name)}}
	c.Status.Allocation = &resourcev1.AllocationResult{}
	for _, device := range devices {
		f := strings.Split(device, ":")
		c.Status.Allocation.Devices.Results = append(c.Status.Allocation.Devices.Results,
			resourcev1.DeviceRequestAllocationResult{Driver: f[0], Pool: "pool", Device: f[1], Request: f[2]})
	}
	r.objects[name] = c
	return c
}

// newPod makes a pod whose UID is its name, with a container that has all of the claims.
func (r *rig) newPod(name string, claims ...string) *v1.Pod {
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name, UID: types.UID(name)}}
	c := v1.Container{Name: "main"}
	for i, claim := range claims {
		alias := fmt.Sprint("c", i)
		pod.Spec.ResourceClaims = append(pod.Spec.ResourceClaims, v1.PodResourceClaim{Name: alias, ResourceClaimName: &claim})
		c.Resources.Claims = append(c.Resources.Claims, v1.ResourceClaim{Name: alias})
		status := &r.objects[claim].Status
		status.ReservedFor = append(status.ReservedFor, resourcev1.ResourceClaimConsumerReference{UID: pod.UID})
	}
	pod.Spec.Containers = []v1.Container{c}
	return pod
}

func (r *rig) preparePod(pod *v1.Pod) error {
	return r.PreparePod(r.t.Context(), nodekit.PodArgs{Pod: pod})
}

func (r *rig) release(uid types.UID) error {
	if err := r.ReleasePod(r.t.Context(), nodekit.EndArgs{UID: uid}); err != nil {
		return err
	}
	return r.CleanUpPod(r.t.Context(), nodekit.EndArgs{UID: uid})
}

func (r *rig) cdiDevices(pod *v1.Pod) ([]string, error) {
	var options nodekit.ContainerOptions
	err := r.ConfigureContainer(r.t.Context(), nodekit.ContainerArgs{Pod: pod, Container: &pod.Spec.Containers[0], Options: &options})
	return options.CDIDevices, err
}

func (r *rig) expectDevices(pod *v1.Pod, want ...string) {
	r.t.Helper()
	got, err := r.cdiDevices(pod)
	check.Must(r.t, err)
	equal(r.t, "CDI devices", got, want)
}

// expectCalls checks the calls since the last check, in sorted order.
func (r *rig) expectCalls(want ...string) {
	r.t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	equal(r.t, "calls", slices.Sorted(slices.Values(r.calls)), want)
	r.calls = nil
}

func (r *rig) expectWoken(want ...types.UID) {
	r.t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	equal(r.t, "pods woken", r.woken, want)
	r.woken = nil
}

func (r *rig) leftovers() []types.UID {
	uids, err := r.ListLeftovers(r.t.Context())
	check.Must(r.t, err)
	return uids
}

func (r *rig) expectNothingLeft() {
	r.t.Helper()
	equal(r.t, "claims that drivers have", slices.Collect(maps.Keys(r.prepared)), nil)
	equal(r.t, "pods in memory", r.leftovers(), nil)
	r.restart()
	equal(r.t, "pods on disk", r.leftovers(), nil)
}
