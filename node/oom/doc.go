// Package oom turns the kernel's kills for lack of memory into events. It needs Linux.
//
//	watcher, err := oom.New(nodeName, pods, recorder, oom.Options{CgroupOfPod: cgroups.PodPath, RootDir: root})
//	go watcher.Run(ctx)
//
// # Events
//
// A pod gets ProcessOOMKilled for a kill of any of its processes, whether or not the
// container survives, and whichever limit was reached. The Node gets the kubelet's
// SystemOOM when the machine itself has run out.
//
// An event comes a second after its kill, and covers all the container's kills until
// then. While kills go on, the time between events doubles, up to a minute. None is
// left out of the count.
//
// # How kills are found
//
// No one source has them all, so each count is the highest that any of these proves:
//
//   - The kernel's log, /dev/kmsg, wakes the watcher. It names the victim and its cgroup,
//     even one that is gone by then, but only ten times in five seconds.
//   - Cgroups count their kills. They are read when the log tells of a kill that it does
//     not place. On cgroup v2 a pod's count outlasts its containers.
//   - A container's status may say OOMKilled.
//
// So a pod costs no goroutine, descriptor or timer until it has a kill. If the log can't
// be read, the watcher has the pods' cgroups wake it instead. There is then no SystemOOM,
// and events name no process.
//
// A process chooses its own name, and some can name cgroups. Neither has a say in which
// pod a kill belongs to, or in whether the machine ran out.
//
// # Restarts
//
// With [Options.RootDir], the next watcher repeats no kill, and reports those that the
// cgroups and statuses show from the time between. The first watcher on a node leaves
// earlier kills alone.
//
// # Limits
//
// Cgroup v1 forgets a container's count with the container. A kill that the log has not
// placed is lost there if the container is gone before the count is read, unless it
// ended with the code 137. Without the log, v1 also gives no notice when the machine
// runs out, so a container that survives has its event at the pod's next change.
//
// When memory.oom.group ends a whole container, the kernel may count the first victim
// twice. The watcher takes one off, so its count may be one short.
package oom
