// Package criruntime runs pods on a CRI runtime, such as containerd or CRI-O. Its
// [Runtime] is the lifecycle.Runtime of the reference agent.
//
//	runtime, err := criruntime.New(client, criruntime.Options{})
//	manager, err := lifecycle.New(pods, runtime, statuses, lifecycle.Options{
//		Hooks: []nodekit.Hook{runtime, images, environment, volumes, cgroups},
//	})
//
// The runtime is a hook as well. It refuses pods whose security settings this
// host can't enforce, and finds the logs of pods that the runtime has forgotten.
//
// It translates what follows from a pod's spec alone: labels, ports, namespaces,
// the security context, log paths and the termination message. The image, the
// environment, volumes, DNS and resource limits come from other hooks. If none has
// provided a pod's runtime class or user namespace, or a container's volumes or
// variables, nothing is started, and the error names the field.
//
// A container is not created if a variable or an argument has a NUL byte or is not
// valid UTF-8, since runtimes would change such bytes silently. The error names the
// variable and never holds its value.
//
// A container's status names the image that its spec asked for, in full form, even
// if the runtime knows that image by other tags too.
//
// [Runtime.RunningPods] and [Runtime.CheckpointContainer] are for the routes of
// package node/server.
//
// # The kubelet's names
//
// Sandboxes and containers carry the kubelet's labels and annotations, and their
// logs are where the kubelet's would be, so tools that know those keep working and
// either agent can adopt the other's pods. Sandboxes without the kubelet's pod UID
// label are never touched.
//
// # Watching
//
// Container events wake a pod's worker at once, and a full list every 30 s
// catches what they miss. While there are no events, as with containerd 1.6, the
// list is made every second. [Runtime.Healthy] goes by the last list that succeeded.
package criruntime
