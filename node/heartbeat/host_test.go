package heartbeat

import (
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

func amounts(list v1.ResourceList) string {
	var items []string
	for name, amount := range list {
		items = append(items, string(name)+"="+amount.String())
	}
	slices.Sort(items)
	return strings.Join(items, " ")
}

func describe(t *testing.T, name string, opts Options) *v1.Node {
	t.Helper()
	w := newWorld()
	h, err := newOnHost(name, w, opts, w.host, w)
	if err != nil {
		t.Fatal(err)
	}
	return h.Node()
}

func TestHostIsKnownAtNew(t *testing.T) {
	status := describe(t, "node", Options{
		Version: "v1", Port: 10250, PodsPerCore: 5,
		Capacity: v1.ResourceList{"example.com/fpga": resource.MustParse("1")},
		Reserved: func(capacity v1.ResourceList) v1.ResourceList {
			return v1.ResourceList{
				"cpu":    resource.MustParse("5"),
				"memory": *resource.NewQuantity(capacity.Memory().Value()/4, resource.BinarySI),
				"pid":    resource.MustParse("100"),
			}
		},
	}).Status
	equal(t, "capacity", amounts(status.Capacity), "cpu=4 example.com/fpga=1 hugepages-1Gi=0 hugepages-2Mi=1Gi memory=8Gi pods=20")
	equal(t, "allocatable", amounts(status.Allocatable), "cpu=0 example.com/fpga=1 hugepages-1Gi=0 hugepages-2Mi=1Gi memory=5Gi pods=20")
	equal(t, "port", status.DaemonEndpoints.KubeletEndpoint.Port, 10250)
	equal(t, "info", status.NodeInfo, v1.NodeSystemInfo{
		MachineID: "machine", SystemUUID: "machine", BootID: "boot-1", KernelVersion: "6.1.0", OSImage: "Some Linux 1",
		KubeletVersion: "v1", OperatingSystem: "linux", Architecture: runtime.GOARCH,
	})
}

func TestStorageDirNeedNotExist(t *testing.T) {
	dir := t.TempDir()
	got, want := describe(t, "node", Options{StorageDir: dir + "/a/b"}), describe(t, "node", Options{StorageDir: dir})
	equal(t, "capacity", amounts(got.Status.Capacity), amounts(want.Status.Capacity))
	equal(t, "sign", got.Status.Capacity.StorageEphemeral().Sign(), 1)
}

func TestLongNameHasNoHostnameLabel(t *testing.T) {
	equal(t, "label", describe(t, strings.Repeat("n", 64), Options{}).Labels[v1.LabelHostname], "")
}

func TestBadOptions(t *testing.T) {
	for _, opts := range []Options{
		{MaxPods: -1}, {UpdateInterval: -1}, {LeaseDuration: time.Millisecond},
		{NodeIPs: ips("10.0.0.1", "10.0.0.2")}, {NodeIPs: []netip.Addr{{}}},
	} {
		w := newWorld()
		if _, err := newOnHost("node", w, opts, w.host, w); err == nil {
			t.Errorf("%+v is accepted", opts)
		}
	}
}

func TestChooseIPs(t *testing.T) {
	for _, test := range []struct {
		why, name               string
		nodeIPs, resolved, want []netip.Addr
	}{
		{"explicit", "node", ips("fd00::9", "10.9.9.9"), ips("10.0.0.2"), ips("fd00::9", "10.9.9.9")},
		{"name is an address", "10.7.7.7", nil, nil, ips("10.7.7.7")},
		{"IPv4 first", "node", nil, ips("fd00::2", "10.0.0.2"), ips("10.0.0.2")},
		{"IPv6 preferred", "node", ips("::"), ips("10.0.0.2", "fd00::2"), ips("fd00::2")},
		{"only the other family", "node", nil, ips("fd00::2"), ips("fd00::2")},
		{"loopback, link-local or another host's", "node", nil, ips("127.0.1.1", "fe80::1", "10.5.5.5"), ips("10.0.0.1")},
	} {
		w := newWorld()
		w.resolved, w.local = test.resolved, ips("10.0.0.1", "10.0.0.2", "fd00::2", "127.0.1.1", "fe80::1")
		equal(t, test.why, chooseIPs(t.Context(), test.name, test.nodeIPs, w), test.want)
	}
}

func TestAddressFollowsTheHost(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.local, w.routed = nil, nil
		h, _ := w.start(t, Options{})
		equal(t, "without a network", h.HostIPs(), nil)
		for _, ip := range []string{"10.0.0.1", "10.0.0.2"} {
			w.edit(func() { w.local, w.routed, w.changes = ips(ip), ips(ip), 0 }, 10*time.Second)
			equal(t, "host IPs", h.HostIPs(), ips(ip))
			equal(t, "address", w.node.Status.Addresses[0].Address, ip)
			equal(t, "calls of OnChange", w.changes, 1)
		}
	})
}

func TestExternalCloudProvider(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		h, _ := w.start(t, Options{ExternalCloudProvider: true})
		equal(t, "taint", w.node.Spec.Taints[0].Key, uninitializedTaint)
		equal(t, "addresses", w.node.Status.Addresses, nil)
		equal(t, "host IPs until the cloud speaks", h.HostIPs(), ips("10.0.0.1"))

		addresses := []v1.NodeAddress{
			{Type: v1.NodeExternalIP, Address: "192.0.2.1"}, {Type: v1.NodeExternalIP, Address: "2001:db8::1"},
			{Type: v1.NodeInternalIP, Address: "10.3.0.1"}, {Type: v1.NodeInternalIP, Address: "10.3.0.2"},
		}
		w.editNode(func(n *v1.Node) { n.Spec.Taints, n.Status.Addresses = nil, addresses })
		w.advance(time.Hour)
		equal(t, "taints", w.node.Spec.Taints, nil)
		equal(t, "addresses", w.node.Status.Addresses, addresses)
		equal(t, "host IPs", h.HostIPs(), ips("10.3.0.1", "2001:db8::1"))
	})
}
