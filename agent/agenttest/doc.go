// Package agenttest tests a vendor's agent and its parts, with no root, container
// runtime or API server.
//
// Start, on Linux, runs package agent with the vendor's options on a fake runtime:
//
//	node := agenttest.Start(t, agent.Options{Hooks: []nodekit.Hook{ownedOnly{}}})
//	node.Create(t, pod)
//	status := node.WaitPhase(t, pod.Name, v1.PodFailed)
//
// [CheckHook] and [CheckRuntime] hold a hook or a runtime to its contract. They work
// on any system, and return an error as [testing/fstest.TestFS] does.
package agenttest
