// Package stats measures what a node, its pods and their containers use, and
// serves it under the kubelet's names, for metrics-server, kubectl top and
// dashboards. It runs on Linux 4.11 or later, with cgroup v1 or v2.
//
// A [Provider] has no timer and reads nothing until it is asked. Each figure
// carries the time at which it was read.
//
//	https.Handle("GET /stats/summary", provider)
//	https.Register("/metrics/resource", provider.ResourceMetrics())
//	https.Register("/metrics/cadvisor", provider.ContainerMetrics())
//	https.Register("/metrics", provider.VolumeMetrics())
//	https.Register("/metrics/probes", stats.ProbeMetrics(probes.Stats()))
//
// # Where figures come from
//
//	CPU, memory, swap, pressure    the cgroups
//	processes, disk I/O            the cgroups
//	network, open files            /proc, through the pod's processes
//	images, writable layers        the runtime
//	logs, volumes                  a walk of their directories
//	persistent volumes             Options.Volumes
//
// The pods' statuses say which containers run. The runtime is asked for the CPU
// and memory of a container only if the host has no cgroup that accounts for it,
// as when it runs in a virtual machine. So a runtime that hangs doesn't stop
// autoscaling, nor [Provider.NodeUsage] and [Provider.PodUsage], on which
// eviction for memory rests.
//
// # Cost
//
// Each path reads only the files that it shows. The collectors are node/server's
// TextCollectors, which write their series with no registry between.
//
// A summary does not wait for the walk of a directory with many files. It has that done
// by a goroutine, which ends with the walk. [Provider.PodStorage], on which eviction for
// disk rests, always walks afresh.
//
// # Partial results
//
// Pods come and go while they are measured. What has gone is left out, as is what
// the kernel does not count. What fails otherwise is left out too, as a nil field,
// and a method returns the rest together with the error. So is a filesystem that does
// not answer, such as FUSE that a pod has mounted on its volume.
package stats
