package slicesync

import (
	"context"
	"fmt"
	"maps"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	v1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/nodekit/nodekit/draplugin/inventory"
)

const gpu = "gpu.test"

type counts = map[string]int

// rig is a controller that runs in a synctest bubble, which also finds leaked goroutines.
type rig struct {
	*Controller
	t    *testing.T
	api  *apiServer
	stop func()
}

func withRig(t *testing.T, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, api: newAPIServer(), stop: func() {}}
		r.restart()
		defer func() { r.stop() }()
		test(r)
	})
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) restart() {
	r.stop()
	c, err := New("node", r.api, nodeGetter{r.api}, Options{})
	r.must(err)
	ctx, cancel := context.WithCancel(r.t.Context())
	done := make(chan error)
	go func() { done <- c.Run(ctx) }()
	r.Controller, r.stop = c, func() {
		cancel()
		r.must(<-done)
	}
}

func (r *rig) publish(devices []resourcev1.Device) {
	r.t.Helper()
	r.must(r.Publish(r.t.Context(), gpu, inventory.Split("node", devices)))
}

// after lets time pass, and checks the requests since the last check, apart from reads.
func (r *rig) after(d time.Duration, want counts) {
	r.t.Helper()
	time.Sleep(d)
	synctest.Wait()
	r.api.locked(func() {
		got := maps.Clone(r.api.requests)
		clear(r.api.requests)
		delete(got, "list")
		delete(got, "watch")
		if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
			r.t.Errorf("requests (-want +got):\n%s", diff)
		}
	})
}

func (r *rig) slicesOf(driver string) (found []resourcev1.ResourceSlice) {
	r.api.locked(func() { found = r.api.selected(metav1.ListOptions{FieldSelector: "spec.driver=" + driver}) })
	return found
}

// plant adds a slice that someone else has published.
func (r *rig) plant(driver, node string) {
	r.api.locked(func() {
		r.api.commit(watch.Added, &resourcev1.ResourceSlice{
			ObjectMeta: metav1.ObjectMeta{Name: driver + node}, Spec: resourcev1.ResourceSliceSpec{Driver: driver, NodeName: &node},
		})
	})
}

func (r *rig) expectSlices(want counts) {
	r.t.Helper()
	for driver, count := range want {
		if got := len(r.slicesOf(driver)); got != count {
			r.t.Errorf("%s has %d slices, want %d", driver, got, count)
		}
	}
}

func devices(count int) []resourcev1.Device {
	list := make([]resourcev1.Device, count)
	for i := range list {
		list[i].Name = fmt.Sprint("d", i)
	}
	return list
}

func attribute(value *int64) map[resourcev1.QualifiedName]resourcev1.DeviceAttribute {
	return map[resourcev1.QualifiedName]resourcev1.DeviceAttribute{"speed": {IntValue: value}}
}

func TestWritesAreAsFewAsCanBe(t *testing.T) {
	withRig(t, func(r *rig) {
		all := devices(400)
		r.publish(all)
		r.after(5*time.Second, counts{"dry run": 4, "create": 4})
		r.publish(all)
		r.after(time.Hour, nil)

		all[17].Attributes = attribute(new(int64(1)))
		r.publish(all)
		r.after(0, counts{"dry run": 1, "update": 1})

		r.restart()
		r.Arrived(gpu)
		r.after(time.Hour, nil)
		r.publish(all)
		r.after(time.Hour, nil)
	})
}

func TestWhatTheServerChangesCausesNoWrite(t *testing.T) {
	withRig(t, func(r *rig) {
		all := devices(100)
		for i := range all {
			all[i].BindsToNode, all[i].Taints = new(true), []resourcev1.DeviceTaint{{Key: "a"}, {Key: "b"}}
		}
		r.publish(all)
		r.after(time.Hour, counts{"dry run": 2, "create": 2})
		r.publish(all)
		r.after(time.Hour, nil)
		r.restart()
		r.publish(all)
		r.after(time.Hour, counts{"dry run": 2})
	})
}

func TestInvalidInventoryLeavesTheLastGoodOne(t *testing.T) {
	withRig(t, func(r *rig) {
		r.publish(devices(3))
		r.after(5*time.Second, counts{"dry run": 1, "create": 1})
		bad := devices(3)
		bad[2].Attributes = attribute(nil)
		const want = `pool "second", slice 0: device "d2": attributes[speed]: Required value`
		if err := r.Publish(t.Context(), gpu, inventory.Split("node", devices(1)), inventory.Split("second", bad)); err == nil || err.Error() != want {
			t.Errorf("got %v, want %s", err, want)
		}
		r.after(time.Hour, counts{"dry run": 2})
	})
}

