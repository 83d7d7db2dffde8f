// Package host sets up a Linux host as the kubelet does: its kernel settings, its
// firewall, and the cgroups of the processes that are not pods.
//
//	manager, err := host.New(host.Options{AgentCgroup: "/kubelet"})
//	...
//	err = manager.Setup(ctx) // before any pod starts
//	...
//	go manager.Run(ctx)
//
// [New] and [Manager.Check] change nothing. What [Manager.Setup] changes is the whole
// machine's, and stays when the agent stops.
//
// # Kernel settings
//
//	vm.overcommit_memory       1         an allocation never fails: cgroups limit memory
//	vm.panic_on_oom            0         a shortage of memory kills a process, not the node
//	kernel.panic_on_oops       1         a damaged kernel stops
//	kernel.panic               10        and reboots after that many seconds
//	kernel.keys.root_maxkeys   1000000   each container takes one of root's keys
//	kernel.keys.root_maxbytes  25000000
//
// Only those that differ are written. With [Options.ProtectKernelDefaults] none is,
// and one that differs is an error.
//
// # Firewall
//
// kube-proxy and some network plugins set route_localnet, after which the kernel takes
// packets for 127.0.0.0/8 from any neighbour. The chain KUBE-FIREWALL drops those, so
// that what listens on loopback stays private. The empty chains KUBE-IPTABLES-HINT and
// KUBE-KUBELET-CANARY tell other components whether the host uses iptables' legacy or
// nft mode. They are all made with the iptables and ip6tables on PATH.
//
// # Cgroups
//
// The agent moves itself to [Options.AgentCgroup], and stray processes to
// [Options.SystemCgroup]. Both are plain paths, whatever the cgroup driver. Package
// node/cgroup has the cgroups of pods, and the limits of reservations.
package host
