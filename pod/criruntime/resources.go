package criruntime

import (
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
)

func criResources(values *nodekit.CgroupValues) *runtimeapi.LinuxContainerResources {
	if values == nil {
		return nil
	}
	resources := &runtimeapi.LinuxContainerResources{
		CpuShares: values.CPUShares, CpuQuota: values.CPUQuota.Microseconds(), CpuPeriod: values.CPUPeriod.Microseconds(),
		CpusetCpus: values.CPUs.String(), CpusetMems: values.MemoryNodes.String(),
		MemoryLimitInBytes: values.MemoryLimit, MemorySwapLimitInBytes: values.MemorySwapLimit,
		OomScoreAdj: values.OOMScoreAdj, Unified: values.Unified,
	}
	if values.CPUQuota < 0 {
		resources.CpuQuota = -1
	}
	for _, size := range slices.Sorted(maps.Keys(values.HugePageLimits)) {
		resources.HugepageLimits = append(resources.HugepageLimits, &runtimeapi.HugepageLimit{PageSize: size, Limit: values.HugePageLimits[size]})
	}
	return resources
}

// resourcesOf turns cgroup values back into the requests and limits that they enforce.
func resourcesOf(values *runtimeapi.LinuxContainerResources) *v1.ResourceRequirements {
	if values == nil {
		return nil
	}
	const sharesPerCPU = 1024
	resources := &v1.ResourceRequirements{}
	set := func(list *v1.ResourceList, name v1.ResourceName, amount *resource.Quantity) {
		if amount.Sign() <= 0 {
			return
		}
		if *list == nil {
			*list = v1.ResourceList{}
		}
		(*list)[name] = *amount
	}
	set(&resources.Requests, v1.ResourceCPU, resource.NewMilliQuantity((values.CpuShares*1000+sharesPerCPU-1)/sharesPerCPU, resource.DecimalSI))
	if values.CpuPeriod > 0 {
		set(&resources.Limits, v1.ResourceCPU, resource.NewMilliQuantity(values.CpuQuota*1000/values.CpuPeriod, resource.DecimalSI))
	}
	set(&resources.Limits, v1.ResourceMemory, resource.NewQuantity(values.MemoryLimitInBytes, resource.BinarySI))
	return resources
}