func TestRepairsFollowTheNodesUID(t *testing.T) {
	withRig(t, func(r *rig) {
		r.api.locked(func() { r.api.nodeUID = "" })
		time.AfterFunc(time.Second, func() { r.api.locked(func() { r.api.nodeUID = "first" }) })
		r.publish(devices(1))
		r.after(5*time.Second, counts{"dry run": 1, "create": 1})

		slice := r.slicesOf(gpu)[0]
		slice.OwnerReferences = nil
		r.api.locked(func() { r.api.commit(watch.Modified, &slice) })
		r.after(3*time.Second, counts{"update": 1})

		r.api.locked(func() {
			r.api.nodeUID = "second"
			r.api.commit(watch.Deleted, &slice)
		})
		r.after(3*time.Second, counts{"create": 1})
		if owner := metav1.GetControllerOf(&r.slicesOf(gpu)[0]); owner.UID != "second" {
			t.Errorf("the owner is %v", owner)
		}
	})
}

func TestRepairFollowsALongOutageWithinSeconds(t *testing.T) {
	withRig(t, func(r *rig) {
		r.publish(devices(1))
		r.after(5*time.Second, counts{"dry run": 1, "create": 1})
		slice := r.slicesOf(gpu)[0]
		r.api.locked(func() {
			r.api.down = true
			r.api.commit(watch.Deleted, &slice)
		})
		r.after(time.Hour, nil)
		r.api.locked(func() { r.api.down = false })
		r.after(6*time.Second, counts{"create": 1})
	})
}

func TestOnlyAbsentDriversLoseTheirSlices(t *testing.T) {
	withRig(t, func(r *rig) {
		r.plant("present", "node")
		r.plant("absent", "node")
		r.plant("absent", "elsewhere")
		r.Arrived("present")
		r.publish(devices(1))
		r.after(29*time.Second, counts{"dry run": 1, "create": 1})
		r.after(time.Second, counts{"delete collection": 1})
		r.expectSlices(counts{"present": 1, "absent": 1, gpu: 1})

		r.Departed("present")
		r.Departed(gpu)
		r.after(29*time.Second, nil)
		r.Arrived("present")
		r.Departed(gpu)
		r.api.locked(func() { r.api.down = true })
		r.after(time.Minute, nil)
		r.api.locked(func() { r.api.down = false })
		r.after(time.Hour, counts{"delete collection": 1})
		r.expectSlices(counts{"present": 1, gpu: 0})

		r.publish(devices(1))
		r.after(time.Hour, counts{"dry run": 1, "create": 1})
	})
}

func TestCededSlicesAreLeftAlone(t *testing.T) {
	withRig(t, func(r *rig) {
		r.publish(devices(1))
		r.after(5*time.Second, counts{"dry run": 1, "create": 1})
		r.Cede(gpu)
		r.plant(gpu, "node")
		r.after(time.Hour, nil)
		r.expectSlices(counts{gpu: 2})

		r.publish(devices(1))
		r.after(5*time.Second, counts{"delete": 1})
	})
}

func TestOddDriverNameRemovesNoOtherDriversSlices(t *testing.T) {
	withRig(t, func(r *rig) {
		r.plant(gpu, "node")
		r.Arrived(gpu)
		r.Departed("")
		r.Departed(gpu + ",spec.nodeName=node")
		r.after(time.Hour, counts{"delete collection": 2})
		r.expectSlices(counts{gpu: 1})
	})
}

func TestIdleControllerAsksLittle(t *testing.T) {
	for _, test := range []struct {
		answer error
		most   int // lists in an hour
	}{
		{nil, 1},
		{apierrors.NewNotFound(schema.GroupResource{}, ""), 30},
		{apierrors.NewForbidden(schema.GroupResource{}, "", nil), 30},
	} {
		withRig(t, func(r *rig) {
			r.api.locked(func() { r.api.listErr = test.answer })
			time.Sleep(time.Hour)
			r.api.locked(func() {
				if lists := r.api.requests["list"]; len(r.api.requests) != 1 || lists == 0 || lists > test.most {
					t.Errorf("with the answer %v, the requests are %v", test.answer, r.api.requests)
				}
			})
		})
	}
}

