package heartbeat

import (
	"context"
	"encoding/json"
	"errors"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/fstest"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	coordination "k8s.io/api/coordination/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	coordinationv1 "k8s.io/client-go/kubernetes/typed/coordination/v1"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
)

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateComparable(netip.Addr{}, netip.Prefix{}), cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func ips(texts ...string) (addrs []netip.Addr) {
	for _, text := range texts {
		addrs = append(addrs, netip.MustParseAddr(text))
	}
	return addrs
}

func prefixes(texts ...string) (cidrs []netip.Prefix) {
	for _, text := range texts {
		cidrs = append(cidrs, netip.MustParsePrefix(text))
	}
	return cidrs
}

func fakeHost() fstest.MapFS {
	host := fstest.MapFS{}
	for name, content := range map[string]string{
		"proc/meminfo":                   "MemTotal:        8388608 kB\nSwapTotal:             0 kB\n",
		"proc/sys/kernel/osrelease":      "6.1.0\n",
		"proc/sys/kernel/random/boot_id": "boot-1\n",
		"sys/devices/system/cpu/online":  "0-2,4\n",
		"etc/machine-id":                 "machine\n",
		"usr/lib/os-release":             "NAME=Some\nPRETTY_NAME=\"Some Linux 1\"\n",

		"sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages":    "512\n",
		"sys/kernel/mm/hugepages/hugepages-1048576kB/nr_hugepages": "0\n",
	} {
		host[name] = &fstest.MapFile{Data: []byte(content)}
	}
	return host
}

// world is everything around a heartbeat: a host, a runtime and an API server.
// Tests change it through [world.edit], inside a synctest bubble.
type world struct {
	mu   sync.Mutex
	host fstest.MapFS

	resolved, local, routed []netip.Addr

	status            RuntimeStatus
	statusErr, health error
	statusHangs       bool
	statusCalls       int
	images            []v1.ContainerImage
	cidrs             []netip.Prefix
	cidrErr           error

	node     *v1.Node
	lease    *coordination.Lease
	version  int
	watchers []*watch.RaceFreeFakeWatcher
	// admit changes what is stored, as a server that lacks a field does.
	admit                 func(*v1.Node)
	apiDown, watchStalled bool
	nodeWrites, renewals  int

	events               []string
	changes, unreachable int
}

func newWorld() *world {
	return &world{host: fakeHost(), local: ips("10.0.0.1"), routed: ips("10.0.0.1"), status: RuntimeStatus{Version: "fake://1"}}
}

