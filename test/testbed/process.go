package testbed

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"
)

const tailLines = 30

// program is a command line and its surroundings.
type program struct {
	argv      []string
	env       []string // added to the bed's
	dir       string
	stdin     string
	unhurried bool // may take longer than Patience
}

func command(argv ...string) program { return program{argv: argv} }

func (p program) cmd() *exec.Cmd {
	cmd := exec.Command(p.argv[0], p.argv[1:]...)
	cmd.Env, cmd.Dir = append(os.Environ(), p.env...), p.dir
	if p.stdin != "" {
		cmd.Stdin = strings.NewReader(p.stdin)
	}
	return cmd
}

// output runs the program and returns its standard output. An error holds its standard error.
func (p program) output() (string, error) {
	var stdout, stderr bytes.Buffer
	cmd := p.cmd()
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &stdout, &stderr, Patience
	if err := cmd.Start(); err != nil {
		return "", err
	}
	if !p.unhurried {
		defer time.AfterFunc(patience(), func() { _ = cmd.Process.Kill() }).Stop()
	}
	if err := cmd.Wait(); err != nil {
		return stdout.String(), fmt.Errorf("%q: %w: %s", p.argv, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return stdout.String(), nil
}

// start runs the program in the background, appending its output to the log.
func (p program) start(t TB, log string) *process {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(log), 0o755))
	file, err := os.OpenFile(log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	must(t, err)
	defer file.Close()
	fmt.Fprintf(file, "=== %s started by %s: %q\n", time.Now().Format(time.StampMilli), t.Name(), p.argv)

	proc := &process{cmd: p.cmd(), log: log, exited: make(chan struct{})}
	proc.cmd.Stdout, proc.cmd.Stderr = file, file
	must(t, proc.cmd.Start())
	go func() {
		proc.err = proc.cmd.Wait()
		close(proc.exited)
	}()
	return proc
}

// process is one run of a daemon. A nil process is one that has not been started.
type process struct {
	cmd        *exec.Cmd
	log        string
	exitWanted atomic.Bool
	exited     chan struct{}
	err        error // set once exited is closed
}

func (p *process) name() string { return strings.TrimSuffix(filepath.Base(p.log), ".log") }

func (p *process) running() bool {
	if p == nil {
		return false
	}
	select {
	case <-p.exited:
		return false
	default:
		return true
	}
}

// crashed returns an error if the process has ended without being asked to.
func (p *process) crashed() error {
	if p == nil || p.running() || p.exitWanted.Load() {
		return nil
	}
	return fmt.Errorf("%s ended by itself (%v)%s", p.name(), p.cmd.ProcessState, p.logTail())
}

// stop signals the process, if it runs, and waits for it to end.
func (p *process) stop(t TB, signal syscall.Signal) {
	t.Helper()
	if !p.running() {
		return
	}
	p.exitWanted.Store(true)
	_ = p.cmd.Process.Signal(signal) // It fails only if the process has just ended.
	p.wait(t)
}

func (p *process) wait(t TB) {
	t.Helper()
	select {
	case <-p.exited:
	case <-time.After(Patience):
		t.Fatalf("%s is still running after %v%s", p.name(), Patience, p.logTail())
	}
}

// finish kills the process at the end of a test, which fails if the process has crashed.
func (p *process) finish(t TB) {
	t.Helper()
	if err := p.crashed(); err != nil && !t.Failed() {
		t.Errorf("%v", err)
	}
	p.stop(t, syscall.SIGKILL)
}

// logTail returns, as a paragraph to append to a message, the last lines of the log that hold
// any of the words, or simply its last lines if there are no words.
func (p *process) logTail(words ...string) string {
	if p == nil {
		return ""
	}
	content, err := os.ReadFile(p.log)
	if err != nil {
		return "\n" + err.Error()
	}
	var lines []string
	for line := range strings.Lines(string(content)) {
		if len(words) == 0 || slices.ContainsFunc(words, func(w string) bool { return strings.Contains(line, w) }) {
			lines = append(lines, fmt.Sprintf("\n  %.500s", strings.TrimSuffix(line, "\n")))
		}
	}
	return "\nfrom " + p.log + ":" + strings.Join(lines[max(0, len(lines)-tailLines):], "")
}
