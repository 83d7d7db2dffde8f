// Package deviceplugin is the node's side of the device plugin API. A [Manager] takes in
// plugins, says what they offer, and is the [nodekit.Hook] that gives their devices to containers.
//
//	devices, err := deviceplugin.New(deviceplugin.Options{
//		RootDir: "/var/lib/kubelet", Runtime: cri, NodeChanged: node.Wake, Wake: control.Wake, EndPod: control.EndPod,
//	})
//	node.Amend(devices.AmendNode)
//	go devices.Run(ctx)
//
// Plugins register on kubelet.sock. The manager is also the handler of package registration
// for those that use plugins_registry. It is a [nodekit.NUMAHinter], so package
// topologymanager can align devices with CPUs and memory.
//
// Put it before any hook that checks a pod against the Node's allocatable, for that is zero
// while a pod waits for its plugin.
//
// # A pod's devices
//
// Admission reserves them and calls no plugin. A container takes over the devices of its
// pod's init containers, then gets those on its NUMA nodes, and then any. Before the pod's
// sandbox is made, its plugins are asked for their preference and then to allocate. So a
// plugin that hangs holds up only the pods that it has been asked about. If it answers with
// an error, a new pod fails with UnexpectedAdmissionError, and one that has run tries again.
//
// The answer is applied at each start of the container, after PreStartContainer if the
// plugin wants that.
//
// # Plugins that go away
//
// Their devices are not allocatable from then on, and running containers keep theirs. New
// pods wait. After five minutes the capacity is zero too, and new pods are refused. Once no
// pod needs the resource the manager forgets it, and leaves that to the check of allocatable.
// A pod that was admitted before waits for as long as it takes, as after a reboot. If its
// devices have not come back with the plugin, it gets others.
//
// # Restarts
//
// The checkpoint has the format of kubelet 1.34, so either agent can take over from the
// other. Each container also carries its devices in an annotation, from which a lost or
// damaged checkpoint is rebuilt. A kubelet's container has none. Its devices are then known
// by their IDs in its environment; failing that, no device of that resource is given out
// until the container has ended.
//
// Without package pod/lifecycle, call RestorePod, ListLeftovers and ReleasePod after a
// restart, as the guide of package cpumanager shows.
package deviceplugin
