//go:build e2e

package dra

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// process is a driver's. Its output goes beside the agent's log.
type process struct{ cmd *exec.Cmd }

func startProcess(t testing.TB, node *testbed.Node, name string, cmd *exec.Cmd) process {
	t.Helper()
	log, err := os.OpenFile(filepath.Join(filepath.Dir(node.AgentLogFile), name+".log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	check.Must(t, err)
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	check.Must(t, cmd.Start())
	p := process{cmd}
	t.Cleanup(func() { p.end(syscall.SIGKILL) })
	return p
}

// end does nothing to a process that has ended.
func (p process) end(signal syscall.Signal) {
	if p.cmd.ProcessState == nil {
		_ = p.cmd.Process.Signal(signal)
		_ = p.cmd.Wait() // The signal is its error.
	}
}

// driver is a test's handle on the plugin.
type driver struct {
	pluginConfig
	process
	node *testbed.Node
}

// startDriver runs the plugin on the node, and waits until it is registered.
func startDriver(t *testing.T, node *testbed.Node, config pluginConfig) *driver {
	t.Helper()
	config.Node, config.Kubeconfig = node.Name, node.Cluster.Kubeconfig
	config.RootDir, config.CDIDir, config.Dir = node.RootDir, node.Runtime.CDIDir, t.TempDir()
	d := &driver{pluginConfig: config, node: node}
	d.start(t)
	return d
}

func (d *driver) start(t *testing.T) {
	t.Helper()
	config, err := json.Marshal(d.pluginConfig)
	check.Must(t, err)
	cmd := exec.Command("/proc/self/exe")
	cmd.Env = append(os.Environ(), driverVar+"="+string(config))
	before := d.count("registered")
	d.process = startProcess(t, d.node, d.Name+string(d.Instance), cmd)
	d.waitCount(t, "registered", before+1)
}

// count returns how often a line is in the journal.
func (d *driver) count(line string) int {
	journal, _ := os.ReadFile(filepath.Join(d.Dir, "journal")) // There is none at first.
	return strings.Count(string(journal), line+"\n")
}

func (d *driver) waitCount(t *testing.T, line string, least int) {
	t.Helper()
	testbed.Eventually(t, fmt.Sprintf("the driver to note %q", line), func(context.Context) error {
		if n := d.count(line); n < least {
			return fmt.Errorf("it did so %d times, not %d", n, least)
		}
		return nil
	})
}

// reached returns how often a call for the claim has come to the step.
func (d *driver) reached(s step, claim types.UID) int { return d.count(fmt.Sprint(s, " ", claim)) }

func (d *driver) waitAt(t *testing.T, s step, claim types.UID) {
	t.Helper()
	d.waitCount(t, fmt.Sprint(s, " ", claim), 1)
}

// hold stops calls at the step until resume is called.
func (d *driver) hold(t *testing.T, s step) (resume func()) {
	t.Helper()
	path := filepath.Join(d.Dir, string(s))
	check.Must(t, os.WriteFile(path, nil, 0o600))
	return func() { check.Must(t, os.Remove(path)) }
}

func (d *driver) makeUnhealthy(t *testing.T, device string) {
	t.Helper()
	check.Must(t, os.WriteFile(filepath.Join(d.Dir, device), nil, 0o600))
}

func (d *driver) hasPrepared(claim types.UID) bool { return exists(d.specPath(claim)) }

// waitUnprepared waits until neither the driver nor the agent has anything of the claim.
func (d *driver) waitUnprepared(t *testing.T, claim types.UID) {
	t.Helper()
	testbed.Eventually(t, "the claim to be unprepared", func(context.Context) error {
		state, err := os.ReadFile(filepath.Join(d.RootDir, "dra_manager_state"))
		if err == nil && (d.hasPrepared(claim) || strings.Contains(string(state), string(claim))) {
			err = fmt.Errorf("claim %s: CDI specification exists: %v; the agent's record: %s", claim, d.hasPrepared(claim), state)
		}
		return err
	})
}

// waitRecorded waits until the agent has the pod as a user of some claim.
func (d *driver) waitRecorded(t *testing.T, pod types.UID) {
	t.Helper()
	testbed.Eventually(t, "the pod to be recorded", func(context.Context) error {
		state, err := os.ReadFile(filepath.Join(d.RootDir, "dra_manager_state"))
		if err == nil && !strings.Contains(string(state), string(pod)) {
			err = fmt.Errorf("the agent's record: %s", state)
		}
		return err
	})
}
