package main

import (
	"context"
	"errors"
	"slices"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	resourcev1 "k8s.io/client-go/kubernetes/typed/resource/v1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/cpumanager"
	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/draplugin"
	"github.com/nodekit/nodekit/draplugin/claims"
	"github.com/nodekit/nodekit/draplugin/registration"
	"github.com/nodekit/nodekit/draplugin/slicesync"
	"github.com/nodekit/nodekit/memoryqos"
	"github.com/nodekit/nodekit/node/cgroup"
)

// addCgroups enforces requests, limits and reservations.
func (a *agent) addCgroups() {
	cfg := a.cfg
	enforce := []cgroup.Enforcement{} // Nil would mean the default.
	for _, level := range cfg.EnforceNodeAllocatable {
		enforce = append(enforce, cgroup.Enforcement(level))
	}
	a.cgroups = must(cgroup.New(a.node.Node().Status.Capacity, cgroup.Options{
		Systemd: a.cgroupDriver == criclient.Systemd, Root: cfg.CgroupRoot,
		ContainersOnly: !*cfg.CgroupsPerQOS, RequireV2: *cfg.FailCgroupV1, Enforce: enforce,
		System:      cgroup.Reservation{Resources: cfg.SystemReservedResources, Cgroup: cfg.SystemReservedCgroup},
		Kube:        cgroup.Reservation{Resources: cfg.KubeReservedResources, Cgroup: cfg.KubeReservedCgroup},
		PodPIDLimit: *cfg.PodPidsLimit, NoCPUQuota: !*cfg.CPUCFSQuota, CPUPeriod: cfg.CPUCFSQuotaPeriod.Duration,
		HasExclusiveCPUs:     func(pod *v1.Pod) bool { return a.cpus.HasExclusiveCPUs(pod) },
		SingleProcessOOMKill: ptr.Deref(cfg.SingleProcessOOMKill, false),
		LimitedSwap:          cfg.MemorySwap.SwapBehavior == "LimitedSwap",
	}))
	a.hooks, a.parts = append(a.hooks, a.cgroups), append(a.parts, a.cgroups)
}

// addDevices finds DRA drivers, publishes their devices and prepares pods' claims.
func (a *agent) addDevices() {
	cfg := a.cfg
	options := draplugin.Options{Recorder: a.recorder}
	var getClaim claims.Getter
	if a.api != nil {
		client := must(resourcev1.NewForConfig(a.api))
		getClaim = func(ctx context.Context, namespace, name string) (*resourceapi.ResourceClaim, error) {
			return client.ResourceClaims(namespace).Get(ctx, name, metav1.GetOptions{})
		}
		publisher := must(slicesync.New(cfg.NodeName, client.ResourceSlices(), a.core.Nodes(), slicesync.Options{}))
		options.Publisher, a.parts = publisher, append(a.parts, publisher)
	}
	drivers := must(draplugin.New(cfg.NodeName, options))
	plugins := must(registration.New(cfg.RootDir, map[registration.Type]registration.Handler{registration.DRAPlugin: drivers}, registration.Options{}))
	a.claims = must(claims.New(cfg.RootDir, getClaim, drivers, claims.Options{
		Wake: a.control.Wake, Runtime: a.runtime, CheckCDI: claims.CheckCRI(a.cri.RuntimeService()),
	}))
	a.hooks, a.parts = append(a.hooks, a.claims), append(a.parts, plugins)
}

// addCPUManager gives containers CPUs of their own. A vendor's policy goes here.
func (a *agent) addCPUManager() {
	cfg := a.cfg
	policy := must(cpumanager.NewPolicy(cpumanager.PolicyConfig{
		Name: cfg.CPUManagerPolicy, Options: cfg.CPUManagerPolicyOptions, ReservedCPUs: cfg.ReservedCPUs,
		ReservedMilliCPU: cfg.KubeReservedResources.Cpu().MilliValue() + cfg.SystemReservedResources.Cpu().MilliValue(),
	}))
	options := cpumanager.Options{
		RootDir: cfg.RootDir, ReconcilePeriod: cfg.CPUManagerReconcilePeriod.Duration, Recorder: a.recorder,
	}
	if *cfg.CPUCFSQuota {
		options.QuotaPeriod = cfg.CPUCFSQuotaPeriod.Duration
	}
	a.cpus = must(cpumanager.New(policy, a.runtime, options))
	a.hooks, a.parts = append(a.hooks, a.cpus), append(a.parts, a.cpus)
}

// addMemoryQoS protects and throttles memory. Switched off, it undoes an earlier agent's values.
func (a *agent) addMemoryQoS(ctx context.Context) {
	cfg := a.cfg
	policy := memoryqos.Policy{Allocatable: a.node.Node().Status.Allocatable.Memory().Value()}
	if cfg.Enabled("MemoryQoS") {
		policy.Reservation, policy.ThrottlingFactor = memoryqos.Reservation(cfg.MemoryReservationPolicy), ptr.Deref(cfg.MemoryThrottlingFactor, 0)
	}
	reserved := map[string]int64{}
	if slices.Contains(cfg.EnforceNodeAllocatable, "kube-reserved") {
		reserved[cfg.KubeReservedCgroup] += cfg.KubeReservedResources.Memory().Value()
	}
	if slices.Contains(cfg.EnforceNodeAllocatable, "system-reserved") {
		reserved[cfg.SystemReservedCgroup] += cfg.SystemReservedResources.Memory().Value()
	}
	manager, err := memoryqos.New(policy, a.cgroups, memoryqos.Options{Containers: a.runtime, Reserved: reserved})
	if errors.Is(err, errors.ErrUnsupported) {
		logr.FromContextOrDiscard(ctx).Error(err, "Going on without memory QoS")
		return
	}
	exitOn(err)
	a.hooks, a.parts = append(a.hooks, manager), append(a.parts, manager)
}
