package memoryqos

import (
	"cmp"
	"fmt"
	"iter"
	"os"
	"strconv"

	v1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// Reservation says whose memory requests are protected from reclaim. The values are
// those of the kubelet's memoryReservationPolicy.
type Reservation string

const (
	// None protects nothing. So does the empty string.
	None Reservation = "None"
	// TieredReservation gives Guaranteed pods memory.min and Burstable pods memory.low.
	TieredReservation Reservation = "TieredReservation"
)

// Policy turns pods into values. Its methods are pure. The zero value is switched
// off: it gives neutral values to everything.
type Policy struct {
	Reservation Reservation
	// ThrottlingFactor puts memory.high that far from request to limit. It is above 0
	// and at most 1, or 0 for no throttling.
	ThrottlingFactor float64
	// Allocatable is the node's allocatable memory in bytes, which stands in for a
	// missing limit. If it is zero, containers without a limit are not throttled.
	Allocatable int64
	// PageSize is what memory.high is rounded down to, this machine's if zero.
	PageSize int64
}

// The files that hold [nodekit.MemoryQoS].
const (
	minFile  = "memory.min"
	lowFile  = "memory.low"
	highFile = "memory.high"
)

func filesOf(v nodekit.MemoryQoS) map[string]string {
	files := map[string]string{minFile: strconv.FormatInt(v.Min, 10), lowFile: strconv.FormatInt(v.Low, 10), highFile: "max"}
	if v.High > 0 {
		files[highFile] = strconv.FormatInt(v.High, 10)
	}
	return files
}

// isOff reports whether every value that the policy gives is neutral.
func (p Policy) isOff() bool { return !p.reserves() && p.ThrottlingFactor == 0 }

func (p Policy) reserves() bool { return p.Reservation == TieredReservation }

func (p Policy) validate() error {
	switch {
	case p.Reservation != "" && p.Reservation != None && !p.reserves():
		return fmt.Errorf("memoryReservationPolicy: %q is neither %q nor %q", p.Reservation, None, TieredReservation)
	case !(p.ThrottlingFactor >= 0 && p.ThrottlingFactor <= 1):
		return fmt.Errorf("memoryThrottlingFactor: must be above 0 and at most 1, not %v", p.ThrottlingFactor)
	case p.Allocatable < 0 || p.PageSize < 0:
		return fmt.Errorf("allocatable memory (%d) and page size (%d) must not be negative", p.Allocatable, p.PageSize)
	}
	return nil
}

// Container returns the values for a container of a pod. Memory that it has through a
// claim is not throttled. That may be shared, so it is protected in the pod's cgroup only.
func (p Policy) Container(pod *v1.Pod, c *v1.Container) nodekit.MemoryQoS {
	requests, limits, claimed := podspec.Requests(c), podspec.Limits(pod, c), podspec.Claimed(pod, c.Name)
	request, limit := requests.Memory().Value(), limits.Memory().Value()
	values := p.protection(pod, request)
	// Under a pod-level limit, it is the pod that is throttled.
	if limit > 0 || podLevelLimit(pod) == 0 {
		values.High = p.high(request+claimed.Memory().Value(), cmp.Or(limit, p.Allocatable))
	}
	return values
}

// Pod returns the values for a pod's own cgroup. Its request counts init containers,
// sidecars, claims and overhead as the scheduler does. Only a pod with spec.resources and
// a limit over all its containers is throttled as a whole.
func (p Policy) Pod(pod *v1.Pod) nodekit.MemoryQoS {
	if p.isOff() {
		return nodekit.MemoryQoS{}
	}
	requests := podspec.PodRequests(podspec.WithRequests(pod))
	values := p.protection(pod, requests.Memory().Value())
	if resourcehelper.IsPodLevelResourcesSet(pod) && (podLevelLimit(pod) > 0 || allLimited(pod)) {
		limits := podspec.PodLimits(pod)
		values.High = p.high(requests.Memory().Value(), limits.Memory().Value())
	}
	return values
}

// Node returns the values for the cgroup of all pods, and for that of the Burstable
// ones. The kernel caps protection at every ancestor's, so these must cover the
// pods below. The BestEffort cgroup is always neutral.
func (p Policy) Node(pods iter.Seq[*v1.Pod]) (all, burstable nodekit.MemoryQoS) {
	var sum nodekit.MemoryQoS
	for pod := range pods {
		sum = plus(sum, p.Pod(pod))
	}
	return ancestors(sum)
}

func plus(sum, pod nodekit.MemoryQoS) nodekit.MemoryQoS {
	return nodekit.MemoryQoS{Min: sum.Min + pod.Min, Low: sum.Low + pod.Low}
}

func ancestors(sum nodekit.MemoryQoS) (all, burstable nodekit.MemoryQoS) {
	return nodekit.MemoryQoS{Min: sum.Min + sum.Low, Low: sum.Low}, nodekit.MemoryQoS{Low: sum.Low}
}

func (p Policy) protection(pod *v1.Pod, request int64) nodekit.MemoryQoS {
	switch class := nodekit.QOSClass(pod); {
	case p.reserves() && class == v1.PodQOSGuaranteed:
		return nodekit.MemoryQoS{Min: request}
	case p.reserves() && class == v1.PodQOSBurstable:
		return nodekit.MemoryQoS{Low: request}
	default:
		return nodekit.MemoryQoS{}
	}
}

// high is 0 unless the result is above the request, which is never throttled.
func (p Policy) high(request, limit int64) int64 {
	if p.ThrottlingFactor == 0 || limit <= request {
		return 0
	}
	high := limit
	if p.ThrottlingFactor < 1 { // A float64 can't hold every limit.
		high = request + int64(p.ThrottlingFactor*float64(limit-request))
	}
	if high -= high % cmp.Or(p.PageSize, int64(os.Getpagesize())); high <= request {
		return 0
	}
	return high
}

func podLevelLimit(pod *v1.Pod) int64 {
	if pod.Spec.Resources == nil {
		return 0
	}
	return pod.Spec.Resources.Limits.Memory().Value()
}

func allLimited(pod *v1.Pod) bool {
	for c := range podspec.All(pod) {
		if c.Kind != podspec.Ephemeral && c.Resources.Limits.Memory().IsZero() {
			return false
		}
	}
	return true
}
