// Package daemon does what a node agent owes its host as a process.
//
//	release, err := daemon.Claim(ctx, rootDir, daemon.ClaimOptions{ShareMounts: true})
//	defer release()
//	err = daemon.Run(ctx, []daemon.Part{sources, lifecycle, server}, daemon.RunOptions{})
//
// [Claim] comes first, before anything is written: it makes sure that no other
// agent uses the root directory, and that the host is fit for pods. [Run] runs the
// agent's parts, keeps systemd informed, and returns soon after its context ends
// whatever they are doing.
package daemon
