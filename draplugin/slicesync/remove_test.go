package slicesync

import (
	"slices"
	"testing"
	"time"

	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
)

func TestPoolsThatNeedNoDriverStayWithoutOne(t *testing.T) {
	withRig(t, func(r *rig) {
		plant := func(name, pool string, deviceCount int, skipped ...resourcev1.SkipNodeOperation) {
			spec := resourcev1.ResourceSliceSpec{
				Driver: gpu, NodeName: new("node"), Pool: resourcev1.ResourcePool{Name: pool},
				Devices: devices(deviceCount), SkipNodeOperations: skipped,
			}
			r.api.locked(func() {
				r.api.commit(watch.Added, &resourcev1.ResourceSlice{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: spec})
			})
		}
		plant("devices", "driverless", 1, "*")
		plant("counters", "driverless", 0)
		plant("mixed-0", "mixed", 1, "*")
		plant("mixed-1", "mixed", 1)
		plant("prepared", "prepared", 1, "NodeUnprepareResources")
		r.after(time.Hour, counts{"delete": 3})

		var left []string
		for _, slice := range r.slicesOf(gpu) {
			left = append(left, slice.Name)
		}
		if slices.Sort(left); !slices.Equal(left, []string{"counters", "devices"}) {
			t.Errorf("the slices left are %v", left)
		}
	})
}
