package inventory

import (
	"flag"
	"fmt"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"go.uber.org/goleak"
	resourcev1 "k8s.io/api/resource/v1"
	"pgregory.net/rapid"

	"github.com/nodekit/nodekit/draplugin/inventory/apiv1"
	"github.com/nodekit/nodekit/internal/localgrpc"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// TestMain fixes the seed, which -rapid.seed still overrides.
func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1")
	goleak.VerifyTestMain(m)
}

type spec = resourcev1.ResourceSliceSpec

func devices(count int) []resourcev1.Device {
	list := make([]resourcev1.Device, count)
	for i := range list {
		list[i].Name = fmt.Sprintf("d%d", i)
	}
	return list
}

func TestSplitIsValidCompleteAndStable(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		all := devices(rapid.OneOf(rapid.IntRange(1, 140), rapid.IntRange(129, 700)).Draw(t, "devices"))
		pick := rapid.IntRange(0, len(all)-1)
		for _, i := range rapid.SliceOfN(pick, 0, 3).Draw(t, "tainted") {
			all[i].Taints = []resourcev1.DeviceTaint{{Key: "slow"}}
		}
		pool := Split("pool", all)
		if err := Validate([]Pool{pool}); err != nil {
			t.Fatal(err)
		}
		count := 0
		for _, slice := range pool.Slices {
			count += len(slice.Devices)
		}
		if count != len(all) {
			t.Fatalf("the pool has %d of %d devices", count, len(all))
		}
		if len(pool.Slices) == 1 {
			if !reflect.DeepEqual(pool.Slices[0].Devices, all) {
				t.Fatal("a small pool lost its order")
			}
			return
		}

		slices.Reverse(all)
		gone := pick.Draw(t, "removed")
		after := Split("pool", slices.Delete(all, gone, gone+1))
		if len(after.Slices) != len(pool.Slices) {
			return
		}
		changed := 0
		for i := range pool.Slices {
			if !reflect.DeepEqual(pool.Slices[i], after.Slices[i]) {
				changed++
			}
		}
		if changed != 1 {
			t.Fatalf("reordering and removing one device changed %d slices", changed)
		}
	})
}

func TestSplitAtTheLimits(t *testing.T) {
	counters := make([]resourcev1.CounterSet, 9)
	for i := range counters {
		counters[i].Name = fmt.Sprint("set", i)
	}
	listed := devices(65)
	listed[0].Attributes = map[resourcev1.QualifiedName]resourcev1.DeviceAttribute{"lanes": {IntValues: []int64{1}}}
	most := devices(MaxDevices)
	for i := range most {
		most[i].ConsumesCounters = []resourcev1.DeviceCounterConsumption{{CounterSet: "set0"}}
	}
	for name, test := range map[string]struct {
		pool   Pool
		slices int
	}{
		"empty":            {Split("p", nil), 1},
		"full slice":       {Split("p", devices(128)), 1},
		"one more":         {Split("p", devices(129)), 2},
		"list attribute":   {Split("p", listed), 2},
		"counters":         {Split("p", devices(1), counters...), 3},
		"the most allowed": {Split("p", most, counters[0]), 1025},
	} {
		if err := Validate([]Pool{test.pool}); err != nil || len(test.pool.Slices) != test.slices {
			t.Errorf("%s: %d slices, want %d; error %v", name, len(test.pool.Slices), test.slices, err)
		}
	}
}

func TestValidateNamesTheFault(t *testing.T) {
	one := func(specs ...spec) []Pool { return []Pool{{Name: "p", Slices: specs}} }
	device := func(d resourcev1.Device) spec { return spec{Devices: []resourcev1.Device{d}} }
	set := spec{SharedCounters: []resourcev1.CounterSet{{Name: "set"}}}
	consumer := device(resourcev1.Device{Name: "a", ConsumesCounters: []resourcev1.DeviceCounterConsumption{
		{CounterSet: "set", Counters: map[string]resourcev1.Counter{"memory": {}}},
	}})
	heavy := device(resourcev1.Device{Name: "a", BindingConditions: []string{strings.Repeat("x", maxSliceBytes-100)}})
	for want, pools := range map[string][]Pool{
		`pool "p" is listed twice`:                      {{Name: "p"}, {Name: "p"}},
		`pool "a//b": the name must be`:                 {{Name: "a//b"}},
		`pool "": the name must be`:                     {{}},
		`device "d0" is listed twice`:                   one(spec{Devices: devices(1)}, spec{Devices: devices(1)}),
		`device "same" is listed twice`:                 {Split("p", slices.Repeat([]resourcev1.Device{{Name: "same"}}, 200))},
		`device "GPU\n0": the name must be`:             one(device(resourcev1.Device{Name: "GPU\n0"})),
		`device "a": nodeName, nodeSelector`:            one(device(resourcev1.Device{Name: "a", AllNodes: new(true)})),
		`slice 0: nodeName, nodeSelector`:               one(spec{NodeName: new("other")}),
		`slice 0: driver and pool`:                      one(spec{Driver: "other"}),
		`device "d128" is past the API's limit of 128`:  one(spec{Devices: devices(129)}),
		`device "a": the pool has no counter set "set"`: one(consumer),
		`device "a": counter set "set" has no counter`:  one(consumer, set),
		`counter set "set" is listed twice`:             one(set, set),
		"more than 256 pools":                           make([]Pool, maxPools+1),
		"more than 2048 slices":                         one(make([]spec, maxSlices+1)...),
		"more than 32768 devices":                       {Split("p", devices(MaxDevices+1))},
		"more than 1048576 bytes in one slice":          one(device(resourcev1.Device{Name: strings.Repeat("x", maxSliceBytes)})),
		"more than 16777216 bytes":                      one(slices.Repeat([]spec{heavy}, 17)...),
	} {
		if err := Validate(pools); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %.300v, want %s", err, want)
		}
	}
}

