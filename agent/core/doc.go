// Package core is a Kubernetes node without CRI or cgroups. Give it a
// [lifecycle.Runtime] that runs pods as processes, jobs or virtual machines, and it
// does the rest. It needs no root, and builds on Linux, macOS and Windows.
//
//	cfg, _, err := config.New(nil, config.Node{Name: "laptop", RootDir: dir})
//	node, err := core.New(ctx, cfg, restConfig, runtime, core.Options{})
//	err = node.Run(ctx)
//
// The node registers itself, sends heartbeats, admits pods, runs their probes and
// writes their statuses. Each container's options have its variables, and the host
// paths of its volumes: ConfigMaps, Secrets, tokens and the downward API are plain
// files below the root directory, and are kept current.
//
// # What a runtime may add
//
//	nodekit.Execer            exec probes and handlers, and kubectl exec without input
//	StreamExecer              kubectl exec with input and a terminal
//	server.StreamingRuntime   exec, attach and port-forward, on a server of its own
//	server.LogReader          kubectl logs
//	server.RunningPodLister   /runningpods
//	server.Checkpointer       /checkpoint
//	heartbeat.Runtime         its version and health, on the Node
//	HealthChecker             whether it still sees its pods
//	StaticPodFinder           adopting another agent's static pods, by their mirrors
//	PodInspector              adopting them without the API server
//	SourceLister          clean-up while staticPodURL has never answered
//	nodekit.ContainerUpdater  in-place resizes
//	nodekit.Hook              any step of a pod's life, such as refusing one
//
// A method that nearly matches one of these is an error from [New], and so is a
// wrapper that hides one.
//
// # Extending it
//
// [Options.Hooks] take part in each pod's life. For all else, [Options.Setup] is given
// a [Builder]. The built-in hooks are, in order:
//
//	allocation, the runtime's own, objects, env, volume, shutdown, compat
//
// With [Options.OfflineRecovery], the hook offline comes before them all.
//
// To the server's health checks it adds store and, for a HealthChecker, runtime. With
// the tracing setting, it runs a tracer of package node/tracing.
//
// Package agent is this core with a CRI runtime and a Linux host's resources.
package core
