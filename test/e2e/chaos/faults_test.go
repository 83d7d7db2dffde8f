//go:build e2e

package chaos

import (
	"errors"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/nodekit/nodekit/test/testbed/check"
)

// A fault begins, and returns what ends it.
type fault struct {
	name string
	// victim can suffer only one fault at a time.
	victim string
	begin  func(*world) (end func())
}

const agentKilled = "agent killed"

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
	{"API server stopped", "API server", func(w *world) func() {
		w.node.Cluster.StopAPIServer(w)
		return func() { w.node.Cluster.StartAPIServer(w) }
	}},
	{"API server cut off", "network", func(w *world) func() {
		server, err := url.Parse(w.node.Cluster.Config.Host)
		check.Must(w.T, err)
		firewall := func(action string) {
			_, err := w.node.Command("iptables", "--wait", action, "OUTPUT", "--destination", server.Hostname(), "--jump", "DROP")
			check.Must(w.T, err)
		}
		firewall("--insert")
		return func() { firewall("--delete") }
	}},
	{"plugin hung", "plugin", func(w *world) func() {
		w.plugin.hung.Store(true)
		return func() { w.plugin.hung.Store(false) }
	}},
	{"state truncated", "state", func(w *world) func() {
		own, _ := filepath.Glob(filepath.Join(w.node.RootDir, "nodekit", "*.json"))
		kubelets, _ := filepath.Glob(filepath.Join(w.node.RootDir, "*_state"))
		checkpoints, _ := filepath.Glob(filepath.Join(w.node.RootDir, "nodekit", "pods", "*.json"))
		for _, path := range slices.Concat(own, kubelets, checkpoints) {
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