func TestServerSendsTheLatestGoodInventory(t *testing.T) {
	var server Server
	endpoint := filepath.Join(t.TempDir(), "dra.sock")
	stop, err := server.ServeBeside(endpoint)
	check.Must(t, err)
	defer stop()
	conn, err := localgrpc.NewClient(strings.TrimSuffix(endpoint, "sock") + "inv")
	check.Must(t, err)
	defer conn.Close()
	open := func() apiv1.Inventory_ListAndWatchResourcesClient {
		stream, err := apiv1.NewInventoryClient(conn).ListAndWatchResources(t.Context(), &apiv1.ListAndWatchResourcesRequest{})
		check.Must(t, err)
		return stream
	}
	expect := func(stream apiv1.Inventory_ListAndWatchResourcesClient, want ...Pool) {
		t.Helper()
		message, err := stream.Recv()
		check.Must(t, err)
		got, err := Decode(message)
		check.Must(t, err)
		if diff := cmp.Diff(want, got); diff != "" {
			t.Fatal(diff)
		}
	}

	early, first, second := open(), Split("p", devices(1)), Split("p", devices(200))
	check.Must(t, server.Set(first))
	expect(early, first)
	check.Must(t, server.Set(first))
	if server.Set(Pool{Name: "BAD"}) == nil {
		t.Error("an invalid inventory was accepted")
	}
	expect(open(), first)
	check.Must(t, server.Set(second))
	expect(early, second)
	check.Must(t, server.Set())
	expect(early)
}

func FuzzDecode(f *testing.F) {
	good, err := (&spec{Devices: devices(2), SharedCounters: []resourcev1.CounterSet{{Name: "set"}}}).Marshal()
	if err != nil {
		f.Fatal(err)
	}
	f.Add("pool", good)
	f.Add("pool", good[:len(good)-1])
	f.Add("\n", []byte{0xff})
	f.Fuzz(func(t *testing.T, name string, slice []byte) {
		pools, err := Decode(&apiv1.ListAndWatchResourcesResponse{Pools: []*apiv1.Pool{{Name: name, Slices: [][]byte{slice}}}})
		if err != nil || Validate(pools) != nil {
			return
		}
		message, err := encode(pools)
		check.Must(t, err)
		again, err := Decode(message)
		check.Must(t, err)
		check.Must(t, Validate(again))
		if len(again[0].Slices[0].Devices) != len(pools[0].Slices[0].Devices) {
			t.Fatal("devices were lost on the way")
		}
	})
}

// TestPartsLinkOnlyWhatTheyNeed holds each package to being usable without the others.
func TestPartsLinkOnlyWhatTheyNeed(t *testing.T) {
	for dir, forbidden := range map[string][]string{
		".":                  {"k8s.io/client-go", "k8s.io/kubelet", "k8s.io/dynamic-resource-allocation"},
		"..":                 {"k8s.io/client-go", "draplugin/claims", "draplugin/slicesync"},
		"../../registration": {"k8s.io/client-go", "k8s.io/api/", "draplugin/inventory"},
		"../claims":          {"k8s.io/client-go", "draplugin/inventory", "nodekit/registration"},
		"../slicesync":       {"k8s.io/kubelet", "draplugin/claims", "nodekit/registration"},
	} {
		imports, err := exec.CommandContext(t.Context(), "go", "list", "-deps", dir).Output()
		check.Must(t, err)
		for _, name := range forbidden {
			if strings.Contains(string(imports), name) {
				t.Errorf("%s links %s", dir, name)
			}
		}
	}
}
