// Package critest is a fake container runtime for tests. It keeps sandboxes,
// containers and images in memory, runs no process, and serves CRI over real
// gRPC. One suite of tests holds it and containerd to the same behaviour.
//
//	runtime := critest.Start(critest.Options{Images: []string{"busybox"}})
//	t.Cleanup(runtime.Close)
//	client := runtime.Client()
//
// That client connects in memory, so all of this works inside a
// [testing/synctest] bubble. [Runtime.Listen] adds a real socket.
//
// # Like containerd
//
//   - A name is taken until its holder is removed, so a restart needs a new attempt number.
//   - A container needs its image. Any well-formed image name can be pulled.
//   - Without NetworkReady, only host-network sandboxes start.
//   - Lists come in no order, and a message over the size limit is refused.
//   - Events that nobody hears are replayed to the next subscriber, and a
//     subscriber that stops reading blocks the creation, start and removal of containers.
//
// Unlike containerd it writes no logs, takes only whole IDs, has no
// checkpoints, and gives pods addresses in 127.88.0.0/16, so that a probe sent
// to one stays on the machine.
//
// # Driving it
//
// By default a container runs until it is stopped, then exits at once with code
// 0. [Runtime.SetBehavior] changes that, and [Runtime.Exit] and
// [Runtime.KillSandbox] end things from outside. [Runtime.AddSandbox] and
// [Runtime.AddContainer] seed state in bulk. [Runtime.Sandboxes],
// [Runtime.Containers] and [Runtime.Calls] show what the code under test did.
//
// # Faults
//
// [Before] fails, delays or hangs chosen requests. [After] loses a reply or
// breaks a stream midway. [Runtime.DropEvents] and [Runtime.BreakEvents] spoil
// events. [Runtime.Down] and [Runtime.Up] restart the runtime under its
// containers, and [Runtime.SetLegacy] swaps it for an older or newer one.
//
// Messages handed to this package or returned by it are shared, not copied, and
// must not be changed afterwards.
package critest
