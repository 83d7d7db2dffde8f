package testbed

import (
	"os"
	"path/filepath"
)

// Reboot does to the node what a power cut would: every process, mount and cgroup goes, and so does
// the runtime's volatile state. It starts the runtime again, but not the agent.
func (n *Node) Reboot(t TB) {
	t.Helper()
	n.KillAgent(t)
	n.Runtime.Kill(t)
	must(t, n.machine.cutPower())
	must(t, n.machine.removeCgroup())
	must(t, n.machine.createCgroup())
	must(t, os.RemoveAll(filepath.Join(n.Runtime.dir, "state")))
	n.Runtime.Start(t)
}
