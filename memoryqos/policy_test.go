package memoryqos

import (
	"math"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

type qos = nodekit.MemoryQoS

const mi = 1 << 20

var (
	tiered = Policy{Reservation: TieredReservation}
	both   = Policy{Reservation: TieredReservation, ThrottlingFactor: 0.5, Allocatable: 1000 * mi, PageSize: 4096}
)

// amounts reads "request/limit", of which either may be missing. With both, and equal,
// they suit a Guaranteed pod.
func amounts(text string) v1.ResourceRequirements {
	list := func(amount string) v1.ResourceList {
		if amount == "" {
			return nil
		}
		return v1.ResourceList{v1.ResourceMemory: resource.MustParse(amount), v1.ResourceCPU: resource.MustParse("1")}
	}
	request, limit, _ := strings.Cut(text, "/")
	return v1.ResourceRequirements{Requests: list(request), Limits: list(limit)}
}

// newPod takes parts such as "app=1Mi/2Mi". Some names are special.
func newPod(uid string, parts ...string) *v1.Pod {
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: types.UID(uid)}}
	for _, part := range parts {
		name, text, _ := strings.Cut(part, "=")
		switch c := (v1.Container{Name: name, Resources: amounts(text)}); name {
		case "pod":
			pod.Spec.Resources = &c.Resources
		case "overhead":
			pod.Spec.Overhead = c.Resources.Requests
		case "sidecar":
			c.RestartPolicy = new(v1.ContainerRestartPolicyAlways)
			fallthrough
		case "init":
			pod.Spec.InitContainers = append(pod.Spec.InitContainers, c)
		default:
			pod.Spec.Containers = append(pod.Spec.Containers, c)
		}
	}
	return pod
}

func TestValues(t *testing.T) {
	throttled := func(factor float64, page int64) Policy { return Policy{ThrottlingFactor: factor, PageSize: page} }
	for _, c := range []struct {
		name     string
		policy   Policy
		parts    string
		app, pod qos
	}{
		{"Guaranteed", both, "app=100Mi/100Mi", qos{Min: 100 * mi}, qos{Min: 100 * mi}},
		{"Burstable", both, "app=100Mi/200Mi", qos{Low: 100 * mi, High: 150 * mi}, qos{Low: 100 * mi}},
		{"BestEffort", both, "app=", qos{High: 500 * mi}, qos{}},
		{"no limit", both, "app=100Mi", qos{Low: 100 * mi, High: 550 * mi}, qos{Low: 100 * mi}},
		{"no request", both, "app=0/200Mi", qos{High: 100 * mi}, qos{}},
		{"request equals limit", both, "app=100Mi/100Mi other=", qos{Low: 100 * mi}, qos{Low: 100 * mi}},
		{"request above allocatable", both, "app=2000Mi", qos{Low: 2000 * mi}, qos{Low: 2000 * mi}},
		{"sidecar and overhead", tiered, "sidecar=10Mi/10Mi init=50Mi/50Mi app=100Mi/100Mi overhead=5Mi", qos{Min: 100 * mi}, qos{Min: 115 * mi}},
		{"large init container", tiered, "sidecar=10Mi init=500Mi app=100Mi", qos{Low: 100 * mi}, qos{Low: 510 * mi}},
		{"pod-level limit", both, "pod=200Mi/400Mi app=100Mi", qos{Low: 100 * mi}, qos{Low: 200 * mi, High: 300 * mi}},
		{"own limit under it", both, "pod=200Mi/400Mi app=100Mi/200Mi", qos{Low: 100 * mi, High: 150 * mi}, qos{Low: 200 * mi, High: 300 * mi}},
		{"pod-level Guaranteed", both, "pod=200Mi/200Mi app=", qos{}, qos{Min: 200 * mi}},
		{"pod-level request, all limited", both, "pod=200Mi app=100Mi/400Mi", qos{Low: 100 * mi, High: 250 * mi}, qos{Low: 200 * mi, High: 300 * mi}},
		{"pod-level request, one unlimited", both, "pod=200Mi app=100Mi/400Mi other=", qos{Low: 100 * mi, High: 250 * mi}, qos{Low: 200 * mi}},

		{"off", Policy{}, "pod=200Mi/400Mi app=100Mi/200Mi", qos{}, qos{}},
		{"None", Policy{Reservation: None}, "app=100Mi/100Mi", qos{}, qos{}},
		{"throttling alone", throttled(0.9, 4096), "app=256Mi/512Mi", qos{High: 510025728}, qos{}},
		{"large pages", throttled(0.9, 65536), "app=256Mi/512Mi", qos{High: 510001152}, qos{}},
		{"rounded to the request", throttled(0.5, 4096), "app=4096/8192", qos{}, qos{}},
		{"allocatable unknown", throttled(0.9, 4096), "app=1Mi", qos{}, qos{}},
		{"factor 1 of the largest limit", throttled(1, 4096), "app=0/9223372036854775807", qos{High: math.MaxInt64 - 4095}, qos{}},
	} {
		pod := newPod("p", strings.Fields(c.parts)...)
		if app, whole := c.policy.Container(pod, &pod.Spec.Containers[0]), c.policy.Pod(pod); app != c.app || whole != c.pod {
			t.Errorf("%s: got %+v in a pod with %+v, want %+v and %+v", c.name, app, whole, c.app, c.pod)
		}
	}
}

