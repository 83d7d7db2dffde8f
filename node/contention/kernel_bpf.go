//go:build linux && (amd64 || arm64)

package contention

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// The order of enum cause in bpf/runqueue.c.
const (
	causeSelf = iota
	causeNeighbour
	causeSystem
	causeQuota
)

// bpfKernel is bpf/runqueue.c, loaded.
type bpfKernel struct {
	objects runqueueObjects
	links   []link.Link
	perCPU  []runqueueCounters // a buffer
}

// loadKernel loads the programs, and leaves them detached.
func loadKernel() (kernel, error) {
	if err := checkCapabilities(); err != nil {
		return nil, err
	}
	cache := btf.NewCache()
	types, err := cache.Kernel()
	if err != nil {
		return nil, fmt.Errorf("the kernel's BTF is missing (CONFIG_DEBUG_INFO_BTF): %w", err)
	}
	var queue *btf.Struct
	if err := types.TypeByName("cfs_rq", &queue); err != nil ||
		!slices.ContainsFunc(queue.Members, func(m btf.Member) bool { return m.Name == "throttled_clock_pelt" }) {
		return nil, errors.New("the kernel is too old, or lacks CONFIG_CFS_BANDWIDTH")
	}
	cpus, err := ebpf.PossibleCPU()
	if err != nil {
		return nil, err
	}
	spec, err := loadRunqueue()
	if err != nil {
		return nil, err
	}
	spec.Maps["histories"].MaxEntries = uint32(cpus)

	k := &bpfKernel{perCPU: make([]runqueueCounters, cpus)}
	if err := spec.LoadAndAssign(&k.objects, &ebpf.CollectionOptions{Cache: cache}); err != nil {
		return nil, fmt.Errorf("the kernel refused the programs: %w", err)
	}
	// Loading does not prove that attaching is allowed. This hook does nothing
	// while no cgroup is tracked.
	trial, err := link.AttachTracing(link.TracingOptions{Program: k.objects.OnWakeupNew})
	if err != nil {
		k.close()
		return nil, fmt.Errorf("the kernel refused to attach to a tracepoint: %w", err)
	}
	trial.Close()
	return k, nil
}

func checkCapabilities() error {
	var sets [2]unix.CapUserData
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err != nil {
		return os.NewSyscallError("capget", err)
	}
	has := func(capability int) bool { return sets[capability/32].Effective&(1<<(capability%32)) != 0 }
	if has(unix.CAP_SYS_ADMIN) || has(unix.CAP_BPF) && has(unix.CAP_PERFMON) {
		return nil
	}
	return errors.New("the process needs CAP_BPF and CAP_PERFMON")
}

func (k *bpfKernel) attach() error {
	// The switch hook ends the waits that the others begin, so it goes first.
	for _, program := range []*ebpf.Program{k.objects.OnSwitch, k.objects.OnMigrate, k.objects.OnWakeup, k.objects.OnWakeupNew} {
		attached, err := link.AttachTracing(link.TracingOptions{Program: program})
		if err != nil {
			return fmt.Errorf("attaching %s: %w", program, err)
		}
		k.links = append(k.links, attached)
	}
	return nil
}

func (k *bpfKernel) close() {
	for _, attached := range k.links {
		attached.Close()
	}
	k.objects.Close()
}

func (k *bpfKernel) track(id cgroupID, pod podSerial, instance instanceSerial) error {
	if instance != 0 {
		clear(k.perCPU)
		if err := k.objects.Counters.Put(instance, k.perCPU); err != nil {
			return err
		}
	}
	if err := k.objects.Owners.Put(id, runqueueOwner{Pod: uint64(pod), Container: uint64(instance)}); err != nil {
		return errors.Join(err, remove(k.objects.Counters, instance))
	}
	return nil
}

func (k *bpfKernel) untrack(id cgroupID, instance instanceSerial) error {
	return errors.Join(remove(k.objects.Owners, id), remove(k.objects.Counters, instance))
}

func (k *bpfKernel) cpuStats(instance instanceSerial) (cpuStats, error) {
	var sum cpuStats
	if err := k.objects.Counters.Lookup(instance, k.perCPU); err != nil {
		return sum, err
	}
	costs := [...]*Cost{causeSelf: &sum.self, causeNeighbour: &sum.neighbours, causeSystem: &sum.system, causeQuota: &sum.quota}
	for i := range k.perCPU {
		cpu := &k.perCPU[i]
		sum.waits = sum.waits.plus(Histogram{cpu.Waits})
		for cause, cost := range costs {
			*cost = cost.plus(Cost{time.Duration(cpu.Delay[cause]), cpu.Preemptions[cause]})
		}
	}
	return sum, nil
}

// offences reads in batches, which unlike iteration never starts over when a key goes.
func (k *bpfKernel) offences() (map[pair]Cost, error) {
	const batch = 512
	keys, values := make([]runqueuePair, batch), make([]runqueueOffence, batch)
	all := map[pair]Cost{}
	for cursor := new(ebpf.MapBatchCursor); ; {
		n, err := k.objects.Offences.BatchLookup(cursor, keys, values, nil)
		for i, key := range keys[:n] {
			all[pair{instanceSerial(key.Victim), podSerial(key.Offender)}] = Cost{time.Duration(values[i].Delay), values[i].Preemptions}
		}
		if errors.Is(err, ebpf.ErrKeyNotExist) {
			return all, nil
		} else if err != nil {
			return nil, err
		}
	}
}

func (k *bpfKernel) forget(p pair) error {
	return remove(k.objects.Offences, runqueuePair{Victim: uint64(p.victim), Offender: uint64(p.offender)})
}

func remove[K cgroupID | instanceSerial | runqueuePair](table *ebpf.Map, key K) error {
	if err := table.Delete(key); !errors.Is(err, ebpf.ErrKeyNotExist) {
		return err
	}
	return nil
}
