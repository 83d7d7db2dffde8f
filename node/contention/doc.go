// Package contention tells which container is being starved, and by whom. It shows
// whether CPU pinning and memory protection work.
//
// A [Monitor] needs only to be told of the node's pods, so it runs beside any
// kubelet: call [Monitor.SetPod] and [Monitor.RemovePod] from an informer, a pod
// watch or a store. It finds their cgroups itself. Read [Monitor.Stats], or register
// it as a Prometheus collector.
//
// # CPU
//
// A thread waits from when it is woken or preempted until it runs. eBPF programs on
// the scheduler's tracepoints time each wait, charge it to the container that waited,
// and add it up in the kernel. Nothing reaches user space until it is asked for.
//
// The part of a wait during which the container's own CPU limit, or its pod's, held
// it back is put down to the quota, and blames nobody. The rest is divided among
// those who had the CPU meanwhile: the same pod, other pods, or the system. The
// four parts add up to the delay in the kernel's schedstat files.
//
// Two cases are estimates. A CPU remembers its last eight turns, and a longer wait
// is divided in their proportions. And where the kernel shows only that a quota had
// a part in a wait, all of it goes to the quota: that is so before Linux 6.6, and
// after a waiting thread has been moved to another CPU.
//
// Only time on a run queue is seen, and only once the wait has ended. A neighbour that
// takes cache, memory bandwidth or a sibling thread's share of a core is not.
//
// # Memory
//
// Stalls and OOM kills come from the cgroup's own files. A kill counts whether or
// not the container survives it: see [Stats].
//
// # Events
//
// With a recorder, the monitor warns of ExclusiveCPUContended, when other pods keep
// a container from its exclusive CPUs for a hundredth of an interval. An event never
// names a pod of another namespace. Stats and metrics do, so they are for the node's
// administrators. Package node/oom has the events about OOM kills.
//
// # Requirements
//
// It needs Linux 6.1 or later on amd64 or arm64, with BTF and CFS bandwidth control,
// and CAP_BPF and CAP_PERFMON. Pods must have cgroups of their own (cgroupsPerQOS)
// in a cgroup v2 tree. That tree may be the one without controllers that a cgroup v1
// host has. If the host falls short, [New] returns [ErrUnavailable].
//
// The kernel's tables take about 5 MiB, and are bounded: 4,096 running containers,
// and the 32,768 threads and 16,384 pairs of victim and offender that were active
// last. Nothing is pinned or saved, so all of it goes with the process.
package contention

//go:generate bpf/generate
