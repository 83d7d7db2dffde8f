// Package agent is a whole Kubernetes node: a replacement for the kubelet on Linux,
// made of nodekit's packages. This is a complete program:
//
//	func main() { agent.Main(agent.Options{Hooks: []nodekit.Hook{ownedOnly{}}}) }
//
// [Main] takes the kubelet's flags and files. A program with a main function of its own
// gives [New] the same settings as values:
//
//	cfg, warnings, err := config.New(kubeletConfiguration, config.Node{Name: "node-1"})
//	node, err := agent.New(ctx, cfg, restConfig, agent.Options{})
//	go node.Run(ctx)
//	err = node.WaitUntilReady(ctx)
//
// That parses no flag, handles no signal, never exits, and logs to the context's logger.
// Several agents can run in one process, each with a root directory, ports, a cgroup
// root, a directory for device plugins and a container runtime of its own.
//
// # Hooks
//
// A [nodekit.Hook] takes part in the life of every pod. The built-in ones are, in order:
//
//	offline           saves pods for a start without the API server; only with Options.OfflineRecovery
//	topologymanager   chooses NUMA nodes, from every hook that is a nodekit.NUMAHinter
//	deviceplugin      device plugins' devices
//	memorymanager     pinned memory and huge pages
//	criruntime        refuses security settings that the host can't enforce
//	userns            users and groups for pods with hostUsers: false
//	objects           follows ConfigMaps, Secrets, Services and RuntimeClasses
//	prefetch          begins a new pod's pulls at once; dropped if you replace image, or configure containers before it
//	image             pulls and removes images
//	env               host names, DNS, variables and command lines
//	volumehealth      CSI volumes' health in pods' statuses; only with the gate CSIVolumeHealth
//	volume            volumes, with those of CSI drivers, iSCSI and Fibre Channel
//	cgroup            pods' cgroups, and containers' requests and limits
//	claims            dynamic resource allocation
//	cpumanager        exclusive CPUs
//	allocation        admission by resources and labels; preemption; resizes
//	memoryqos         memory protection and throttling
//	eviction          refuses and ends pods when the node runs short
//	shutdown          refuses pods while the node is shutting down
//	pacer             starts a few pods at a time while no CPU is idle
//	compat            refuses what no other hook provides
//
// [Options.Hooks] go just before compat. An order that can't work is an error from
// New, which names both hooks. Add rules for your own with b.RequireOrder and b.RequireHook.
//
// Each built-in hook has a constant: [OfflineHook], [TopologyManagerHook], [DevicePluginHook],
// [MemoryManagerHook], [AllocationHook], [RuntimeHook], [UserNamespacesHook], [ObjectsHook],
// [PrefetchHook], [ImageHook], [EnvHook], [VolumeHealthHook], [VolumeHook], [CgroupHook], [ClaimsHook],
// [CPUManagerHook], [MemoryQoSHook], [EvictionHook], [ShutdownHook], [PacerHook] and [CompatHook]. What a
// dropped hook did is then yours to do: without cgroup, say, nothing enforces limits.
//
// # A distribution's settings
//
// [Main] also takes the flags that the program has put in pflag.CommandLine. [Options.Vendor]
// gives them their effect, and adds feature gates and node labels.
//
// # Checking before a start
//
// The flag --check, which is [Preflight], makes the checks with which [Agent.Run] begins: those
// of b.AddCheck, and of each component that is a [core.StartChecker]. It also asks the hooks that
// are a [core.Checker] about each pod. [Options.Setup] is called then too, so it must change nothing.
//
// # Everything else
//
// [Options.Setup] is given a [Builder], with the node's parts:
//
//	place, replace or drop a hook    b.AddHookBefore, AddHookAfter, ReplaceHook, DropHook
//	add a source of pods             b.Sources.NewFeed
//	add a route or a collector       b.Server.Handle, b.Server.Register
//	add a check to /healthz          b.Server.AddHealthCheck
//	find a container's NUMA nodes    b.Topology.Affinity
//	amend the Node                   b.Node.Amend
//	take in another kind of plugin   b.PluginHandlers
//	run something beside the agent   b.AddComponent, b.OnStart
//	see and act on pods              b.Pods, b.Control
//	reach the cluster and runtime    b.Client, b.API, b.CRI
//
// Package agenttest runs all this on a fake runtime, with no root. For a node whose pods
// are not containers, see package core.
package agent