func TestSweepOutlastsAnOutage(t *testing.T) {
	withRig(t, func(r *rig) {
		r.plant(gpu, "node")
		r.api.locked(func() { r.api.down = true })
		r.after(time.Hour, nil)
		r.api.locked(func() { r.api.down = false })
		r.after(sweepBackOff.Max, counts{"delete collection": 1})
	})
}

func TestSlicesThatPassedAreNotSentAgainAfterARefusal(t *testing.T) {
	withRig(t, func(r *rig) {
		r.Arrived(gpu)
		good, bad := inventory.Split("good", devices(400)), devices(1)
		bad[0].Attributes = attribute(nil)
		for _, dryRuns := range []int{5, 1, 1} {
			if r.Publish(t.Context(), gpu, good, inventory.Split("bad", bad)) == nil {
				t.Fatal("an invalid inventory was accepted")
			}
			r.after(time.Second, counts{"dry run": dryRuns})
		}
		r.must(r.Publish(t.Context(), gpu, good))
		r.after(5*time.Second, counts{"create": 4})
	})
}

func TestTaintsKeepTheirDates(t *testing.T) {
	withRig(t, func(r *rig) {
		start := time.Now()
		all := devices(100)
		expect := func(want map[string]time.Duration) {
			t.Helper()
			r.publish(all)
			time.Sleep(time.Hour)
			got := map[string]time.Duration{}
			for _, slice := range r.slicesOf(gpu) {
				for _, device := range slice.Spec.Devices {
					for _, taint := range device.Taints {
						got[taint.Key] = taint.TimeAdded.Sub(start)
					}
				}
			}
			if diff := cmp.Diff(want, got); diff != "" {
				t.Errorf("dates (-want +got):\n%s", diff)
			}
		}
		all[0].Taints = []resourcev1.DeviceTaint{{Key: "a"}, {Key: "b"}}
		expect(map[string]time.Duration{"a": 0, "b": 0})
		all[0].Taints = append(all[0].Taints, resourcev1.DeviceTaint{Key: "c"})
		expect(map[string]time.Duration{"a": 0, "b": 0, "c": time.Hour})

		r.restart()
		all = append(all, devices(1000)[100:]...) // The device moves to another slice.
		all[0].Taints[1].TimeAdded = &metav1.Time{Time: start.Add(time.Minute)}
		expect(map[string]time.Duration{"a": 0, "b": time.Minute, "c": time.Hour})

		all[0].Taints = nil
		expect(map[string]time.Duration{})
		all[0].Taints = []resourcev1.DeviceTaint{{Key: "a"}}
		expect(map[string]time.Duration{"a": 4 * time.Hour})
	})
}

func TestEveryFieldIsPublishedAndRepaired(t *testing.T) {
	withRig(t, func(r *rig) {
		spec := resourcev1.ResourceSliceSpec{
			Devices: devices(2), SharedCounters: []resourcev1.CounterSet{{Name: "set"}},
			PartitionTypeAttribute: new(resourcev1.FullyQualifiedName("gpu.test/type")),
			SkipNodeOperations:     []resourcev1.SkipNodeOperation{resourcev1.SkipNodeOperationAll},
		}
		spec.Devices[1].Attributes = attribute(new(int64(7)))
		spec.Devices[1].NodeAllocatableResources = map[v1.ResourceName]resourcev1.NodeAllocatableResource{
			v1.ResourceCPU: {Mapping: &resourcev1.NodeAllocatableMapping{DeviceMultiplier: new(resource.MustParse("8"))}},
		}
		r.must(r.Publish(t.Context(), gpu, inventory.Pool{Name: "pool", Slices: []resourcev1.ResourceSliceSpec{spec}}))
		r.after(5*time.Second, counts{"dry run": 1, "create": 1})

		slice := r.slicesOf(gpu)[0]
		slice.Spec.PartitionTypeAttribute, slice.Spec.Devices = nil, nil
		r.api.locked(func() { r.api.commit(watch.Modified, &slice) })
		r.after(3*time.Second, counts{"update": 1})
		spec.Driver, spec.NodeName, spec.Pool = gpu, new("node"), resourcev1.ResourcePool{Name: "pool", Generation: 1, ResourceSliceCount: 1}
		if diff := cmp.Diff(spec, r.slicesOf(gpu)[0].Spec); diff != "" {
			t.Errorf("the slice (-want +got):\n%s", diff)
		}
	})
}
