// Package shutdown stops a node's pods in order of priority before the machine goes down.
//
//	manager, err := shutdown.New(nodeName, pods, control, shutdown.Options{Groups: groups, OnChange: beat.Wake})
//	beat.Amend(manager.AmendNode)
//	hooks = append(hooks, manager)
//	logind := shutdown.NewLogind(manager, shutdown.LogindOptions{})
//	logind.Start(ctx)
//	go logind.Run(ctx)
//
// A [Logind] has systemd hold back a reboot or power-off until the pods have
// stopped. Without systemd, call [Manager.ShutDown] when the machine is to go down, and
// [Manager.Resume] if it does not after all.
//
// # A shutdown
//
// The Node turns NotReady, and new pods are refused. Then each [Group] has its turn, the
// lowest first:
//
//  1. Its pods end as Failed, side by side, with the condition DisruptionTarget.
//  2. Their volumes are unstaged, while the drivers in later groups still run.
//  3. Their statuses are written, while an API server in a later group still runs.
//
// The next group begins when all that is done, or when the period is over. To leave time for
// the last two steps, containers are killed 3 s before the period's end, or halfway through a
// shorter one than 6 s.
//
// An agent that starts during a shutdown carries it on. It spends up to a quarter of the time
// on learning of its pods.
//
// # If the machine stays up
//
// The Node turns Ready again. The pods that were ended stay Failed, for their controllers
// to replace. Static pods have none, so they start again unless their restartPolicy is Never.
package shutdown
