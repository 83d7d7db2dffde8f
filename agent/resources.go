package agent

import (
	"context"
	"errors"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/cpumanager"
	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/memorymanager"
	"github.com/nodekit/nodekit/memoryqos"
	"github.com/nodekit/nodekit/node/cgroup"
	"github.com/nodekit/nodekit/node/host"
	"github.com/nodekit/nodekit/pod/allocation"
)

// addHost makes the kubelet's kernel settings and firewall rules.
func (b *Builder) addHost(context.Context) (err error) {
	if b.opts.Unprivileged {
		return nil
	}
	cfg := b.Config
	b.host, err = host.New(host.Options{
		ProtectKernelDefaults: cfg.ProtectKernelDefaults,
		NoIPTablesChains:      !*cfg.MakeIPTablesUtilChains,
		AgentCgroup:           cfg.KubeletCgroups,
		SystemCgroup:          cfg.SystemCgroups,
	})
	if err != nil {
		return err
	}
	b.AddCheck(func(context.Context) error { return b.host.Check() })
	b.OnStart(b.host.Setup)
	b.AddComponent(b.host)
	return nil
}

// addCgroups enforces requests, limits and reservations.
func (b *Builder) addCgroups(ctx context.Context) error {
	cfg := b.Config
	driver, err := b.CRI.CgroupDriver(ctx, criclient.CgroupDriver(cfg.CgroupDriver))
	if err != nil {
		return err
	}
	options := cgroup.Options{
		Systemd:        driver == criclient.Systemd,
		Root:           cfg.CgroupRoot,
		ContainersOnly: !*cfg.CgroupsPerQOS || b.opts.Unprivileged,
		RequireV2:      *cfg.FailCgroupV1,

		System:  cgroup.Reservation{Resources: cfg.SystemReservedResources, Cgroup: cfg.SystemReservedCgroup},
		Kube:    cgroup.Reservation{Resources: cfg.KubeReservedResources, Cgroup: cfg.KubeReservedCgroup},
		Enforce: []cgroup.Enforcement{}, // Nil would mean the default.

		QOSReservedMemory:    cfg.QOSReservedMemory,
		PodPIDLimit:          *cfg.PodPidsLimit,
		NoCPUQuota:           !*cfg.CPUCFSQuota,
		CPUPeriod:            cfg.CPUCFSQuotaPeriod.Duration,
		SingleProcessOOMKill: ptr.Deref(cfg.SingleProcessOOMKill, false),
		LimitedSwap:          cfg.MemorySwap.SwapBehavior == "LimitedSwap",
	}
	if !options.ContainersOnly {
		for _, level := range cfg.EnforceNodeAllocatable {
			options.Enforce = append(options.Enforce, cgroup.Enforcement(level))
		}
	}
	if cfg.CPUManagerPolicy != "none" || b.opts.CPUPolicy != nil {
		options.HasExclusiveCPUs = func(pod *v1.Pod) bool { return b.CPUs.HasExclusiveCPUs(pod) }
	}
	if b.Cgroups, err = cgroup.New(b.Node.Node().Status.Capacity, options); err != nil {
		return err
	}
	b.AddHook(b.Cgroups)
	b.AddCheck(func(context.Context) error {
		if b.Hook(CgroupHook) == nil {
			return nil
		}
		// The host's set-up comes first, and makes these.
		return b.Cgroups.Check(cfg.KubeletCgroups, cfg.SystemCgroups)
	})
	b.OnStart(func(ctx context.Context) error {
		if b.Hook(CgroupHook) == nil {
			return nil
		}
		return b.Cgroups.Setup(ctx)
	})
	return nil
}

// addCPUManager gives containers CPUs of their own.
func (b *Builder) addCPUManager(context.Context) error {
	cfg := b.Config
	policy, err := cpumanager.NewPolicy(cpumanager.PolicyConfig{
		Name:             cfg.CPUManagerPolicy,
		Options:          cfg.CPUManagerPolicyOptions,
		ReservedCPUs:     cfg.ReservedCPUs,
		ReservedMilliCPU: cfg.KubeReservedResources.Cpu().MilliValue() + cfg.SystemReservedResources.Cpu().MilliValue(),
	})
	if err != nil {
		return err
	}
	if b.opts.CPUPolicy != nil {
		policy = b.opts.CPUPolicy(policy)
	}
	options := cpumanager.Options{RootDir: cfg.RootDir, ReconcilePeriod: cfg.CPUManagerReconcilePeriod.Duration, Affinity: b.affinity, Recorder: b.Recorder}
	if *cfg.CPUCFSQuota {
		options.QuotaPeriod = cfg.CPUCFSQuotaPeriod.Duration
	}
	if b.CPUs, err = cpumanager.New(policy, b.Runtime, options); err != nil {
		return err
	}
	b.pinsCPUs = policy.Name() != "none"
	b.AddHook(b.CPUs)
	return nil
}

// addMemoryQoS protects and throttles memory. Switched off, it undoes an earlier agent's values.
func (b *Builder) addMemoryQoS(ctx context.Context) error {
	cfg := b.Config
	policy := memoryqos.Policy{Allocatable: b.Node.Node().Status.Allocatable.Memory().Value()}
	if cfg.Enabled("MemoryQoS") {
		policy.Reservation = memoryqos.Reservation(cfg.MemoryReservationPolicy)
		policy.ThrottlingFactor = ptr.Deref(cfg.MemoryThrottlingFactor, 0)
	}
	options := memoryqos.Options{Containers: b.Runtime, Reserved: map[string]int64{}}
	if slices.Contains(cfg.EnforceNodeAllocatable, "kube-reserved") {
		options.Reserved[cfg.KubeReservedCgroup] += cfg.KubeReservedResources.Memory().Value()
	}
	if slices.Contains(cfg.EnforceNodeAllocatable, "system-reserved") {
		options.Reserved[cfg.SystemReservedCgroup] += cfg.SystemReservedResources.Memory().Value()
	}
	manager, err := memoryqos.New(policy, b.Cgroups, options)
	if errors.Is(err, errors.ErrUnsupported) {
		b.goOnWithout(ctx, "memory QoS", err)
		manager, err = memoryqos.New(memoryqos.Policy{}, b.Cgroups, options)
	}
	if err != nil {
		return err
	}
	b.AddHook(manager)
	return nil
}

// addAllocation admits and resizes pods. Its hook follows those that give out devices, memory
// and CPUs, because the kubelet too gives their reasons for a refusal first.
func (b *Builder) addAllocation(context.Context) error {
	pinned := b.pinsCPUs || b.Config.MemoryManagerPolicy == string(memorymanager.Static)
	options := allocation.Options{Cgroups: b.Cgroups, PinGuaranteed: pinned, RootDir: b.Config.RootDir, Recorder: b.Recorder}
	if b.Config.Enabled("InPlacePodVerticalScaling") {
		options.Containers = b.Runtime
	}
	node := func() *v1.Node { return b.Devices.WithFailedDevices(b.Node.Node()) }
	manager, err := allocation.New(node, b.Control, options)
	if err != nil {
		return err
	}
	b.AddHook(manager)
	return nil
}
