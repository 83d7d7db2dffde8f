// Package podresources serves the kubelet's PodResources API, through which
// monitoring agents and network plugins learn what each container has been given.
//
//	server, err := podresources.New(podresources.SocketPath("/var/lib/kubelet"), pods,
//		podresources.Options{CPUs: cpuManager, Claims: claims})
//	go server.Run(ctx)
//
// Clients use k8s.io/kubelet/pkg/apis/podresources/v1. List and Get show the sidecars
// and app containers of the pods that have not finished, with their exclusive CPUs, pinned
// memory, devices and DRA claims. GetAllocatableResources shows the CPUs that may be
// exclusive, each NUMA node's memory and the healthy devices, whether or not they are in use.
//
// Only the agent's own user can open the socket. As with the kubelet, calls beyond
// 100 a second, in bursts of 10, fail with ResourceExhausted.
package podresources