// start runs a heartbeat until the test ends or stop is called.
func (w *world) start(t *testing.T, opts Options) (h *Heartbeat, stop func()) {
	t.Helper()
	opts.Recorder = w
	opts.Healthy = func() error { defer w.lock()(); return w.health }
	opts.OnChange = func() { defer w.lock()(); w.changes++ }
	opts.OnUnreachable = func() { defer w.lock()(); w.unreachable++ }
	h, err := newOnHost("node", w, opts, w.host, w)
	if err != nil {
		t.Fatal(err)
	}
	h.nodes, h.leases = fakeNodes{world: w}, fakeLeases{world: w}
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error)
	go func() { done <- h.Run(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(stop)
	synctest.Wait()
	return h, stop
}

func (w *world) lock() (unlock func()) {
	w.mu.Lock()
	return w.mu.Unlock
}

// edit makes a change, and lets the given time pass.
func (w *world) edit(change func(), pass time.Duration) {
	unlock := w.lock()
	change()
	unlock()
	time.Sleep(pass)
	synctest.Wait()
}

// advance lets time pass. Taking the lock orders the test's earlier reads before
// whatever happens meanwhile.
func (w *world) advance(d time.Duration) { w.edit(func() {}, d) }

// editNode changes the Node as another client would.
func (w *world) editNode(change func(*v1.Node)) {
	w.edit(func() {
		node := w.node.DeepCopy()
		change(node)
		w.store(watch.Modified, node)
	}, 0)
}

func (w *world) deleteNode() {
	w.edit(func() {
		w.store(watch.Deleted, w.node.DeepCopy())
		w.node = nil
	}, 0)
}

func (w *world) store(kind watch.EventType, node *v1.Node) *v1.Node {
	w.version++
	node.ResourceVersion = strconv.Itoa(w.version)
	if node.UID == "" {
		node.UID = types.UID("uid-" + node.ResourceVersion)
	}
	if w.admit != nil {
		w.admit(node)
	}
	w.node = node
	for _, watcher := range w.watchers {
		if !w.watchStalled {
			watcher.Action(kind, node.DeepCopy())
		}
	}
	return node.DeepCopy()
}

func (w *world) condition(kind v1.NodeConditionType) v1.NodeCondition {
	return *findCondition(w.node.Status.Conditions, kind)
}

func (w *world) Event(_ runtime.Object, _, reason, _ string) {
	defer w.lock()()
	w.events = append(w.events, reason)
}

func (w *world) lookup(context.Context, string) []netip.Addr {
	defer w.lock()()
	return slices.Clone(w.resolved)
}

func (w *world) has(ip netip.Addr) bool {
	defer w.lock()()
	return slices.Contains(w.local, ip)
}

func (w *world) defaultRoute(netip.Addr) (netip.Addr, bool) {
	defer w.lock()()
	if len(w.routed) == 0 {
		return netip.Addr{}, false
	}
	return w.routed[0], true
}

func (w *world) Status(ctx context.Context) (RuntimeStatus, error) {
	unlock := w.lock()
	w.statusCalls++
	status, err, hangs := w.status, w.statusErr, w.statusHangs
	unlock()
	if hangs {
		<-ctx.Done()
		return RuntimeStatus{}, ctx.Err()
	}
	return status, err
}

// Images lists in another order each time.
func (w *world) Images(context.Context) ([]v1.ContainerImage, error) {
	defer w.lock()()
	slices.Reverse(w.images)
	return slices.Clone(w.images), nil
}

func (w *world) SetPodCIDRs(_ context.Context, cidrs []netip.Prefix) error {
	defer w.lock()()
	if w.cidrErr == nil {
		w.cidrs = cidrs
	}
	return w.cidrErr
}

var (
	errDown     = errors.New("connection refused")
	errNotFound = apierrors.NewNotFound(v1.Resource("things"), "node")
)

type fakeNodes struct {
	corev1.NodeInterface
	*world
}

func (f fakeNodes) List(context.Context, metav1.ListOptions) (*v1.NodeList, error) {
	defer f.lock()()
	if f.apiDown {
		return nil, errDown
	}
	list := &v1.NodeList{ListMeta: metav1.ListMeta{ResourceVersion: strconv.Itoa(f.version)}}
	if f.node != nil {
		list.Items = append(list.Items, *f.node.DeepCopy())
	}
	return list, nil
}

func (f fakeNodes) Watch(context.Context, metav1.ListOptions) (watch.Interface, error) {
	defer f.lock()()
	watcher := watch.NewRaceFreeFake()
	f.watchers = append(f.watchers, watcher)
	return watcher, nil
}

func (f fakeNodes) Get(context.Context, string, metav1.GetOptions) (*v1.Node, error) {
	defer f.lock()()
	if f.node == nil {
		return nil, errNotFound
	}
	return f.node.DeepCopy(), nil
}

func (f fakeNodes) Create(_ context.Context, node *v1.Node, _ metav1.CreateOptions) (*v1.Node, error) {
	defer f.lock()()
	if f.node != nil {
		return nil, apierrors.NewAlreadyExists(v1.Resource("nodes"), node.Name)
	}
	f.nodeWrites++
	return f.store(watch.Added, node.DeepCopy()), nil
}

func (f fakeNodes) Patch(_ context.Context, name string, _ types.PatchType, patch []byte, _ metav1.PatchOptions, _ ...string) (*v1.Node, error) {
	defer f.lock()()
	if f.apiDown {
		return nil, errDown
	}
	if f.node == nil {
		return nil, errNotFound
	}
	old, _ := json.Marshal(f.node)
	patched, err := jsonpatch.MergePatch(old, patch)
	if err != nil {
		return nil, err
	}
	node := new(v1.Node)
	if err := json.Unmarshal(patched, node); err != nil {
		return nil, err
	}
	if node.ResourceVersion != f.node.ResourceVersion {
		return nil, apierrors.NewConflict(v1.Resource("nodes"), name, errors.New("changed"))
	}
	f.nodeWrites++
	return f.store(watch.Modified, node), nil
}

type fakeLeases struct {
	coordinationv1.LeaseInterface
	*world
}

func (f fakeLeases) Get(context.Context, string, metav1.GetOptions) (*coordination.Lease, error) {
	defer f.lock()()
	if f.apiDown {
		return nil, errDown
	}
	if f.lease == nil {
		return nil, errNotFound
	}
	return f.lease.DeepCopy(), nil
}

func (f fakeLeases) Create(_ context.Context, lease *coordination.Lease, _ metav1.CreateOptions) (*coordination.Lease, error) {
	defer f.lock()()
	f.renewals++
	f.lease = lease.DeepCopy()
	return lease, nil
}

func (f fakeLeases) Update(_ context.Context, lease *coordination.Lease, _ metav1.UpdateOptions) (*coordination.Lease, error) {
	defer f.lock()()
	if f.apiDown {
		return nil, errDown
	}
	if f.lease == nil {
		return nil, errNotFound
	}
	f.renewals++
	f.lease = lease.DeepCopy()
	return lease, nil
}
