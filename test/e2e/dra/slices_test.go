//go:build e2e

package dra

import (
	"context"
	"fmt"
	"maps"
	"net"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc"
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	drav1 "k8s.io/kubelet/pkg/apis/dra/v1"
	registerapi "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/nodekit/nodekit/draplugin/inventory"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// streamer is a driver that has everything on one socket, and only streams its inventory.
type streamer struct {
	registerapi.UnimplementedRegistrationServer
	inventory.Server
	name string
	node *testbed.Node
	stop func()
}

func startStreamer(t testing.TB, node *testbed.Node, name string) *streamer {
	t.Helper()
	listener, err := net.Listen("unix", filepath.Join(node.RootDir, "plugins_registry", name+".sock"))
	check.Must(t, err)
	server := grpc.NewServer()
	s := &streamer{name: name, node: node, stop: server.Stop}
	s.Register(server)
	registerapi.RegisterRegistrationServer(server, s)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return s
}

func (s *streamer) GetInfo(context.Context, *registerapi.InfoRequest) (*registerapi.PluginInfo, error) {
	return &registerapi.PluginInfo{Type: registerapi.DRAPlugin, Name: s.name, SupportedVersions: []string{drav1.DRAPluginService}}, nil
}

func (s *streamer) NotifyRegistrationStatus(context.Context, *registerapi.RegistrationStatus) (*registerapi.RegistrationStatusResponse, error) {
	return &registerapi.RegistrationStatusResponse{}, nil
}

// publish sets the inventory, and returns the slices once the API shows it.
func (s *streamer) publish(t testing.TB, devices []resourcev1.Device) []resourcev1.ResourceSlice {
	t.Helper()
	check.Must(t, s.Set(inventory.Split(s.node.Name, devices)))
	return s.waitShown(t, devices)
}

// waitShown waits for one whole generation that has the devices' models and is owned by the Node.
func (s *streamer) waitShown(t testing.TB, devices []resourcev1.Device) (shown []resourcev1.ResourceSlice) {
	t.Helper()
	owner := s.node.Object(t).UID
	testbed.Eventually(t, "the inventory to show", func(context.Context) error {
		shown = slicesOf(t, s.node, s.name)
		var all []resourcev1.Device
		for _, slice := range shown {
			if pool := slice.Spec.Pool; pool.Generation != shown[0].Spec.Pool.Generation || pool.ResourceSliceCount != int64(len(shown)) {
				return fmt.Errorf("%s, one of %d, has %+v", slice.Name, len(shown), pool)
			}
			if ref := metav1.GetControllerOf(&slice); ref == nil || ref.UID != owner {
				return fmt.Errorf("%s is owned by %v", slice.Name, ref)
			}
			all = append(all, slice.Spec.Devices...)
		}
		if len(all) != len(devices) || !maps.Equal(models(all), models(devices)) {
			return fmt.Errorf("%d devices show, and are not the %d wanted", len(all), len(devices))
		}
		return nil
	})
	return shown
}

func models(devices []resourcev1.Device) map[string]string {
	byName := map[string]string{}
	for _, d := range devices {
		byName[d.Name] = *d.Attributes["model"].StringValue
	}
	return byName
}

func makeDevices(count int) []resourcev1.Device {
	devices := make([]resourcev1.Device, count)
	for i := range devices {
		devices[i] = resourcev1.Device{Name: fmt.Sprintf("device-%d", i), Attributes: map[resourcev1.QualifiedName]resourcev1.DeviceAttribute{
			"index": {IntValue: new(int64(i))}, "model": {StringValue: new("basic")}, "firmware": {VersionValue: new("1.2.3")},
		}}
	}
	return devices
}

func setModel(device resourcev1.Device, model string) {
	device.Attributes["model"] = resourcev1.DeviceAttribute{StringValue: &model}
}

func selectSlices(node *testbed.Node, driver string) metav1.ListOptions {
	return metav1.ListOptions{FieldSelector: "spec.nodeName=" + node.Name + ",spec.driver=" + driver}
}

func slicesOf(t testing.TB, node *testbed.Node, driver string) []resourcev1.ResourceSlice {
	t.Helper()
	list, err := node.Cluster.Client.ResourceV1().ResourceSlices().List(t.Context(), selectSlices(node, driver))
	check.Must(t, err)
	return list.Items
}

func waitSliceCount(t *testing.T, node *testbed.Node, driver string, count int) (found []resourcev1.ResourceSlice) {
	t.Helper()
	testbed.Eventually(t, fmt.Sprintf("%s to have %d slices", driver, count), func(context.Context) error {
		found = slicesOf(t, node, driver)
		return differs(len(found), count)
	})
	return found
}

// rewritten counts the slices that were made, changed or deleted between two lists.
func rewritten(before, after []resourcev1.ResourceSlice) int {
	versions := map[string]string{}
	for _, slice := range slices.Concat(before, after) {
		if versions[slice.Name] == slice.ResourceVersion {
			delete(versions, slice.Name)
		} else {
			versions[slice.Name] = slice.ResourceVersion
		}
	}
	return len(versions)
}

func TestSlicesFollowTheInventory(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet publishes no driver's slices")
	node := testbed.SharedNode(t)
	client := node.Cluster.Client.ResourceV1().ResourceSlices()
	s := startStreamer(t, node, "follow.test")
	devices := makeDevices(300)
	first := s.publish(t, devices)

	setModel(devices[7], "better")
	second := s.publish(t, devices)
	equal(t, "slices written for one attribute", rewritten(first, second), 1)
	devices = devices[1:]
	third := s.publish(t, devices)
	equal(t, "slices written for one device less", rewritten(second, third), 1)
	for _, d := range devices {
		setModel(d, "best")
	}
	good := s.publish(t, devices)
	equal(t, "generation after a change to every slice", good[0].Spec.Pool.Generation, first[0].Spec.Pool.Generation+1)

	// Only the API server knows that this is no version. The other change must not show either.
	bad := makeDevices(300)
	bad[250].Attributes["firmware"] = resourcev1.DeviceAttribute{VersionValue: new("latest")}
	check.Must(t, s.Set(inventory.Split(node.Name, bad)))
	testbed.Eventually(t, "an event that names the device", func(ctx context.Context) error {
		events, err := node.Cluster.Client.CoreV1().Events("").List(ctx, metav1.ListOptions{FieldSelector: "reason=InvalidDeviceInventory"})
		if err == nil && (len(events.Items) == 0 || !strings.Contains(events.Items[0].Message, `device "device-250": attributes[firmware]`)) {
			err = fmt.Errorf("the events are %v", events.Items)
		}
		return err
	})
	equal(t, "slices written for an invalid inventory", rewritten(good, slicesOf(t, node, s.name)), 0)

	for _, patch := range []string{`{"spec":{"devices":[]}}`, `{"metadata":{"ownerReferences":null}}`, `{"spec":{"pool":{"generation":99}}}`} {
		_, err := client.Patch(t.Context(), good[0].Name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
		check.Must(t, err)
		good = s.waitShown(t, devices)
	}
	check.Must(t, client.Delete(t.Context(), good[1].Name, metav1.DeleteOptions{}))
	s.waitShown(t, devices)

	s.publish(t, devices[:10])
	check.Must(t, s.Set())
	waitSliceCount(t, node, s.name, 0)
}

// TestSlicesAcrossAnAgentRestart lasts for the grace period, which the removals at its end show to have passed.
func TestSlicesAcrossAnAgentRestart(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet deletes every slice when it starts")
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
	stays, leaves := startStreamer(t, node, "stays.test"), startStreamer(t, node, "leaves.test")
	own, dies := startDriver(t, node, pluginConfig{Name: "own.test"}), startDriver(t, node, pluginConfig{Name: "dies.test"})
	// This API server drops taints, which must not look like a change.
	devices := makeDevices(100)
	for i := range devices {
		devices[i].Taints = []resourcev1.DeviceTaint{{Key: "test/slow", Effect: resourcev1.DeviceTaintEffectNoSchedule}}
	}
	streamed, published := stays.publish(t, devices), waitSliceCount(t, node, own.Name, 1)
	leaves.publish(t, makeDevices(1))
	waitSliceCount(t, node, dies.Name, 1)

	node.KillAgent(t)
	dies.end(syscall.SIGKILL)
	node.StartAgent(t)
	leaves.publish(t, makeDevices(2))
	leaves.stop()
	if len(slicesOf(t, node, leaves.name)) == 0 || len(slicesOf(t, node, dies.Name)) == 0 {
		t.Error("slices were removed without a grace period")
	}

	waitSliceCount(t, node, dies.Name, 0)
	waitSliceCount(t, node, leaves.name, 0)
	equal(t, "slices written for the driver that streams", rewritten(streamed, slicesOf(t, node, stays.name)), 0)
	equal(t, "slices written for the driver that publishes", rewritten(published, slicesOf(t, node, own.Name)), 0)
}

// testRewrittenFields has the API server date taints and respell quantities, neither of which is a change.
func testRewrittenFields(t *testing.T, node *testbed.Node) {
	testbed.DiffersFromKubelet(t, "the kubelet publishes no driver's slices")
	s, devices := startStreamer(t, node, "rewritten.test"), makeDevices(100)
	for i := range devices {
		devices[i].Capacity = map[resourcev1.QualifiedName]resourcev1.DeviceCapacity{"memory": {Value: resource.MustParse("1024Mi")}}
		devices[i].Taints = []resourcev1.DeviceTaint{
			{Key: "test/slow", Effect: resourcev1.DeviceTaintEffectNoSchedule}, {Key: "test/hot", Effect: resourcev1.DeviceTaintEffectNoExecute},
		}
	}
	taints := func(shown []resourcev1.ResourceSlice) (all []resourcev1.DeviceTaint) {
		for _, slice := range shown {
			for _, d := range slice.Spec.Devices {
				all = append(all, d.Taints...)
			}
		}
		return all
	}
	before := s.publish(t, devices)
	equal(t, "number of taints", len(taints(before)), 2*len(devices))

	node.KillAgent(t)
	node.StartAgent(t)
	setModel(devices[7], "better")
	after := s.publish(t, devices)
	equal(t, "slices written for a restart and one attribute", rewritten(before, after), 1)
	equal(t, "taints", taints(after), taints(before))
}

// BenchmarkOneChangeIn10000Devices times a change from the driver's call to the API's watch event.
func BenchmarkOneChangeIn10000Devices(b *testing.B) {
	testbed.DiffersFromKubelet(b, "the kubelet publishes no driver's slices")
	node := testbed.SharedCluster(b).AddNode(b, testbed.NodeOptions{})
	s := startStreamer(b, node, "bench.test")
	devices := makeDevices(10000)
	s.publish(b, devices)
	client, options := node.Cluster.Client.ResourceV1().ResourceSlices(), selectSlices(node, s.name)
	list, err := client.List(b.Context(), options)
	check.Must(b, err)
	options.ResourceVersion = list.ResourceVersion
	events, err := client.Watch(b.Context(), options)
	check.Must(b, err)
	defer events.Stop()

	writes, round := 0, 0
	change := func() {
		round++
		device, model := devices[round*37%len(devices)], fmt.Sprint("model-", round)
		setModel(device, model)
		check.Must(b, s.Set(inventory.Split(node.Name, devices)))
		for event := range events.ResultChan() {
			writes++
			if slice, ok := event.Object.(*resourcev1.ResourceSlice); ok && models(slice.Spec.Devices)[device.Name] == model {
				return
			}
		}
		b.Fatal("the watch ended")
	}
	for b.Loop() {
		change()
	}
	if each := b.Elapsed() / time.Duration(b.N); each >= time.Second {
		b.Errorf("a change took %v to show, and the bar is one second", each)
	}
	change() // Its event follows every write for the last timed change.
	b.ReportMetric(float64(writes)/float64(round), "writes/op")
}
