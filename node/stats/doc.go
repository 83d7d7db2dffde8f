// Package stats measures what a node, its pods and their containers use, and
// serves it under the kubelet's names, for metrics-server, kubectl top and
// dashboards. It runs on Linux, with cgroup v1 or v2.
//
// A [Provider] has no goroutine and reads nothing until it is asked. Each figure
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
//	CPU, memory, processes     the cgroups
//	network                    /proc, through a process of the pod
//	images, writable layers    the runtime
//	logs, volumes              a walk of their directories
//	persistent volumes         Options.Volumes
//
// The pods' statuses say which containers run. The runtime is asked for the CPU
// and memory of a container only if the host has no cgroup that accounts for it,
// as when it runs in a virtual machine. So a runtime that hangs doesn't stop
// autoscaling, nor [Provider.NodeUsage] and [Provider.PodUsage], on which
// eviction for memory rests.
//
// # Partial results
//
// Pods come and go while they are measured. What has gone is left out. What
// fails otherwise is left out too, as a nil field, and a method returns the rest
// together with the error.
package stats
