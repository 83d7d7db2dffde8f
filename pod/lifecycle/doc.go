// Package lifecycle runs pods: it makes what a [Runtime] has match what the
// store wants, and reports the status.
//
// It implements init containers, sidecars, ephemeral containers, restart policies
// and rules, crash back-off, postStart and preStop, grace periods, active
// deadlines, sandbox loss, image changes, deletion, orphans, and adoption after a
// restart. It knows nothing of CRI: package pod/criruntime is one Runtime, and
// local processes or virtual machines can be another.
//
// # Wiring
//
//	control := new(lifecycle.Control)
//	probes, _ := prober.New(prober.Options{Execer: runtime, OnChange: control.Sync})
//	manager, _ := lifecycle.New(pods, runtime, statuses, lifecycle.Options{
//		Control: control,
//		Prober:  probes,
//		Hooks:   []nodekit.Hook{admission, images, volumes},
//		RootDir: "/var/lib/kubelet",
//	})
//	go probes.Run(ctx)
//	manager.Run(ctx)
//
// A [Control] is made first, so that the parts which the manager calls can call
// back without holding the manager. See [nodekit.Hook] for the steps of a pod's
// life that a hook can take part in.
//
// # How it works
//
// Each pod has one worker. It sleeps until there is a cause: a new spec, a report
// from the runtime, a probe's verdict, a finished action or its own deadline.
// Then it reads the pod's state from the runtime if that may have changed, asks a
// planner that does no I/O what to do, publishes the status, and starts the
// planned actions beside itself. So a slow pull, hook or stop never keeps an exit
// from being published, and a hung pod holds up no other.
//
// A status is published at once, with one exception: a Pending one waits up to a
// second for a start that is under way, which usually outdates it.
//
// A failed action is retried after 250 ms, doubling up to 8 s. Only a change that could
// cure the failure ends that wait; see [Control.Wake].
//
// # Restarts of the agent
//
// Stopping the manager leaves pods running. At its next start it adopts every pod
// that the runtime has or whose status shows a start time, without admitting it
// again. A pod that the runtime has and its source lacks is stopped with a 2 s grace
// and removed, but only once that source has synced.
//
// What neither the runtime nor the API server can be trusted to know goes into a
// checkpoint for the pod, below [Options.RootDir]: why the pod or a container is
// being stopped, its crash back-off, whether a postStart handler has succeeded,
// how a job ended, and which instances RestartAllContainers has done away with. A pod
// that simply runs needs none.
//
// # At most once, at least once
//
// Under the policy Never, a container that may have run is never run again. Its
// start is recorded before the runtime is asked. If the runtime then loses the
// container, or shows it as never started, it has failed with ContainerStatusUnknown.
// Only a restart rule runs it again, or a change of its image while it runs.
//
// A job that a restore of etcd brings back does not run again either, if it is among the
// last 2,000 that were removed.
//
// A handler is delivered at least once: if the agent ends during a postStart or
// preStop handler, the next agent runs it again. A container is neither started nor
// ready until its postStart handler has succeeded.
package lifecycle
