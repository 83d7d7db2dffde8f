package testbed

import (
	"os"
	"path/filepath"
)

// Reboot does to the node what a power cut would: every process, mount and cgroup goes, and so do
// the runtime's volatile state and the loop devices on the node's own files. It starts the runtime
// again, but not the agent or any [Daemon].
func (n *Node) Reboot(t TB) {
	t.Helper()
	n.KillAgent(t)
	n.Runtime.Kill(t)
	for daemon := range n.daemons.Range {
		daemon.(*Daemon).Kill(t)
	}
	must(t, n.machine.cutPower())
	must(t, n.machine.removeCgroup())
	must(t, n.machine.createCgroup())
	must(t, os.RemoveAll(filepath.Join(n.Runtime.dir, "state")))
	n.Runtime.Start(t)
}
