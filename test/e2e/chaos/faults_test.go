//go:build e2e

package chaos

import (
	"errors"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
	"github.com/nodekit/nodekit/test/zeroplugin"
)

// A fault begins, and returns what ends it.
type fault struct {
	name string
	// victim can suffer only one fault at a time.
	victim string
	begin  func(*world) (end func())
}

const (
	agentKilled      = "agent killed"
	apiServerStopped = "API server stopped"
	apiServerCutOff  = "API server cut off"
	clockJumped      = "clock jumped"
)

// possibleFaults leaves out what is not the test's own: the host's clock, or a guest's API server.
// A guest has no firewall either.
func possibleFaults() []fault {
	impossible := []string{clockJumped}
	if testbed.InGuest() {
		impossible = []string{apiServerStopped, apiServerCutOff}
	}
	return slices.DeleteFunc(slices.Clone(faults), func(f fault) bool { return slices.Contains(impossible, f.name) })
}

// faults that overlap begin in this order, and end in reverse.
var faults = []fault{
	{agentKilled, "agent", func(w *world) func() {
		w.node.KillAgent(w)
		return func() { w.node.StartAgent(w) }
	}},
	{"agent frozen", "agent", func(w *world) func() {
		w.node.FreezeAgent(w)
		return func() { w.node.ThawAgent(w) }
	}},
	{"containerd killed", "containerd", func(w *world) func() {
		w.node.Runtime.Kill(w)
		return func() { w.node.Runtime.Start(w) }
	}},
	{"containerd frozen", "containerd", func(w *world) func() {
		w.node.Runtime.Freeze(w)
		return func() {
			w.pause(2 * runtimeTimeout)
			w.node.Runtime.Thaw(w)
		}
	}},
	{apiServerStopped, "API server", func(w *world) func() {
		w.node.Cluster.StopAPIServer(w)
		return func() { w.node.Cluster.StartAPIServer(w) }
	}},
	{apiServerCutOff, "network", func(w *world) func() {
		server, err := url.Parse(w.node.APIServer)
		check.Must(w.T, err)
		firewall := func(action string) {
			_, err := w.node.Command("iptables", "--wait", action, "OUTPUT", "--destination", server.Hostname(), "-p", "tcp", "--dport", server.Port(), "--jump", "DROP")
			check.Must(w.T, err)
		}
		firewall("--insert")
		return func() { firewall("--delete") }
	}},
	{"proxy lies", "proxy", func(w *world) func() {
		w.proxy.lies.Store(true)
		w.proxy.cutWatches()
		return func() {
			w.pause(2 * time.Second)
			w.proxy.lies.Store(false)
		}
	}},
	{"proxy loses answers", "proxy", func(w *world) func() {
		w.proxy.losesAnswers.Store(true)
		return func() { w.proxy.losesAnswers.Store(false) }
	}},
	{clockJumped, "clock", func(w *world) func() {
		// It stays where it has jumped to, within hours of the true time.
		jump := time.Duration(w.faultDice.IntN(9)-4)*time.Hour + time.Minute - w.clockOffset
		testbed.JumpClock(w, jump)
		w.clockOffset += jump
		return func() {}
	}},
	{"plugin hung", "plugin", func(w *world) func() {
		w.plugin.hung.Store(true)
		return func() { w.plugin.hung.Store(false) }
	}},
	{"CSI driver hung", "CSI driver", func(w *world) func() {
		w.storage.hung.Store(true)
		return func() { w.storage.hung.Store(false) }
	}},
	{"CSI driver flaky", "CSI driver", func(w *world) func() {
		w.storage.flaky.Store(true)
		return func() { w.storage.flaky.Store(false) }
	}},
	{"CSI driver away", "CSI driver", func(w *world) func() {
		w.storage.Stop()
		return func() { w.startDriver(w.storage.Options) }
	}},
	{"device plugin hung", "device plugin", func(w *world) func() {
		w.devices.hung.Store(true)
		return func() { w.devices.hung.Store(false) }
	}},
	{"device plugin away", "device plugin", func(w *world) func() {
		w.devices.Stop()
		return w.startDevicePlugin
	}},
	{"state truncated", "state", func(w *world) func() {
		own, _ := filepath.Glob(filepath.Join(w.node.RootDir, "nodekit", "*.json"))
		kubelets, _ := filepath.Glob(filepath.Join(w.node.RootDir, "*_state"))
		checkpoints, _ := filepath.Glob(filepath.Join(w.node.RootDir, "nodekit", "pods", "*.json"))
		published, _ := filepath.Glob(filepath.Join(w.node.RootDir, "pods/*/volumes/*/*/vol_data.json"))
		staged, _ := filepath.Glob(filepath.Join(w.node.RootDir, "plugins/kubernetes.io/csi/*/*/vol_data.json"))
		for _, path := range slices.Concat(own, kubelets, checkpoints, published, staged, []string{zeroplugin.Checkpoint}) {
			_ = os.Truncate(path, w.dice.Int64N(20)) // It may just have been replaced.
		}
		return func() {}
	}},
	{"disk full", "disk", func(w *world) func() {
		ballast := filepath.Join(w.node.RootDir, "ballast")
		if err := os.WriteFile(ballast, make([]byte, rootSize), 0o600); !errors.Is(err, syscall.ENOSPC) {
			w.Fatalf("filling the disk: %v", err)
		}
		return func() { check.Must(w.T, os.Remove(ballast)) }
	}},
}
