package testbed

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/nodekit/nodekit/test/testbed/internal/isolate"
	"github.com/nodekit/nodekit/test/testbed/internal/pki"
)

// Patience is how long any one wait or call may take. It suits a heavily loaded machine.
// In a guest the bed waits four times as long.
const Patience = 2 * time.Minute

// patience allows for emulation in a guest.
func patience() time.Duration {
	if InGuest() {
		return 4 * Patience
	}
	return Patience
}

// pollInterval is longer in a guest, where each look costs the emulator dearly.
func pollInterval() time.Duration {
	if InGuest() {
		return 500 * time.Millisecond
	}
	return 100 * time.Millisecond
}

// TB is the part of [testing.TB] that the bed uses, so that commands can use the bed too.
type TB interface {
	Helper()
	Name() string
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Failed() bool
	Cleanup(func())
}

// bed is the state of the namespaces that this process runs in. Main sets it once.
var bed struct {
	isolate.Bed
	repo     string
	ca       *pki.Pair    // Every cluster and node trusts it.
	fromHost net.Listener // On the host's loopback interface.
	// hostClusterIP is set in a guest, whose API server is on the host.
	hostClusterIP string
}

// Main runs m, usually a [testing.M], in private namespaces, and exits with its result. To do so it
// starts the program again, so call it first. However m ends, no process, mount, link, cgroup, loop
// device or directory stays behind, except logs after a failure.
func Main(m interface{ Run() int }) {
	exit(isolated(m.Run))
}

// MainUntilInterrupted is [Main] for a program that is meant to be ended by Ctrl-C, which
// is then a success.
func MainUntilInterrupted(m interface{ Run() int }) {
	code, err := isolated(m.Run)
	if code == isolate.ExitInterrupted {
		code = 0
	}
	exit(code, err)
}

func exit(code int, err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "testbed:", err)
		code = max(code, 1)
	}
	os.Exit(code)
}

func isolated(run func() int) (int, error) {
	repo, err := findRepo()
	if err != nil {
		return 1, err
	}
	return isolate.Run(filepath.Join(repo, ".run"), func(b isolate.Bed, fromHost net.Listener) int {
		bed.Bed, bed.repo, bed.fromHost = b, repo, fromHost
		if err := prepare(); err != nil {
			fmt.Fprintln(os.Stderr, "testbed:", err)
			return 1
		}
		return run()
	})
}

func prepare() (err error) {
	for _, variable := range os.Environ() {
		name, _, _ := strings.Cut(variable, "=")
		// Under systemd, NOTIFY_SOCKET would have each daemon report to the host.
		if strings.HasSuffix(strings.ToLower(name), "_proxy") || name == "NOTIFY_SOCKET" {
			if err := os.Unsetenv(name); err != nil {
				return err
			}
		}
	}
	if err := os.Setenv("PATH", os.Getenv("PATH")+":/usr/sbin:/sbin"); err != nil {
		return err
	}
	if bed.ca, err = pki.NewCA("testbed"); err != nil {
		return err
	}
	return setUpNetwork()
}

func findRepo() (string, error) {
	start, err := os.Getwd()
	if err != nil {
		return "", err
	}
	for dir := start; dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "tools", "install")); err == nil {
			return dir, nil
		}
	}
	return "", fmt.Errorf("%s is not inside the nodekit repository", start)
}

// Eventually calls check until it returns nil, and fails the test with the last error if
// [Patience] runs out. What completes the phrase "waiting for".
func Eventually(t TB, what string, check func(context.Context) error) {
	t.Helper()
	eventually(t, what, nil, check)
}

// eventually also fails, at once, if the given process ends. It may be nil.
func eventually(t TB, what string, needs *process, check func(context.Context) error) {
	t.Helper()
	ctx, cancel := patient()
	defer cancel()
	var last error
	for ; ctx.Err() == nil; time.Sleep(pollInterval()) {
		err := check(ctx)
		if err == nil {
			return
		}
		if last == nil || ctx.Err() == nil {
			last = err
		}
		if err := needs.crashed(); err != nil {
			t.Fatalf("waiting for %s: %v", what, err)
		}
	}
	t.Fatalf("gave up waiting for %s after %v: %v%s", what, patience(), last, needs.logTail())
}

// patient does not derive from the test's context, which has ended by the time cleanups run.
func patient() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.Background(), patience())
}

func must(t TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("testbed: %v", err)
	}
}

func mustBeInside(t TB) {
	t.Helper()
	if bed.Dir == "" {
		t.Fatalf("testbed: this package's TestMain must call testbed.Main")
	}
}

// writeFile writes a file and its directory, and returns its path.
func writeFile(t TB, path string, content []byte) string {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.WriteFile(path, content, 0o600))
	return path
}

// writePair writes base.crt and base.key.
func writePair(t TB, base string, pair *pki.Pair) (certFile, keyFile string) {
	t.Helper()
	return writeFile(t, base+".crt", pair.CertPEM), writeFile(t, base+".key", pair.KeyPEM)
}
