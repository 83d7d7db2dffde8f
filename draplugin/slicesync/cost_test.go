package slicesync

import (
	"fmt"
	"slices"
	"testing"
	"time"

	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/nodekit/nodekit/draplugin/inventory"
)

func largeInventory(deviceCount, poolCount int) (all []resourcev1.Device, pools []inventory.Pool) {
	all = devices(deviceCount)
	for i := range all {
		all[i].Attributes = map[resourcev1.QualifiedName]resourcev1.DeviceAttribute{
			"index": {IntValue: new(int64(i))}, "model": {StringValue: new("basic")}, "firmware": {VersionValue: new("1.2.3")},
		}
	}
	for group := range slices.Chunk(all, deviceCount/poolCount) {
		pools = append(pools, inventory.Split(fmt.Sprint("pool", len(pools)), group))
	}
	return all, pools
}

// Encoding a device takes one allocation. Copying it would take seven, and comparing it by reflection more.
func TestUnchangedDevicesAreNeitherCopiedNorCompared(t *testing.T) {
	withRig(t, func(r *rig) {
		all, pools := largeInventory(4000, 20)
		perDevice := testing.AllocsPerRun(1, func() {
			*all[0].Attributes["index"].IntValue--
			r.must(r.Publish(t.Context(), gpu, pools...))
			time.Sleep(time.Minute)
		}) / float64(len(all))
		if perDevice > 5 {
			t.Errorf("one change took %.1f allocations for each device", perDevice)
		}
	})
}

// BenchmarkOneChange has the controller's share of one change in 10,000 devices.
func BenchmarkOneChange(b *testing.B) {
	for _, poolCount := range []int{1, 250} {
		b.Run(fmt.Sprint("pools=", poolCount), func(b *testing.B) {
			all, pools := largeInventory(10000, poolCount)
			api := newAPIServer()
			c, err := New("node", api, nodeGetter{api}, Options{})
			if err != nil {
				b.Fatal(err)
			}
			go func() { _ = c.Run(b.Context()) }()
			defer func(size int32) { watch.DefaultChanSize = size }(watch.DefaultChanSize)
			watch.DefaultChanSize = 2048 // A fake watcher panics when it is full.
			events, _ := api.Watch(b.Context(), metav1.ListOptions{})
			publish := func(writes int) {
				if err := c.Publish(b.Context(), gpu, pools...); err != nil {
					b.Fatal(err)
				}
				for range writes {
					<-events.ResultChan()
				}
			}
			publish(poolCount * len(pools[0].Slices))
			b.ReportAllocs()
			for b.Loop() {
				*all[0].Attributes["index"].IntValue--
				publish(1)
			}
		})
	}
}
