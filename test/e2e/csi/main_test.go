//go:build e2e

// Package csi tests CSI volumes, with the real controller manager attaching and detaching.
package csi

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/proto"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/binddriver"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestMain(m *testing.M) { testbed.Main(m) }

var (
	startCluster sync.Once
	cluster      *testbed.Cluster
)

// forAllTests owns what lasts as long as the bed.
type forAllTests struct{ *testing.T }

func (forAllTests) Cleanup(func()) {}

// world is a test's own node, in the cluster that all share.
type world struct {
	*testing.T
	node *testbed.Node
	// driver is nil until startDriver.
	driver *binddriver.Driver
}

func newWorld(t *testing.T) *world {
	t.Parallel()
	startCluster.Do(func() {
		cluster = testbed.NewCluster(forAllTests{t}, testbed.ClusterOptions{Controllers: true})
	})
	if cluster == nil {
		t.Fatal("the cluster failed to start")
	}
	return &world{T: t, node: addNode(t)}
}

func addNode(t *testing.T) *testbed.Node {
	return cluster.AddNode(t, testbed.NodeOptions{Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.SyncFrequency.Duration = refreshPeriod
		c.VolumeStatsAggPeriod.Duration = refreshPeriod
	}})
}

// driverName is the test's own, because a CSIDriver is the whole cluster's.
func (w *world) driverName() string { return w.node.Name + ".nodekit.test" }

// describeDriver creates the CSIDriver, and has the driver's volumes attached.
func (w *world) describeDriver(name string, spec storagev1.CSIDriverSpec) {
	testbed.Create(w, cluster.Client.StorageV1().CSIDrivers(), &storagev1.CSIDriver{ObjectMeta: named(name), Spec: spec})
	cluster.StartAttacher(w, name)
}

func (w *world) startDriver(spec storagev1.CSIDriverSpec, capabilities ...csiapi.NodeServiceCapability_RPC_Type) {
	w.describeDriver(w.driverName(), spec)
	w.driver = binddriver.Start(w, w.node, binddriver.Options{Name: w.driverName(), Capabilities: capabilities})
	w.waitRegistered(w.driverName(), true)
}

func (w *world) waitRegistered(driver string, registered bool) (csiNode *storagev1.CSINode) {
	w.Helper()
	testbed.Eventually(w, fmt.Sprintf("%s to be in the CSINode: %t", driver, registered), func(ctx context.Context) (err error) {
		if csiNode, err = cluster.Client.StorageV1().CSINodes().Get(ctx, w.node.Name, metav1.GetOptions{}); err != nil {
			return err
		}
		if slices.ContainsFunc(csiNode.Spec.Drivers, func(d storagev1.CSINodeDriver) bool { return d.Name == driver }) != registered {
			return fmt.Errorf("it has %v", csiNode.Spec.Drivers)
		}
		return nil
	})
	return csiNode
}

// claim makes a volume of the test's driver that has a file "name".
func (w *world) claim(name string, edits ...func(*v1.PersistentVolume)) *v1.PersistentVolume {
	testbed.WriteFile(w, filepath.Join(w.driver.VolumeDir(name), "name"), name)
	return binddriver.Claim(w.T, cluster, w.driverName(), name, edits...)
}

func podWith(name string, claims ...string) *v1.Pod {
	pod := testbed.NewPod(name, testbed.Idle("main"))
	for _, claim := range claims {
		binddriver.Mount(pod, claim)
	}
	return pod
}

func (w *world) create(pod *v1.Pod) *testbed.Pod { return w.node.CreatePod(w.T, pod) }

// run creates a pod and waits until it is ready.
func (w *world) run(spec *v1.Pod) *testbed.Pod {
	w.Helper()
	pod := w.create(spec)
	pod.WaitReady(w)
	return pod
}

func (w *world) remove(pods ...*testbed.Pod) {
	w.Helper()
	for _, pod := range pods {
		pod.Delete(w)
	}
	for _, pod := range pods {
		pod.WaitGone(w)
	}
}

func named(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name} }

func hash(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }

func (w *world) pluginDir(below ...string) string {
	return filepath.Join(w.node.RootDir, "plugins/kubernetes.io/csi", filepath.Join(below...))
}

func (w *world) stagingPath(handle string) string {
	return w.pluginDir(w.driverName(), hash(handle), "globalmount")
}

func (w *world) targetPath(pod *testbed.Pod, name string) string {
	return filepath.Join(w.node.RootDir, "pods", string(pod.UID), "volumes/kubernetes.io~csi", name, "mount")
}

func recordOf(path string) string { return filepath.Join(filepath.Dir(path), "vol_data.json") }

func (w *world) isInUse(handle string) bool {
	name := v1.UniqueVolumeName("kubernetes.io/csi/" + w.driverName() + "^" + handle)
	return slices.Contains(w.node.Object(w).Status.VolumesInUse, name)
}

// waitReleased waits until the node has no volume attached, mounted or on record.
func (w *world) waitReleased() {
	w.Helper()
	w.node.Wait(w, "without volumes", func(node *v1.Node) bool { return len(node.Status.VolumesInUse)+len(node.Status.VolumesAttached) == 0 })
	testbed.Eventually(w, "the volumes' files to go", func(context.Context) error {
		var left []string
		_ = filepath.WalkDir(w.node.RootDir, func(path string, entry fs.DirEntry, err error) error {
			isVolumes := strings.Contains(path, "kubernetes.io/csi/") || strings.Contains(path, "kubernetes.io~csi/")
			if err == nil && isVolumes && (!entry.IsDir() || strings.HasSuffix(path, "mount")) {
				left = append(left, path)
			}
			return nil
		})
		if len(left) > 0 {
			return fmt.Errorf("these are left: %q", left)
		}
		return nil
	})
}

// on has a function stand before the calls of one method.
func (w *world) on(method string, interceptor func(ctx context.Context, proceed func() error) error) {
	w.driver.Intercept(func(ctx context.Context, called string, _ proto.Message, proceed func() error) error {
		if called != method {
			return proceed()
		}
		return interceptor(ctx, proceed)
	})
}

func hang(ctx context.Context, _ func() error) error {
	<-ctx.Done()
	return ctx.Err()
}

// waitRequests waits until the driver has had so many requests of a type, and returns them.
func waitRequests[R proto.Message](w *world, count int) (requests []R) {
	w.Helper()
	testbed.Eventually(w, fmt.Sprintf("%d of %T", count, *new(R)), func(context.Context) error {
		if requests = binddriver.Requests[R](w.driver); len(requests) < count {
			return fmt.Errorf("there were %d", len(requests))
		}
		return nil
	})
	return requests
}

func (w *world) wantFile(path, want string) {
	w.Helper()
	content, err := os.ReadFile(path)
	check.Must(w, err)
	check.Equal(w, path, string(content), want)
}

// wantNotStarted fails the test if the runtime has a container of the pod.
func (w *world) wantNotStarted(pod *testbed.Pod) {
	w.Helper()
	if containers := w.node.Runtime.Containers(w, pod.UID); len(containers) > 0 {
		w.Errorf("%s has a container without its volume", pod)
	}
}
