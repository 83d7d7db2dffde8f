package testbed

import (
	"os"
	"path/filepath"
	"sync/atomic"
	"syscall"
)

// Daemon is a program that runs beside a node's agent, such as a CSI driver.
type Daemon struct {
	// LogFile holds the output of every run. It is beside the agent's log.
	LogFile string

	program program
	process atomic.Pointer[process]
}

// StartDaemon runs a program of the host in the node's network namespace, and does not wait for it to
// be ready. It is killed when the test ends, which fails if the program has ended by itself.
// The name is that of its log.
func (n *Node) StartDaemon(t TB, name string, argv ...string) *Daemon {
	t.Helper()
	d := &Daemon{
		LogFile: filepath.Join(n.machine.LogDir, name+".log"),
		program: n.machine.inside(command(argv...)),
	}
	n.daemons.Store(d, nil)
	t.Cleanup(func() { d.finish(t) })
	d.Start(t)
	return d
}

// Start runs the daemon again, after [Daemon.Stop], [Daemon.Kill] or [Node.Reboot].
func (d *Daemon) Start(t TB) {
	t.Helper()
	if p := d.process.Load(); p.running() {
		t.Fatalf("testbed: %s is already running", p.name())
	}
	d.process.Store(d.program.start(t, d.LogFile))
}

// Stop ends the daemon with SIGTERM, if it runs, and waits until it has gone.
func (d *Daemon) Stop(t TB) {
	t.Helper()
	d.process.Load().stop(t, syscall.SIGTERM)
}

// Kill is [Daemon.Stop] with SIGKILL.
func (d *Daemon) Kill(t TB) {
	t.Helper()
	d.process.Load().stop(t, syscall.SIGKILL)
}

// Freeze stops the daemon with SIGSTOP, and waits until all its threads have stopped. Its sockets stay
// open, so calls hang. It thaws when the test ends, if not before. A frozen daemon can be killed, but
// not stopped.
func (d *Daemon) Freeze(t TB) {
	t.Helper()
	d.process.Load().freeze(t)
}

// Thaw lets the daemon go on after [Daemon.Freeze].
func (d *Daemon) Thaw(t TB) {
	t.Helper()
	d.process.Load().thaw(t)
}

// Log returns the output of every run of the daemon so far.
func (d *Daemon) Log(t TB) string {
	t.Helper()
	content, err := os.ReadFile(d.LogFile)
	must(t, err)
	return string(content)
}

func (d *Daemon) finish(t TB) {
	p := d.process.Load()
	if t.Failed() && p != nil {
		t.Logf("%s%s", p.name(), p.logTail())
	}
	p.finish(t)
}
