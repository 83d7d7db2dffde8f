package csi

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/nodekit/nodekit"
)

const (
	nodeName   = "node"
	driverName = "disks.example.com"
	// aWhile is longer than any back-off, and shorter than a refresh period.
	aWhile = 45 * time.Second
)

// bed is a manager with a driver and a cluster. Tests set its fields before they call start.
type bed struct {
	*testing.T
	*Manager
	options Options
	spec    storagev1.CSIDriverSpec
	client  *fake.Clientset
	node    *fakeNode
	driver  *fakeDriver
	// stop ends the manager, as a crash would.
	stop func()

	mu      sync.Mutex
	events  []string
	drivers map[string]*fakeDriver // by endpoint
}

// onBed runs a test under a fake clock.
func onBed(t *testing.T, test func(b *bed)) {
	synctest.Test(t, func(t *testing.T) {
		b := &bed{T: t, client: fake.NewClientset(), drivers: map[string]*fakeDriver{}}
		b.options = Options{RootDir: t.TempDir(), Recorder: b, Dial: b.dial}
		b.node = newFakeNode(b.client)
		b.driver = b.newDriver()
		test(b)
	})
}

// forEach runs a test on a new bed for each case.
func forEach[C any](t *testing.T, cases map[string]C, test func(b *bed, c C)) {
	for name, c := range cases {
		t.Run(name, func(t *testing.T) { onBed(t, func(b *bed) { test(b, c) }) })
	}
}

// start runs a manager, and registers the driver.
func (b *bed) start() {
	b.startAlone()
	b.register(b.driver)
}

func (b *bed) startAlone() {
	b.put(&storagev1.CSIDriver{ObjectMeta: metav1.ObjectMeta{Name: b.driver.plugin.Name}, Spec: b.spec})
	m, err := New(nodeName, b.client.CoreV1(), b.client.StorageV1(), b.node, b.options)
	b.must(err)
	m.selinux = fakeSELinux{}
	b.Manager = m
	b.node.edit(func(*v1.Node) { b.node.amend = m.AmendNode })

	ctx, cancel := context.WithCancel(b.Context())
	var running sync.WaitGroup
	running.Go(func() { _ = m.Run(ctx) })
	b.stop = func() {
		cancel()
		running.Wait()
	}
	b.Cleanup(b.stop)
	synctest.Wait()
}

// register returns a function that takes the driver away.
func (b *bed) register(d *fakeDriver) (deregister func()) {
	deregister, err := b.Register(b.Context(), d.plugin)
	b.must(err)
	b.Cleanup(deregister)
	synctest.Wait()
	return deregister
}

func (b *bed) dial(ctx context.Context, _, address string) (net.Conn, error) {
	b.mu.Lock()
	d := b.drivers[address]
	b.mu.Unlock()
	return d.listener.DialContext(ctx)
}

func (b *bed) Event(_ runtime.Object, _, reason, message string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.events = append(b.events, reason+": "+message)
}

func (b *bed) wantEvent(part string) {
	b.Helper()
	b.mu.Lock()
	defer b.mu.Unlock()
	if !slices.ContainsFunc(b.events, func(event string) bool { return strings.Contains(event, part) }) {
		b.Errorf("no event has %q: %q", part, b.events)
	}
}

// put creates or replaces an API object.
func (b *bed) put(object runtime.Object) {
	if b.client.Tracker().Add(object) == nil {
		return
	}
	kinds, _, err := scheme.Scheme.ObjectKinds(object)
	b.must(err)
	plural, _ := meta.UnsafeGuessKindToResource(kinds[0])
	b.must(b.client.Tracker().Update(plural, object, object.(metav1.Object).GetNamespace()))
}

// newPV stores a bound volume of one byte, whose claim and handle have its name.
func (b *bed) newPV(name string, mode v1.PersistentVolumeAccessMode) *v1.PersistentVolume {
	pv := &v1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1.PersistentVolumeSpec{
		AccessModes:            []v1.PersistentVolumeAccessMode{mode},
		Capacity:               sized(1),
		ClaimRef:               &v1.ObjectReference{Namespace: "shop", Name: name},
		PersistentVolumeSource: v1.PersistentVolumeSource{CSI: &v1.CSIPersistentVolumeSource{Driver: driverName, VolumeHandle: name}},
	}}
	b.put(pv)
	b.put(&v1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name},
		Spec:       v1.PersistentVolumeClaimSpec{AccessModes: pv.Spec.AccessModes},
		Status:     v1.PersistentVolumeClaimStatus{Capacity: sized(1)},
	})
	return pv
}

func sized(bytes int64) v1.ResourceList {
	return v1.ResourceList{v1.ResourceStorage: *resource.NewQuantity(bytes, resource.DecimalSI)}
}

// newPod returns a pod with one volume, a claim. Its UID is its name.
func newPod(name string) *v1.Pod {
	claim := v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: "claim"}}
	return &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, UID: types.UID(name)}, Spec: v1.PodSpec{
		ServiceAccountName: "robot",
		SecurityContext:    &v1.PodSecurityContext{},
		Containers:         []v1.Container{{Name: "main", VolumeMounts: []v1.VolumeMount{{Name: "data"}}}},
		Volumes:            []v1.Volume{{Name: "data", VolumeSource: claim}},
	}}
}

func newInlinePod(name string) *v1.Pod {
	pod := newPod(name)
	pod.Spec.Volumes[0].VolumeSource = v1.VolumeSource{CSI: &v1.CSIVolumeSource{Driver: driverName}}
	return pod
}

func (b *bed) tryPublish(pod *v1.Pod, pv *v1.PersistentVolume) error {
	_, err := b.Publish(b.Context(), pod, &pod.Spec.Volumes[0], pv)
	return err
}

func (b *bed) mustPublish(pod *v1.Pod, pv *v1.PersistentVolume) nodekit.PublishedVolume {
	b.Helper()
	published, err := b.Publish(b.Context(), pod, &pod.Spec.Volumes[0], pv)
	b.must(err)
	return published
}

// mustUnpublish also waits for what follows at once.
func (b *bed) mustUnpublish(pod types.UID) {
	b.Helper()
	b.must(b.UnpublishPod(b.Context(), pod))
	synctest.Wait()
}

// pass lets time go by, and all that is due by then happen.
func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

// wantCalls checks the calls for volumes since it was last called.
func (b *bed) wantCalls(want ...step) {
	b.Helper()
	b.equal("calls", b.driver.takeCalls(), want)
}

func (b *bed) wantInUse(handles ...string) {
	b.Helper()
	var got []string
	for _, name := range b.node.Node().Status.VolumesInUse {
		_, handle, _ := strings.Cut(string(name), "^")
		got = append(got, handle)
	}
	b.equal("volumesInUse", got, handles)
}

// files returns the content of each file under the root directory, by its path from there.
func (b *bed) files() map[string]string {
	files := map[string]string{}
	b.must(filepath.WalkDir(b.options.RootDir, func(path string, entry os.DirEntry, err error) error {
		if content, err := os.ReadFile(path); err == nil {
			files[strings.TrimPrefix(path, b.options.RootDir+"/")] = string(content)
		}
		return err
	}))
	return files
}

func (b *bed) wantNoFiles() {
	b.Helper()
	b.equal("files", b.files(), map[string]string{})
}

func (b *bed) equal(what string, got, want any) {
	b.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		b.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func (b *bed) must(err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

func (b *bed) wantError(err error, part string) {
	b.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		b.Fatalf("got error %v, want one with %q", err, part)
	}
}
