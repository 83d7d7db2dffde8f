package slicesync

import (
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// taintDates are when taints were added. A toleration's seconds count from then, so
// a taint keeps its date for as long as it lasts, whichever slice its device is in.
type taintDates map[taintID]*metav1.Time

type taintID struct {
	pool, device, key, value string
	effect                   resourcev1.DeviceTaintEffect
}

func datesOf(spec *resourcev1.ResourceSliceSpec) taintDates {
	dates := taintDates{}
	for _, device := range spec.Devices {
		for _, t := range device.Taints {
			dates[taintID{spec.Pool.Name, device.Name, t.Key, t.Value, t.Effect}] = t.TimeAdded
		}
	}
	return dates
}

// restore replaces the dates that the API server has given to taints that were sent without one.
func (d taintDates) restore(sent, got *resourcev1.ResourceSliceSpec) {
	given := datesOf(sent)
	for _, device := range got.Devices {
		for i, t := range device.Taints {
			if id := (taintID{got.Pool.Name, device.Name, t.Key, t.Value, t.Effect}); given[id] == nil && d[id] != nil {
				device.Taints[i].TimeAdded = d[id]
			}
		}
	}
}
