package allocation

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// requestsOf is what the scheduler charges for a pod, its place in the pod count included.
func requestsOf(pod *v1.Pod) v1.ResourceList {
	requests := podspec.PodRequests(pod)
	requests[v1.ResourcePods] = *resource.NewQuantity(1, resource.DecimalSI)
	// What a claim provides is not the Node's, which may have none left from a device plugin.
	if claim := pod.Status.ExtendedResourceClaimStatus; claim != nil {
		for _, mapping := range claim.RequestMappings {
			delete(requests, v1.ResourceName(mapping.ResourceName))
		}
	}
	return requests
}

// maxAmount leaves room to add amounts up. A larger quantity's Value may wrap around.
const maxAmount = 1 << 61

// amountOf is in millicores for CPU, and otherwise in whole units.
func amountOf(list v1.ResourceList, name v1.ResourceName) int64 {
	scale, limit := resource.Scale(0), int64(maxAmount)
	if name == v1.ResourceCPU {
		scale, limit = resource.Milli, maxAmount/1000
	}
	amount := list[name]
	if amount.CmpInt64(limit) > 0 {
		return maxAmount
	}
	return max(amount.ScaledValue(scale), 0)
}

// An account is an exact sum of requests.
type account v1.ResourceList

func (a account) add(requests v1.ResourceList)      { a.apply(requests, (*resource.Quantity).Add) }
func (a account) subtract(requests v1.ResourceList) { a.apply(requests, (*resource.Quantity).Sub) }

func (a account) apply(requests v1.ResourceList, operation func(*resource.Quantity, resource.Quantity)) {
	for name, amount := range requests {
		sum := a[name].DeepCopy()
		operation(&sum, amount)
		if a[name] = sum; sum.IsZero() {
			delete(a, name)
		}
	}
}

// without returns a copy that leaves some pods out.
func (a account) without(entries ...*entry) account {
	rest := maps.Clone(a)
	for _, e := range entries {
		rest.subtract(e.requests)
	}
	return rest
}

// A shortage is a resource of which a pod asks more than is free.
type shortage struct {
	name                      v1.ResourceName
	requested, used, capacity int64
}

func (s shortage) missing() int64 { return s.requested - (s.capacity - s.used) }

func (s shortage) String() string {
	return fmt.Sprintf("Node didn't have enough resource: %s, requested: %d, used: %d, capacity: %d", s.name, s.requested, s.used, s.capacity)
}

func (s shortage) refusal() *nodekit.RefusalError {
	return &nodekit.RefusalError{Reason: "OutOf" + string(s.name), Message: s.String()}
}

// reportOrder is the kubelet's. Other resources follow by name.
var reportOrder = []v1.ResourceName{v1.ResourcePods, v1.ResourceCPU, v1.ResourceMemory, v1.ResourceEphemeralStorage}

func shortages(requests, allocatable v1.ResourceList, used account) []shortage {
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(requests)), func(name v1.ResourceName) bool { return slices.Contains(reportOrder, name) })
	var all []shortage
	for _, name := range slices.Concat(reportOrder, names) {
		// The scheduler may meet an extended resource in another way, such as a claim.
		if _, offered := allocatable[name]; !offered && strings.Contains(string(name), "/") {
			continue
		}
		s := shortage{name, amountOf(requests, name), amountOf(v1.ResourceList(used), name), amountOf(allocatable, name)}
		if s.requested > 0 && s.missing() > 0 {
			all = append(all, s)
		}
	}
	return all
}

// A roster is a set of pods whose requests count towards an account.
type roster struct {
	entries map[types.UID]*entry
	used    account
}

func newRoster(used account) roster { return roster{map[types.UID]*entry{}, used} }

func (r roster) get(uid types.UID) *entry { return r.entries[uid] }

func (r roster) put(e *entry) {
	r.remove(e.desired.UID)
	r.entries[e.desired.UID] = e
	r.used.add(e.requests)
}

func (r roster) remove(uid types.UID) (found bool) {
	e, found := r.entries[uid]
	if found {
		r.used.subtract(e.requests)
		delete(r.entries, uid)
	}
	return found
}