func TestNodeValues(t *testing.T) {
	pods := slices.Values([]*v1.Pod{newPod("a", "app=1Mi/1Mi"), newPod("b", "pod=2Mi/8Mi", "app="), newPod("c", "app=4Mi"), newPod("d", "app=")})
	if all, burstable := both.Node(pods); all != (qos{Min: 7 * mi, Low: 6 * mi}) || burstable != (qos{Low: 6 * mi}) {
		t.Errorf("got %+v and %+v", all, burstable)
	}
	if all, burstable := (Policy{ThrottlingFactor: 0.5}).Node(pods); all != (qos{}) || burstable != (qos{}) {
		t.Errorf("without reservation, got %+v and %+v", all, burstable)
	}
}

func TestBadPolicy(t *testing.T) {
	for policy, want := range map[Policy]string{
		{Reservation: "tiered"}:        `memoryReservationPolicy: "tiered"`,
		{ThrottlingFactor: 1.1}:        "memoryThrottlingFactor",
		{ThrottlingFactor: -1}:         "memoryThrottlingFactor",
		{ThrottlingFactor: math.NaN()}: "memoryThrottlingFactor",
		{PageSize: -1}:                 "page size",
	} {
		if _, err := New(policy, filesWith(t, nil), Options{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want %s", policy, err, want)
		}
	}
}

func TestClaimedMemoryIsProtectedAndNotThrottled(t *testing.T) {
	for parts, want := range map[string][2]qos{
		"app=100Mi/100Mi": {{Min: 100 * mi}, {Min: 500 * mi}},
		"app=100Mi/200Mi": {{Low: 100 * mi, High: 550 * mi}, {Low: 500 * mi}},
		"app=100Mi":       {{Low: 100 * mi, High: 750 * mi}, {Low: 500 * mi}},
	} {
		pod := newPod("p", parts)
		pod.Status.NodeAllocatableResourceClaimStatuses = []v1.NodeAllocatableResourceClaimStatus{{
			Containers: []string{"app"},
			Mapping:    []v1.NodeAllocatableMappedResources{{Name: v1.ResourceMemory, Quantity: new(resource.MustParse("400Mi"))}},
		}}
		if got := [2]qos{both.Container(pod, &pod.Spec.Containers[0]), both.Pod(pod)}; got != want {
			t.Errorf("%s: the container and the pod have %+v, want %+v", parts, got, want)
		}
	}
}
