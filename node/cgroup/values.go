package cgroup

import (
	"context"
	"math"
	"math/bits"
	"slices"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	resourcehelper "k8s.io/component-helpers/resource"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// The kernel's bounds.
const (
	minShares, maxShares = 2, 262144
	minQuota, maxQuota   = time.Millisecond, (1<<44 - 1) * time.Microsecond
)

// unlimited lifts a quota or a memory limit.
const unlimited = -1

const (
	guaranteedOOMScore = -997
	bestEffortOOMScore = 1000
)

// ConfigureCgroup implements [nodekit.CgroupConfigurer]. It sets all of a container's
// values but its CPUs and memory nodes.
func (m *Manager) ConfigureCgroup(_ context.Context, args nodekit.CgroupArgs) error {
	pod, own, values := args.Pod, args.Container.Resources, args.Values
	limits := v1.ResourceList{}
	if pod.Spec.Resources != nil {
		copyPositive(limits, pod.Spec.Resources.Limits)
	}
	copyPositive(limits, own.Limits)

	request, ok := own.Requests[v1.ResourceCPU]
	if !ok {
		request = limits[v1.ResourceCPU]
	}
	values.CPUShares = sharesOf(milli(request))

	// Claims raise a container's limits only, so they come after the shares.
	copyPositive(limits, podspec.Limits(pod, args.Container))
	values.CPUQuota, values.CPUPeriod = m.quotaOf(limits[v1.ResourceCPU])
	values.MemoryLimit = amount(limits[v1.ResourceMemory])
	values.HugePageLimits = m.hugePageLimits(limits)
	values.OOMScoreAdj = m.oomScore(pod, args.Container)

	if values.Unified == nil {
		values.Unified = map[string]string{}
	}
	if m.host.v2 && !m.opts.SingleProcessOOMKill {
		values.Unified["memory.oom.group"] = "1"
	}
	switch {
	case m.limitsSwap && m.host.v2:
		values.Unified["memory.swap.max"] = strconv.FormatInt(m.swapOf(pod, args.Container), 10)
	case m.limitsSwap:
		values.MemorySwapLimit = values.MemoryLimit
	}
	return nil
}

// podValues returns the shares, quota, memory limit and huge pages of a pod's cgroup.
// They count init containers, sidecars, claims, pod-level resources and overhead. The pod
// has a limit only if it sets one itself or each of its containers does.
func (m *Manager) podValues(pod *v1.Pod) nodekit.CgroupValues {
	requests, limits := podspec.PodRequests(pod), podspec.PodLimits(pod)
	values := nodekit.CgroupValues{HugePageLimits: m.hugePageLimits(requests)}
	if nodekit.QOSClass(pod) == v1.PodQOSBestEffort {
		// Such a pod's overhead earns it no shares, but a claim for CPU does.
		values.CPUShares = sharesOf(milli(podspec.PodRequests(podspec.WithoutOverhead(pod))[v1.ResourceCPU]))
		return values
	}
	values.CPUShares = sharesOf(milli(requests[v1.ResourceCPU]))
	if isLimited(pod, v1.ResourceCPU) && !m.hasExclusiveCPUs(pod) {
		values.CPUQuota, values.CPUPeriod = m.quotaOf(limits[v1.ResourceCPU])
	}
	if isLimited(pod, v1.ResourceMemory) {
		values.MemoryLimit = amount(limits[v1.ResourceMemory])
	}
	return values
}

// sandboxValues are for a runtime that sizes a virtual machine, and limit nothing. So unlike
// the pod's, they sum the containers' limits even if some container has none.
func (m *Manager) sandboxValues(pod *v1.Pod) nodekit.CgroupValues {
	bare := podspec.WithoutOverhead(pod)
	requests, limits := podspec.PodRequests(bare), podspec.PodLimits(bare)
	values := nodekit.CgroupValues{
		CPUShares:      sharesOf(milli(requests[v1.ResourceCPU])),
		MemoryLimit:    amount(limits[v1.ResourceMemory]),
		HugePageLimits: m.hugePageLimits(requests),
	}
	if !m.hasExclusiveCPUs(pod) {
		values.CPUQuota, values.CPUPeriod = m.quotaOf(limits[v1.ResourceCPU])
	}
	return values
}

func isLimited(pod *v1.Pod, name v1.ResourceName) bool {
	limits := func(r *v1.ResourceRequirements) bool {
		return r != nil && r.Limits.Name(name, resource.DecimalSI).Sign() > 0
	}
	lacks := func(c v1.Container) bool { return !limits(&c.Resources) }
	if limits(pod.Spec.Resources) {
		return true
	}
	return !slices.ContainsFunc(pod.Spec.InitContainers, lacks) && !slices.ContainsFunc(pod.Spec.Containers, lacks)
}

func sharesOf(milliCPU int64) int64 {
	return min(max(scale(milliCPU, 1024, 1000), minShares), maxShares)
}

// weightOf is the kubelet's conversion for cgroup v2. runc has another, for containers.
func weightOf(shares int64) int64 { return 1 + (shares-minShares)*9999/(maxShares-minShares) }

// sharesOfWeight returns the fewest shares that have a weight.
func sharesOfWeight(weight int64) int64 {
	return minShares + divideUp((weight-1)*(maxShares-minShares), 9999)
}

func divideUp(n, by int64) int64 { return (n + by - 1) / by }

// weight is what the host's kernel shows for shares.
func (m *Manager) weight(shares int64) int64 {
	if m.host.v2 {
		return weightOf(shares)
	}
	return shares
}

// quotaOf returns no quota for no limit, and for one beyond what the kernel can count.
func (m *Manager) quotaOf(limit resource.Quantity) (quota, period time.Duration) {
	if m.opts.NoCPUQuota {
		return 0, 0
	}
	period = m.opts.CPUPeriod
	microseconds := scale(milli(limit), period.Microseconds(), 1000)
	if limit.Sign() <= 0 || microseconds > maxQuota.Microseconds() {
		return 0, period
	}
	return max(time.Duration(microseconds)*time.Microsecond, minQuota), period
}

// hugePageLimits has every size of the host, so that those not listed can't be used.
func (m *Manager) hugePageLimits(list v1.ResourceList) map[string]uint64 {
	limits := make(map[string]uint64, len(m.host.hugePageSizes))
	for _, size := range m.host.hugePageSizes {
		limits[size] = 0
	}
	for name, total := range list {
		text, isHuge := strings.CutPrefix(string(name), v1.ResourceHugePagesPrefix)
		if !isHuge {
			continue
		}
		if page, err := resource.ParseQuantity(text); err == nil {
			if size := pageSizeName(page.Value()); slices.Contains(m.host.hugePageSizes, size) {
				limits[size] = uint64(amount(total))
			}
		}
	}
	return limits
}

func pageSizeName(bytes int64) string {
	units := []string{"B", "KB", "MB", "GB"}
	for ; len(units) > 1 && bytes%1024 == 0; units = units[1:] {
		bytes /= 1024
	}
	return strconv.FormatInt(bytes, 10) + units[0]
}

// oomScore makes the kernel kill first those that asked for the least of the node.
func (m *Manager) oomScore(pod *v1.Pod, c *v1.Container) int64 {
	switch class := nodekit.QOSClass(pod); {
	case class == v1.PodQOSGuaranteed, nodekit.IsCritical(pod) && pod.Spec.PriorityClassName == "system-node-critical":
		return guaranteedOOMScore
	case class == v1.PodQOSBestEffort:
		return bestEffortOOMScore
	}
	request := memoryRequest(*c)
	isThisSidecar := func(init v1.Container) bool { return init.Name == c.Name && nodekit.IsSidecar(&init) }
	if slices.ContainsFunc(pod.Spec.InitContainers, isThisSidecar) {
		// A sidecar is not killed before the containers that it serves.
		smallest := int64(math.MaxInt64)
		for _, app := range pod.Spec.Containers {
			smallest = min(smallest, memoryRequest(app))
		}
		request = max(request, smallest)
	}
	share := scale(min(request, m.memory)+min(spareRequest(pod), m.memory), 1000, m.memory)
	return min(max(1000-share, 1000+guaranteedOOMScore), bestEffortOOMScore-1)
}

// spareRequest is each container's part of the memory that the pod requests beyond theirs.
func spareRequest(pod *v1.Pod) int64 {
	if pod.Spec.Resources == nil {
		return 0
	}
	containers := resourcehelper.AggregateContainerRequests(pod, resourcehelper.PodResourcesOptions{})
	spare := amount(pod.Spec.Resources.Requests[v1.ResourceMemory]) - amount(containers[v1.ResourceMemory])
	return max(spare, 0) / int64(max(len(pod.Spec.InitContainers)+len(pod.Spec.Containers), 1))
}

func (m *Manager) swapOf(pod *v1.Pod, c *v1.Container) int64 {
	request := memoryRequest(*c)
	if !m.opts.LimitedSwap || nodekit.QOSClass(pod) != v1.PodQOSBurstable || nodekit.IsCritical(pod) ||
		request == amount(c.Resources.Limits[v1.ResourceMemory]) || request > m.memory {
		return 0
	}
	return scale(request, m.host.swap, m.memory)
}

func memoryRequest(c v1.Container) int64 { return amount(c.Resources.Requests[v1.ResourceMemory]) }

func copyPositive(to, from v1.ResourceList) {
	for name, quantity := range from {
		if quantity.Sign() > 0 {
			to[name] = quantity
		}
	}
}

// maxAmount leaves room to add amounts up. A larger quantity's Value may wrap around.
const maxAmount = 1 << 61

func amount(q resource.Quantity) int64 {
	if q.CmpInt64(maxAmount) > 0 {
		return maxAmount
	}
	return max(q.Value(), 0)
}

func milli(q resource.Quantity) int64 {
	if q.CmpInt64(maxAmount/1000) > 0 {
		return maxAmount
	}
	return max(q.MilliValue(), 0)
}

// scale returns n × times / over, rounded down and at most maxAmount. None is negative.
func scale(n, times, over int64) int64 {
	high, low := bits.Mul64(uint64(n), uint64(times))
	if high >= uint64(over) {
		return maxAmount
	}
	quotient, _ := bits.Div64(high, low, uint64(over))
	return int64(min(quotient, maxAmount))
}
